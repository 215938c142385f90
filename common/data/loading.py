"""From the settings to a run's training, validation and test data. Every recipe comes this way."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from common.core.config import Config
from common.core.console import notice, shell_command
from common.core.errors import UserError, first_few
from common.data.cache_folder import digest_of
from common.data.intake import or_default
from common.data.labels import Unlabelled
from common.data.overview import announce
from common.data.reading import FULL_RANGE, Listing, Reading, options_of
from common.data.splits import hold_out_groups
from common.data.stream.examples import StreamedExamples
from common.data.stream.holding_out import in_few_blocks

Found = TypeVar("Found")
Part = TypeVar("Part", bound=Sized)


@dataclass(frozen=True)
class DataSplits(Generic[Part]):
    train: Part
    val: Part | None
    test: Part | None
    reading: Reading
    """What the readers found, and what they left out."""


def training_reading(config: Config) -> Reading:
    """Start reading the data that a run's settings name. What they leave open is as by default."""
    config.waive_choice()  # for a program that calls `build` before `fit`
    reading = or_default(None)
    reading.options = replace(reading.options, **options_of(config))
    reading.command = shell_command(["lockstep", config.recipe, "--data", config.data or ""])
    reading.patience_seconds = min(reading.patience_seconds, config.timeout_seconds / 3)
    if config.reads_as_0_2:
        reading.as_0_2, reading.pixel_range = True, FULL_RANGE
    if picture := config.inspection_picture:
        reading.is_inspected = True
        reading.results[picture.resolve()] = "--output"
    return reading


def load_splits(
    config: Config,
    found: Mapping[str, Found],
    reading: Reading | None,
    *,
    decode: Callable[[Found, str], Part],
    hold_out: Callable[[Part], tuple[list[int], list[int]]],
    take: Callable[[Part, list[int]], Part],
    describe: Callable[[Part, bool], Listing] | None = None,
) -> DataSplits[Part]:
    """Decode what `read_splits` found, hold out validation data if there is none, and report.

    `decode` gets a split and its name. `hold_out` gives the indices for training and those for
    validation, which `take` picks. `describe` gets a split, and whether it is the demo's.
    """
    reading = or_default(reading)
    reading.refuse_unused_options()
    parts = {}
    for name, part in found.items():
        try:
            parts[name] = decode(part, name)
        except Unlabelled as error:
            if name == "train" or getattr(config, f"{name}_data"):
                raise
            notice(f"Left out the {name} split. {error}")
    if "val" not in parts:
        whole, has_groups = parts["train"], bool(reading.groups)
        train_indices, val_indices = hold_out(whole)
        if reading.groups and val_indices and describe:
            names = describe(whole, False).names
            share = len(val_indices) / len(whole)
            train_indices, val_indices = _hold_out_groups(
                names, reading, share, config.seed_of_split
            )
        if (examples := _streamed(whole)) and val_indices and describe and config.fold is None:
            sides, labels = (train_indices, val_indices), describe(whole, False).groups
            train_indices, val_indices = in_few_blocks(
                examples, sides, labels, has_groups, config.seed_of_split
            )
        parts["train"], parts["val"] = take(whole, train_indices), take(whole, val_indices)
    for name in parts.keys() - {"train"}:
        if (examples := _streamed(parts[name])) and examples.files.skips:
            parts[name] = take(parts[name], list(filter(examples.is_usable, range(len(examples)))))
    if describe:
        listings = {
            name: describe(part, not config.data and name == "train")
            for name, part in parts.items()
            if len(part)
        }
        if test := listings.get("test"):
            labels = [list(groups) for groups in test.groups]
            reading.test_fingerprint = digest_of(test.summary, list(test.digests), labels)
        announce(listings, bool(config.data), reading)
    val = parts["val"] if len(parts["val"]) else None
    return DataSplits(parts["train"], val, parts.get("test"), reading)


def _streamed(part: object) -> StreamedExamples | None:
    return getattr(part, "streamed", None)


def _hold_out_groups(
    names: Sequence[str], reading: Reading, share: float, seed: int
) -> tuple[list[int], list[int]]:
    if bare := [name for name in names if not reading.groups.get(name)]:
        raise UserError(f"The group is empty for {first_few(bare)}. Give every example a group.")
    sides = hold_out_groups([0] * len(names), [reading.groups[name] for name in names], share, seed)
    if not sides[1]:
        raise UserError("There is only one group, so none can be held out. Use --val-fraction 0.")
    return sides
