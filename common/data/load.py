"""From the settings to a run's training, validation and test data. Every recipe comes this way."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Generic, TypeVar

from common.core.cache_folder import digest_of
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.reading import Listing, Reading
from common.data.splits.holding_out import hold_out_groups
from common.data.stream.examples import StreamedExamples
from common.data.stream.holding_out import in_few_blocks
from common.data.summary import announce
from common.data.tables.labels import Unlabelled
from common.settings.config import Config

Found = TypeVar("Found")
Part = TypeVar("Part", bound=Sized)


@dataclass(frozen=True)
class DataSplits(Generic[Part]):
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
    hold_out: Callable[[Part], tuple[list[int], list[int]]],
    take: Callable[[Part, list[int]], Part],
    describe: Callable[[Part, bool], Listing] | None = None,
    keeps_groups: bool = False,
) -> DataSplits[Part]:
    """Decode what `read_splits` found, hold out validation data if there is none, and report.

    `decode` gets a split and its name. `hold_out` gives the indices for training and those for
    validation, which `take` picks. `describe` gets a split, and whether it is the demo's.
    `keeps_groups` says that `hold_out` itself keeps each `--group-column` value on one side.
    """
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
        if has_groups and val_indices and describe and not keeps_groups:
            names = describe(whole, False).names
            fraction = len(val_indices) / len(whole)
            train_indices, val_indices = _hold_out_groups(
                names, reading, fraction, config.seed_of_split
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
    names: Sequence[str], reading: Reading, fraction: float, seed: int
) -> tuple[list[int], list[int]]:
    if bare := [name for name in names if not reading.groups.get(name)]:
        raise UserError(f"The group is empty for {first_few(bare)}. Give every example a group.")
    sides = hold_out_groups(
        [0] * len(names), [reading.groups[name] for name in names], fraction, seed
    )
    if not sides[1]:
        raise UserError("There is only one group, so none can be held out. Use --val-fraction 0.")
    return sides
