"""Random numbers that are keyed, never carried: the same key gives the same draws anywhere."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from common.core.keys import key

__all__ = ["generator", "key", "preserved_random_state", "seed_everything", "seed_torch"]


def generator(seed: int, stream: str, *counters: int) -> np.random.Generator:
    """Return a NumPy generator whose draws depend on these arguments alone."""
    return np.random.Generator(np.random.PCG64(key(seed, stream, *counters)))


def seed_torch(device: torch.device, seed: int, stream: str, *counters: int) -> None:
    """Key what dropout and `torch.randn` draw next, on the CPU and on `device`."""
    value = key(seed, stream, *counters)
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def seed_everything(device: torch.device, seed: int, stream: str, *counters: int) -> None:
    """Key the global generators of torch, NumPy and Python, before a recipe's own code runs."""
    seed_torch(device, seed, stream, *counters)
    value = key(seed, stream, *counters)
    random.seed(value)
    np.random.seed(value % 2**32)


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Restore the CPU's global generators afterwards, whatever is drawn or seeded inside."""
    python = random.getstate()
    numpy = np.random.get_state()
    cpu = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
