"""Keeping what is scored apart from its copies, near-copies and group among what is learned."""

from collections.abc import Sequence

import numpy as np

from common.core.console import notice
from common.core.errors import first_few
from common.data.reading import Listing
from common.data.splits.copies import find_families, sketches_of


def families_of(*listings: Listing) -> np.ndarray:
    """Return `find_families` of the listings' examples, one listing after the other."""
    digests = [digest for listing in listings for digest in listing.digests]
    if not all(listing.values for listing in listings):
        return find_families(digests)
    labels = [tuple(filter(None, own)) for listing in listings for own in listing.classes]
    sketches = sketches_of(
        listing.values(at)
        for listing in listings
        if listing.values
        for at in range(len(listing.digests))
    )
    return find_families(digests, sketches, labels if len(labels) == len(digests) else ())


def unrelated(scored: Listing, train: Listing, split: str, by_group: bool) -> Sequence[int]:
    """Return the examples of a split that have no relative in training, and name the others."""
    is_copy = families_of(train, scored)[len(train.digests) :] < len(train.digests)
    trained_groups = set(train.groups) - {""} if by_group else set()
    is_of_group = np.array([own in trained_groups for own in scored.groups or [""] * len(is_copy)])
    reasons = {"a copy or near-copy": is_copy, "their group": is_of_group & ~is_copy}
    for relative, is_left_out in reasons.items():
        if names := [scored.names[at] for at in np.flatnonzero(is_left_out).tolist()]:
            notice(
                f"Left out {len(names):,} of {len(is_copy):,} {split} examples, since {relative} "
                f"is trained on: {first_few(names, 3)}. --no-group-related scores them anyway."
            )
    return np.flatnonzero(~is_copy & ~is_of_group).tolist()
