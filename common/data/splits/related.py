"""Keeping what is scored apart from its copies, near-copies and group among what is learned."""

import io
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from common.core.cache_folder import cache_folder, digest_of, use
from common.core.console import notice
from common.core.errors import LockstepError, first_few
from common.core.storage import write_file
from common.data.reading import Listing, Reading
from common.data.splits.alignment import PictureAligner, SequenceAligner
from common.data.splits.copies import (
    GAP,
    MIN_BEYOND,
    PARTITIONS,
    connected,
    copies_before_gap,
    find_families,
    first_alike,
    halved,
    sketches_of,
    united,
)

# Finding the copies that augmenting on disk leaves: mirrored, turned, cropped and shifted ones.
#
# A descriptor that such changes hardly alter proposes each example's neighbours. Each is then
# aligned with it, and the fine detail that remains unexplained is their distance. A copy is close
# in that sense, and far closer than the other neighbours are, as in `copies.py`.
#
# Only examples with the same label are joined, since a mirrored arrow is another class.

ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-f]{16,}\.\w+")
"""Roboflow names all versions of a picture after the original."""
COMPARISON_BATCH_SIZE = 1024
FIRST_TRIED, NEIGHBOURS = 5, 32
"""An example is aligned with all its neighbours only if one of the first few stands out."""
MIN_CACHED = 500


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
    if len(digests) < MIN_CACHED:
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
    if len(distinct) > MIN_BEYOND + 1 and (not is_picture or values(0).dtype == np.uint8):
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
        if len(rows) > COMPARISON_BATCH_SIZE:
            for turn in range(PARTITIONS):
                rng = np.random.default_rng(turn)
                yield from halved(descriptors, rows, rng, COMPARISON_BATCH_SIZE)
        elif len(blocks[-1]) > 2 * NEIGHBOURS:
            blocks.append(rows)
        else:
            blocks[-1] = np.concatenate([blocks[-1], rows])
    if len(blocks) > 1 and len(blocks[-1]) <= NEIGHBOURS:
        blocks[-2:] = [np.concatenate(blocks[-2:])]
    yield from (rows for rows in blocks if len(rows) > MIN_BEYOND + 1)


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
        second = neighbours[asked, :count].ravel()
        start = starts[asked, :count].ravel()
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


# Keeping what is scored apart from its copies, near-copies and group among what is learned.


def families_of(*listings: Listing, with_augmented: bool = False) -> np.ndarray:
    """Return `find_families` of the listings' examples, one listing after the other."""
    digests = [digest for listing in listings for digest in listing.digests]
    readers = [listing.values for listing in listings if listing.values]
    if len(readers) < len(listings):
        return find_families(digests)
    labels = [tuple(filter(None, labels)) for listing in listings for labels in listing.classes]
    labels = labels if len(labels) == len(digests) else []
    places = [
        (read, index)
        for read, listing in zip(readers, listings, strict=True)
        for index in range(len(listing.digests))
    ]

    def values(index: int) -> np.ndarray:
        read, place = places[index]
        return read(place)

    names = [name for listing in listings for name in listing.names]
    return near_copy_families(digests, values, labels, names, with_augmented)


def near_copy_families(
    digests: Sequence[str],
    values: Callable[[int], np.ndarray],
    labels: Sequence[Hashable],
    names: Sequence[str],
    with_augmented: bool,
) -> np.ndarray:
    """Return for each example the first of its copies, near-copies and augmented copies."""
    families = find_families(digests, sketches_of(map(values, range(len(digests)))), labels)
    if not with_augmented:
        return families
    return united(families, augmented_families(digests, values, labels, names))


def learned_by_ancestors(listing: Listing, reading: Reading) -> np.ndarray:
    """Return which examples a run that this one starts from has learned with their labels."""
    if reading.ancestry is None:
        return np.zeros(len(listing.digests), bool)
    return reading.ancestry.has_learned(listing.digests)


def unrelated(
    scored: Listing, train: Listing, split: str, by_group: bool, reading: Reading
) -> Sequence[int]:
    """Return the examples of a split that have no relative in training, and name the others."""
    families = families_of(train, scored, with_augmented=reading.finds_augmented_copies)
    is_copy = families[len(train.digests) :] < len(train.digests)
    is_learned = learned_by_ancestors(scored, reading)
    is_learned = np.isin(families, families[len(train.digests) :][is_learned])[len(train.digests) :]
    trained_groups = set(train.groups) - {""} if by_group else set()
    is_of_group = np.array(
        [group in trained_groups for group in scored.groups or [""] * len(is_copy)]
    )
    reasons = {
        "a copy or near-copy is trained on": is_copy,
        "their group is trained on": is_of_group & ~is_copy,
        "a run that this one starts from was trained on them": is_learned & ~is_copy & ~is_of_group,
    }
    for reason, is_left_out in reasons.items():
        if names := [scored.names[i] for i in np.flatnonzero(is_left_out).tolist()]:
            notice(
                f"Left out {len(names):,} of {len(is_copy):,} {split} examples, since {reason}: "
                f"{first_few(names, 3)}. --no-group-related scores them anyway."
            )
    return np.flatnonzero(~is_copy & ~is_of_group & ~is_learned).tolist()
