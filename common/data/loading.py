"""From the settings to a run's training, validation and test data. Every recipe comes this way."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, fields, replace
from typing import Generic, TypeVar

from common.core.config import Config
from common.data.cache import digest_of
from common.data.intake import or_default
from common.data.overview import announce
from common.data.reading import Listing, Reading, ReadOptions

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
    reading = or_default(None)
    given = {option.name: getattr(config, option.name) for option in fields(ReadOptions)}
    reading.options = replace(reading.options, **{n: value for n, value in given.items() if value})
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
    parts = {name: decode(part, name) for name, part in found.items()}
    if "val" not in parts:
        whole = parts["train"]
        train_indices, val_indices = hold_out(whole)
        parts["train"], parts["val"] = take(whole, train_indices), take(whole, val_indices)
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
