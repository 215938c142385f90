"""Keeping what is scored apart from its copies, near-copies and group among what is learned."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from common.core.console import notice
from common.core.errors import first_few
from common.data.reading import Listing, Reading
from common.data.splits.augmented_copies import augmented_families
from common.data.splits.copies import find_families, sketches_of, united


def families_of(*listings: Listing, with_augmented: bool = False) -> np.ndarray:
    """Return `find_families` of the listings' examples, one listing after the other."""
    digests = [digest for listing in listings for digest in listing.digests]
    readers = [listing.values for listing in listings if listing.values]
    if len(readers) < len(listings):
        return find_families(digests)
    labels = [tuple(filter(None, own)) for listing in listings for own in listing.classes]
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
    is_of_group = np.array([own in trained_groups for own in scored.groups or [""] * len(is_copy)])
    reasons = {
        "a copy or near-copy is trained on": is_copy,
        "their group is trained on": is_of_group & ~is_copy,
        "a run that this one starts from was trained on them": is_learned & ~is_copy & ~is_of_group,
    }
    for reason, is_left_out in reasons.items():
        if names := [scored.names[at] for at in np.flatnonzero(is_left_out).tolist()]:
            notice(
                f"Left out {len(names):,} of {len(is_copy):,} {split} examples, since {reason}: "
                f"{first_few(names, 3)}. --no-group-related scores them anyway."
            )
    return np.flatnonzero(~is_copy & ~is_of_group & ~is_learned).tolist()
