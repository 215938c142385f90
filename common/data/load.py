"""From the settings to a run's training, validation and test data. Every recipe comes this way."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

import numpy as np

from common.core.cache_folder import digest_of, digest_of_set
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import Header
from common.data.reading import Listing, Reading
from common.data.rows import PATTERN_GROUP
from common.data.splits.holding_out import hold_out_groups
from common.data.splits.names import are_groups
from common.data.splits.related import families_of, learned_by_ancestors, unrelated
from common.data.stream.examples import StreamedExamples
from common.data.stream.order import in_few_blocks
from common.data.summary import announce
from common.data.tables.labels import Unlabelled
from common.settings.config import Config

Found = TypeVar("Found")
Part = TypeVar("Part", bound=Sized)
Sides = tuple[list[int], list[int]]
"""The indices for training, and those for validation."""


@dataclass(frozen=True)
class DataSplits(Generic[Part]):
    """A run's training, validation and test data."""

    train: Part
    val: Part | None
    test: Part | None
    reading: Reading
    """What the readers found, and what they left out."""


def load_splits(
    config: Config,
    found: Mapping[str, Found],
    reading: Reading,
    *,
    decode: Callable[[Found, str], Part],
    hold_out: Callable[[Part], Sides],
    take: Callable[[Part, list[int]], Part],
    describe: Callable[[Part, bool], Listing],
    holds_out: Literal["examples", "groups", "classes"] = "examples",
) -> DataSplits[Part]:
    """Decode what `read_splits` found, hold out validation data if there is none, and report.

    `decode` gets a split and its name. `hold_out` gives the indices for training and those for
    validation, which `take` picks. `describe` gets a split, and whether it is the demo's.
    `holds_out` says what `hold_out` itself keeps on one side.
    """

    def listing_of(part: Part, is_demo: bool = False) -> Listing:
        listing = describe(part, is_demo)
        return replace(listing, values=None) if _streamed(part) else listing

    reading.refuse_unused_options()
    parts = _decoded(config, found, decode)
    whole = parts["train"]
    listing = listing_of(parts["train"])
    has_groups = are_groups(reading, listing.groups, listing.classes)
    if has_groups:
        _note_groups(reading, listing.groups, holds_out == "classes")
    separates = config.group_related and bool(config.data)
    if separates and reading.ancestry and not reading.ancestry.is_recorded:
        notice(
            "The model that this run starts from has no record of its examples, which only its "
            "run folder keeps. Score it on data that it has not seen."
        )
    unchecked = set(parts) - {"train"}
    if "val" not in parts:
        is_by_example = holds_out == "examples" and not (has_groups and _repeat(listing.groups))
        if separates and is_by_example and not _streamed(whole):
            sides = _hold_out_families(whole, listing, hold_out, take, reading)
        else:
            sides = hold_out(whole)
            if holds_out == "examples" and has_groups and sides[1]:
                sides = _hold_out_groups(config, listing, len(sides[1]) / len(whole))
            unchecked.add("val")
        if separates and (is_learned := learned_by_ancestors(listing, reading)).any():
            sides = _without_learned(sides, is_learned)
            unchecked.add("val")
        if (examples := _streamed(whole)) and sides[1] and config.fold is None:
            sides = in_few_blocks(
                examples, sides, listing.classes, has_groups, config.seed_of_split
            )
        parts["train"] = take(whole, sides[0])
        parts["val"] = take(whole, sides[1])

    train = listing_of(parts["train"], not config.data)
    listings = {"train": train}
    for name in [name for name in parts if name != "train" and len(parts[name])]:
        if (examples := _streamed(parts[name])) and examples.files.skips:
            parts[name] = take(parts[name], list(filter(examples.is_usable, range(len(examples)))))
        listings[name] = listing_of(parts[name])
        if separates and name in unchecked:
            by_group = has_groups and holds_out != "classes"
            kept = unrelated(listings[name], train, name, by_group, reading)
            if len(kept) < len(parts[name]):
                reading.report.left_out[name] = len(parts[name]) - len(kept)
                parts[name] = take(parts[name], list(kept))
    if test := listings.get("test"):
        labels = [list(classes) for classes in test.classes]
        reading.report.test_fingerprint = digest_of(test.summary, list(test.digests), labels)
    reading.report.trained_on = train.digests
    reading.report.data_digest = digest_of_set(listing.digests)
    scored_on = (listings[name].digests for name in ("val", "test") if name in listings)
    reading.report.held_out = [digest for digests in scored_on for digest in digests]
    announce(listings, bool(config.data), reading)
    val, scored = (parts[name] if len(parts.get(name, ())) else None for name in ("val", "test"))
    return DataSplits(parts["train"], val, scored, reading)


def _without_learned(sides: Sides, is_learned: np.ndarray) -> Sides:
    """Move back into training what an ancestor has learned, since it cannot validate."""
    learned = [index for index in sides[1] if is_learned[index]]
    if learned:
        notice(
            f"{len(learned):,} of the {len(sides[1]):,} examples to hold out cannot validate, "
            "since a run that this one starts from was trained on them. New --val-data can."
        )
    return sorted([*sides[0], *learned]), [index for index in sides[1] if not is_learned[index]]


def _decoded(
    config: Config, found: Mapping[str, Found], decode: Callable[[Found, str], Part]
) -> dict[str, Part]:
    parts = {}
    for name, part in found.items():
        try:
            parts[name] = decode(part, name)
        except Unlabelled as error:
            if name == "train" or getattr(config, f"{name}_data"):
                raise
            notice(f"Left out the {name} split. {error}")
    return parts


def _note_groups(reading: Reading, groups: Sequence[str], is_search: bool) -> None:
    source = (
        "--pattern"
        if reading.report.group_name == PATTERN_GROUP
        else Header.typed(reading.report.group_name)
    )
    outcome = "No hit in a query's own counts" if is_search else "Each stays on one side of a split"
    reading.note(f"Groups: {len(set(groups)):,}, by {source}. {outcome}.")


def _repeat(groups: Sequence[str]) -> bool:
    return len(set(groups)) < len(groups)


def _hold_out_families(
    whole: Part,
    listing: Listing,
    hold_out: Callable[[Part], Sides],
    take: Callable[[Part, list[int]], Part],
    reading: Reading,
) -> Sides:
    """Split the first example of each family of copies, and let the others follow it."""
    families = families_of(listing, with_augmented=reading.finds_augmented_copies)
    firsts = np.unique(families)
    if len(firsts) == len(whole):
        return hold_out(whole)
    is_held = np.isin(families, firsts[hold_out(take(whole, firsts.tolist()))[1]])
    return np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()


def _streamed(part: object) -> StreamedExamples | None:
    return getattr(part, "streamed", None)


def _hold_out_groups(config: Config, listing: Listing, fraction: float) -> Sides:
    bare = [name for name, group in zip(listing.names, listing.groups, strict=True) if not group]
    if bare and config.group_column:
        raise UserError(f"The group is empty for {first_few(bare)}. Give every example a group.")
    groups = [
        group or digest for group, digest in zip(listing.groups, listing.digests, strict=True)
    ]
    sides = hold_out_groups([0] * len(groups), groups, fraction, config.seed_of_split)
    if not sides[1]:
        raise UserError("There is only one group, so none can be held out. Use --val-fraction 0.")
    return sides
