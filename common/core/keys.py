"""The keys of random numbers. This module needs no torch, so that the command line may use it."""

from hashlib import blake2b


def key(seed: int, stream: str, *counters: int) -> int:
    """Hash a seed, a named purpose and counters such as the step into 64 well-mixed bits."""
    text = f"{seed}/{stream}/{'/'.join(str(int(counter)) for counter in counters)}"
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")
