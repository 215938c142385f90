"""Finding the copies that augmenting on disk leaves: mirrored, turned, cropped and shifted ones.

A descriptor that such changes hardly alter proposes each example's neighbours. Each is then aligned
with it, and the fine detail that remains unexplained is their distance. A copy is close in that
sense, and far closer than the other neighbours are, as in `copies.py`.

Only examples with the same label are joined, since a mirrored arrow is another class.
"""

import io
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from common.core.cache_folder import cache_folder, digest_of, use
from common.core.errors import LockstepError
from common.core.storage import write_file
from common.data.splits.alignment import PictureAligner, SequenceAligner
from common.data.splits.copies import (
    FEWEST_BEYOND,
    GAP,
    PARTITIONS,
    connected,
    copies_before_gap,
    first_alike,
    halved,
    united,
)

ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-f]{16,}\.\w+")
"""Roboflow names all versions of a picture after the original."""
COMPARED_AT_ONCE = 1024
FIRST_TRIED, NEIGHBOURS = 5, 32
"""An example is aligned with all its neighbours only if one of the first few stands out."""
FEWEST_CACHED = 500


def augmented_families(
    digests: Sequence[str],
    values: Callable[[int], np.ndarray],
    labels: Sequence[Hashable],
    names: Sequence[str],
) -> np.ndarray:
    """Return for each example the first one that it is an augmented copy of, or else itself."""
    classes = first_alike(labels or [()] * len(digests))
    originals = (ROBOFLOW_NAME.fullmatch(name.rpartition("/")[2]) for name in names)
    by_name = first_alike(
        (match[1], label) if match else index
        for index, (match, label) in enumerate(zip(originals, classes.tolist(), strict=True))
    )
    if len(digests) < FEWEST_CACHED:
        return united(by_name, _by_content(digests, values, classes))
    key = digest_of(1, list(digests), classes.tolist(), values(0).shape)
    path = use(cache_folder() / "features" / f"copies-{key}.npy")
    with suppress(OSError, ValueError, EOFError):
        return united(by_name, np.load(path))
    families = _by_content(digests, values, classes)
    with suppress(LockstepError):  # the cache only saves time
        np.save(content := io.BytesIO(), families)
        write_file(path, content.getvalue())
    return united(by_name, families)


def _by_content(
    digests: Sequence[str], values: Callable[[int], np.ndarray], classes: np.ndarray
) -> np.ndarray:
    distinct = np.unique(first_alike(digests))
    distinct = distinct[np.argsort(np.array(list(digests))[distinct])]  # whatever the files' order
    links = [np.zeros((2, 0), np.int64)]
    is_picture = values(0).ndim == 3
    if len(distinct) > FEWEST_BEYOND + 1 and (not is_picture or values(0).dtype == np.uint8):
        kind = PictureAligner if is_picture else SequenceAligner
        aligner = kind(values(index) for index in distinct.tolist())
        sizes = np.bincount(classes[distinct])[classes[distinct]]
        for rows in _blocks(aligner.descriptors, classes[distinct]):
            links.append(distinct[_copies_within(aligner, rows, classes[distinct], sizes)])
    return connected(np.concatenate(links, axis=1), len(digests))


def _blocks(descriptors: np.ndarray, classes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield rows to compare with each other: several small classes, or a part of a large one."""
    order = np.argsort(classes, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)
    blocks = [order[:0]]
    for rows in sorted(members, key=np.min):
        if len(rows) > COMPARED_AT_ONCE:
            for turn in range(PARTITIONS):
                rng = np.random.default_rng(turn)
                yield from halved(descriptors, rows, rng, COMPARED_AT_ONCE)
        elif len(blocks[-1]) > 2 * NEIGHBOURS:
            blocks.append(rows)
        else:
            blocks[-1] = np.concatenate([blocks[-1], rows])
    if len(blocks) > 1 and len(blocks[-1]) <= NEIGHBOURS:
        blocks[-2:] = [np.concatenate(blocks[-2:])]
    yield from (rows for rows in blocks if len(rows) > FEWEST_BEYOND + 1)


def _copies_within(
    aligner: PictureAligner | SequenceAligner,
    rows: np.ndarray,
    classes: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """Return (2, pairs) of rows, of which the second is a copy of the first."""
    neighbours, starts = aligner.neighbours(rows, min(NEIGHBOURS, len(rows) - 1))

    def distances(asked: np.ndarray, count: int) -> np.ndarray:
        first = rows[asked].repeat(count)
        second, start = neighbours[asked, :count].ravel(), starts[asked, :count].ravel()
        return aligner.distances(first, second, start).reshape(len(asked), count)

    first = np.sort(distances(np.arange(len(rows)), FIRST_TRIED), axis=1)
    has_gap = (first[:, :-1] < GAP**2 * first[:, 1:]) & (first[:, :-1] < aligner.close)
    asked = np.flatnonzero(has_gap.any(1) | (first[:, 0] < aligner.close / 5))
    if not len(asked):
        return np.zeros((2, 0), np.int64)
    squares = distances(asked, neighbours.shape[1])
    order = squares.argsort(1, kind="stable")
    squares = np.take_along_axis(squares, order, 1)
    nearest = np.take_along_axis(neighbours[asked], order, 1)
    is_same_class = classes[nearest] == classes[rows[asked], None]
    logs = 0.5 * np.log(squares + aligner.close / 100)
    is_close = squares < aligner.close
    copies = copies_before_gap(logs, is_close, is_same_class, sizes[rows[asked]], aligner.chance)
    is_copy = (np.arange(squares.shape[1]) < copies[:, None]) & is_same_class
    return np.stack([np.broadcast_to(rows[asked, None], nearest.shape)[is_copy], nearest[is_copy]])
