"""Keeping arrays that were computed from decoded files."""

from collections.abc import Callable, Sequence
from hashlib import sha256

import numpy as np

from common.core.batches import chunks
from common.core.cache_folder import cache_folder, locked, use
from common.core.storage import remove_partials
from common.data.cache.arrow_files import Arrays, is_intact, writing_table
from common.data.cache.files import FILES_AT_ONCE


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
