"""Keeping arrays that were computed from decoded files."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from common.core.batches import chunks
from common.core.cache_folder import cache_folder, digest_of, locked, use
from common.core.storage import remove_partials
from common.data.cache.arrow_files import Arrays, digests_in, is_intact, writing_table
from common.data.cache.files import FILES_AT_ONCE


def computed_arrays(
    identity: str, digests: Sequence[str], compute: Callable[[], Sequence[np.ndarray]]
) -> Arrays:
    """Return an array for each digest from the cache, where `compute` puts them the first time.

    `identity` must name all else that they depend on.
    """
    name = f"{digest_of(identity)}-{digest_of(*digests)}"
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


def stored_tables(identity: str, digests: Collection[str]) -> dict[Path, list[str]]:
    """Find whole tables of `computed_arrays` with some of `digests`. Return all that each has."""
    wanted, found = set(digests), {}
    for path in sorted((cache_folder() / "features").glob(f"{digest_of(identity)}-*.arrow")):
        with suppress(OSError, ValueError, KeyError, pa.ArrowException):  # damaged, or just pruned
            own = digests_in(path)
            if not wanted.isdisjoint(own) and is_intact(use(path)):
                found[path] = own
                wanted.difference_update(own)
    return found
