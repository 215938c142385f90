"""The default `Reading`, for a caller that gives a reader none.

A command sets it from its flags, so a recipe that passes no `Reading` around still obeys them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

from common.core.config import Config
from common.data.folds import Fold
from common.data.reading import Listing, Reading, ReadOptions, options_of


@dataclass
class Intake:
    """A command's options and records. `Reading` documents the fields."""

    skip_bad_files: bool = False
    file_column: str | None = None
    is_inspected: bool = False
    ignored: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)
    results: dict[Path, str] = field(default_factory=dict)
    options: ReadOptions = field(default_factory=ReadOptions)
    """The other options, besides the first two fields."""
    as_0_2: bool = False
    fold: Fold | None = None
    """In a cross-validation, what is held out in place of the usual share."""

    def reading(self) -> Reading:
        """Return a `Reading` with these options that writes into these records."""
        return Reading(
            replace(self.options, skip_bad_files=self.skip_bad_files, file_column=self.file_column),
            self.is_inspected,
            self.results,
            self.ignored,
            self.skipped,
            self.listings,
            as_0_2=self.as_0_2,
        )

    def set_aside(self, problems: Mapping[str, str], has_others: bool) -> None:
        self.reading().set_aside(problems, has_others)


_current: ContextVar[Intake] = ContextVar("intake")


def intake() -> Intake:
    """Return the running command's intake. Outside a command it is a new one each time."""
    return _current.get(None) or Intake()


def or_default(reading: Reading | None) -> Reading:
    return reading or intake().reading()


@contextmanager
def taking_in(new: Intake) -> Iterator[Intake]:
    """Make `new` the default for the readers that are called inside."""
    token = _current.set(new)
    try:
        yield new
    finally:
        _current.reset(token)


def intake_of(config: Config, is_inspected: bool = False) -> Intake:
    """Return the default for a recipe's `build`, from its settings."""
    options = ReadOptions(**options_of(config))
    return Intake(
        config.skip_bad_files,
        config.file_column,
        is_inspected,
        options=options,
        as_0_2=config.reads_as_0_2,
        fold=None if config.fold is None else Fold(config.fold, config.folds, config.seed_of_split),
    )
