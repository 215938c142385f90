"""Decoding files once, and keeping what is computed from them."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Protocol, TypeVar

import numpy as np

from common.core.batches import chunks
from common.core.errors import UserError
from common.core.storage import remove_partials
from common.data.cache_folder import cache_folder, locked, use
from common.data.cache_tables import Arrays, is_intact, writing_table
from common.data.cached_files import FILES_AT_ONCE, Found, cached_files
from common.data.decoded import Decode, Decoded
from common.data.files import File
from common.data.intake import or_default
from common.data.reading import Reading
from common.data.stream.examples import streamed_files

__all__ = [
    "FILES_AT_ONCE",
    "Arrays",
    "Decode",
    "Fingerprinted",
    "Found",
    "computed_arrays",
    "decode_usable",
    "fingerprints",
]

Item = TypeVar("Item")


class Fingerprinted(Protocol):
    def fingerprint(self) -> str: ...


def fingerprints(train: Fingerprinted, val: Fingerprinted | None) -> dict[str, str]:
    """Return a task's fingerprint. Test data shapes no run, so it is left out and may change."""
    return {"training": train.fingerprint(), "validation": val.fingerprint() if val else "none"}


def decode_usable(
    items: Sequence[Item],
    file_of: Callable[[Item], File],
    decode: Decode,
    settings: str,
    reading: Reading | None = None,
) -> tuple[list[Item], Decoded]:
    """Decode the items' files, or find them in the cache. Return the usable items and the arrays.

    `settings` must name all that the result of `decode` depends on, its version included. Files
    that are streamed are decoded only when they are asked for.
    """
    files, reading = [file_of(item) for item in items], or_default(reading)
    if streamed := streamed_files(files, decode, reading.options.skip_bad_files):
        if streamed.skips and not reading.command:  # training finds the bad ones as it goes
            items = [item for at, item in enumerate(items) if streamed.is_usable(at)]
            streamed = streamed_files([file_of(item) for item in items], decode, skips=False)
        if streamed is None:
            raise UserError("No file of the data can be used.")
        return list(items), streamed
    arrays, problems = cached_files(files, decode, settings, reading.options.cache_bytes)
    reading.set_aside(problems, has_others=arrays is not None)
    assert arrays is not None
    return [items[place] for place in arrays.places.tolist()], arrays


def computed_arrays(
    identity: str, digests: Sequence[str], compute: Callable[[], Sequence[np.ndarray]]
) -> Arrays:
    """Return an array for each digest from the cache, where `compute` puts them the first time.

    `identity` must name all else that they depend on.
    """
    name = sha256(repr([identity, list(digests)]).encode()).hexdigest()[:32]
    path = use(cache_folder() / "features" / f"{name}.arrow")
    if not is_intact(path):
        with locked(path):
            if not is_intact(path):  # unless another command made it while we waited
                remove_partials(path.parent, path.name)
                arrays = compute()
                with writing_table(path, arrays[0]) as append:
                    for run in chunks(len(arrays), 16 * FILES_AT_ONCE):
                        append(arrays[run.start : run.stop], digests[run.start : run.stop])
    return Arrays(path, lambda: computed_arrays(identity, digests, compute))
