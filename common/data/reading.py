"""What readers are told, and the report that they make of what they found and left out."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from common.core.console import flag, notice, shell_command
from common.core.errors import UserError

if TYPE_CHECKING:  # an export ships this module, and no settings
    from common.settings.config import Config


@dataclass(frozen=True)
class Listing:
    """One split. Each sequence is empty, or has an entry for each example."""

    summary: str
    names: Sequence[str]
    digests: Sequence[str]
    classes: Sequence[Collection[str]] = ()
    """Or its speaker."""
    sizes: Callable[[], Iterable[str]] = tuple
    """Lines on durations or sizes, which only `inspect` asks for."""
    groups: Sequence[str] = ()
    """Its patient, session or the like."""
    values: Callable[[int], np.ndarray] | None = None
    """Gives an example as it is decoded, where near-copies can be looked for."""


T = TypeVar("T")
C = TypeVar("C", bound="Config")

MAX_LISTED = 50
DEFAULT_CACHE_GB = 20
FULL_RANGE = (0.0, 65535.0)
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
NEEDS = {
    "file_column": "no table of the data has such a column of files",
    "table": "it names no file of the data",
    "label_column": "the data has no such column",
    "split_column": "the data has no such column",
    "group_column": "the data has no such column",
    "pattern": "the data is not made of files with paths",
    "data_config": "the data is not a Hub data set with that configuration",
    "encoding": "no table is read as text",
    "delimiter": "no table is read as text",
    "decimal": "no table of numbers is read",
    "stream": "the data has no shards of images or sounds, which `lockstep pack` writes",
}
"""An option -> why it has had no effect, if no reader has used it."""


@dataclass(frozen=True)
class ReadingFlags:
    """What the user has said about reading data. Each is a setting, and a flag of every command."""

    skip_bad_files: bool = False
    file_column: str | None = None
    table: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    pattern: str | None = None
    data_config: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    pixel_bits: int | None = None
    stream: bool = False
    cache_gb: float | None = None

    @classmethod
    def of(cls, config: "Config") -> "ReadingFlags":
        """Take the readers' flags from a run's settings."""
        names = (option.name for option in fields(cls) if not config.redeclares(option.name))
        return cls(**{name: getattr(config, name) for name in names})

    @property
    def cache_bytes(self) -> int:
        return round(1e9 * (self.cache_gb or DEFAULT_CACHE_GB))

    def __post_init__(self) -> None:
        if self.cache_gb is not None and not 0 < self.cache_gb < math.inf:
            raise UserError(f"--cache-gb cannot be {self.cache_gb}: it must be greater than 0.")
        if self.pixel_bits is not None and not 8 <= self.pixel_bits <= 32:
            raise UserError(f"--pixel-bits cannot be {self.pixel_bits}: it must be from 8 to 32.")
        if self.decimal not in (None, ".", ","):
            raise UserError(f"--decimal cannot be {self.decimal}: it must be . or a comma.")
        if self.delimiter and (
            self.delimiter not in DELIMITER_NAMES
            and (len(self.delimiter) != 1 or self.delimiter in '"\r\n')
        ):
            raise UserError(
                f"--delimiter cannot be {self.delimiter}: it must be one character, tab or space."
            )
        try:
            b"a".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            raise UserError(
                f"--encoding cannot be {self.encoding}: it must be a name such as utf-8 or cp1251."
            ) from None


@dataclass
class RowLog:
    """What became of the rows of a table that the server was sent."""

    places: dict[str, str] = field(default_factory=dict)
    """The name of a row's series -> its line, such as `line 2`."""
    are_named: bool = False
    """Whether the table names its series, which are otherwise numbered from 0."""
    problems: dict[str, str] = field(default_factory=dict)
    """How a message names a row -> why it cannot be used."""


@dataclass(eq=False)
class ReadingReport:
    """What the readers have found in the data so far, and what they have left out."""

    notes: list[str] = field(default_factory=list)
    """What was understood: where labels and splits came from."""
    doubts: list[str] = field(default_factory=list)
    """What kept the readers from finding labels, with the flags that would settle it."""
    used: set[str] = field(default_factory=set)
    """The options that have had an effect."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Where a file is -> why it is no part of the data."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Where a file is -> a sentence on why it cannot be used."""

    known_classes: set[str] = field(default_factory=set)
    """The classes of the training data, by which other data's folders are recognised."""
    label_columns: set[str] = field(default_factory=set)
    """All columns that labels were read from."""
    label_name: str = ""
    """The column of the labels, once one is found."""
    has_labellers: bool = False
    """Whether the labels come from a column for each of several people."""
    has_corrections: bool = False
    """Whether `--table` is `audit`'s for series. It names examples, and is matched to no file."""
    group_name: str = ""
    """The column of the groups, once one is found."""
    pixel_range: tuple[float, float] | None = None
    """The values that are black and white in images of more than 8 bits, if training had any."""
    may_measure_pixels: bool = False
    """Whether the next images are the training data, which alone settle `pixel_range`."""

    listings: dict[str, Listing] = field(default_factory=dict)
    """A split's name -> what it holds. It is filled only for `inspect`."""
    left_out: dict[str, int] = field(default_factory=dict)
    """A split's name -> how many of its examples are not scored, as training has their like."""
    trained_on: Sequence[str] = ()
    held_out: Sequence[str] = ()
    """The digests of the training examples, and of those that validate or test."""
    data_digest: str = ""
    """A digest of all of `--data`, before any of it is held out."""
    test_fingerprint: str | None = None
    """A digest of the test data, by which a finished run knows whether it has evaluated it."""


@dataclass(frozen=True, eq=False)
class Reading:
    """How to read data. Every reader takes it, obeys it and adds to its `report`.

    A copy made by `dataclasses.replace` shares the report, and what `once` holds.
    """

    options: ReadingFlags = field(default_factory=ReadingFlags)
    inherited: frozenset[str] = frozenset()
    """The options that come from a trained run, and apply only where they fit."""
    is_training: bool = False
    """Whether the data is trained on. Side parts are then left out, and doubts are errors."""
    is_inspected: bool = False
    """Whether this is for `inspect`, which prints the long report itself."""
    results: Mapping[Path, str] = field(default_factory=dict)
    """A file that the command will write -> its flag. It must not be read as data."""
    command: str = ""
    """The start of the command, for advice on further flags."""
    usual_groups: Sequence[str] = ()
    """The names of the columns that give groups unasked, such as `patient`."""
    tidies_labels: bool = True
    checks_labels: bool = True
    finds_augmented_copies: bool = True
    ancestry: Any = None
    """The `Ancestry` of the run: what the runs that it starts from have learned."""
    source_flags: Mapping[str, str] = field(default_factory=dict)
    """A source of validation or test data -> its flag, such as `test-data`."""
    patience_seconds: float = 60.0
    """How long a store that fails is tried again."""

    row_log: RowLog | None = None
    """Given one, a table's row that cannot be read is noted there, and the others are read."""

    report: ReadingReport = field(default_factory=ReadingReport)
    _opened: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, read: Callable[[], T]) -> T:
        """Return what `read` gives, which is called only the first time for each key."""
        if key not in self._opened:
            self._opened[key] = read()
        return self._opened[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    def for_a_look(self) -> "Reading":
        """Return a copy that has what is open, and whose findings are not reported or kept."""
        return replace(self, report=ReadingReport(), is_training=False, _opened=dict(self._opened))

    def close(self) -> None:
        """Let go of what `once` holds, such as a million files' names."""
        self._opened.clear()

    def note(self, text: str) -> None:
        """Remember a sentence on how the data was read, to be printed once."""
        if text not in self.report.notes:
            self.report.notes.append(text)

    def advice(self, *flags: str) -> str:
        """Return a line of flags to try, after the command where that is known."""
        return "\n  " + " ".join(filter(None, [self.command, shell_command(flags)]))

    def refuse_unused_options(self) -> None:
        """Refuse a flag that the data gave no use for, since it may be a mistake."""
        for name, reason in NEEDS.items():
            value = getattr(self.options, name)
            if value and name not in self.report.used | self.inherited:
                given = flag(name) if value is True else f"{flag(name)} {value}"
                raise UserError(f"{given} has no effect: {reason}. Leave it out.")

    def set_aside(self, problems: Mapping[str, str], has_others: bool) -> None:
        """Refuse these files all together or, where the user allows it, go on without them."""
        if not problems:
            return
        lines = list(problems.values())[:MAX_LISTED]
        if len(problems) > MAX_LISTED:
            lines.append(f"and {len(problems) - MAX_LISTED:,} more")
        listing = "\n  ".join(lines)
        if self.options.skip_bad_files and has_others:
            self.report.skipped |= problems
            notice(f"Warning: skipping {len(problems):,} files that cannot be used:\n  {listing}")
            return
        skip = ", or pass --skip-bad-files" if has_others else ""
        if len(problems) == 1:
            raise UserError(f"{listing.removesuffix('.')}. Remove or replace the file{skip}.")
        raise UserError(
            f"{len(problems):,} files cannot be used. Remove or replace them{skip}:\n  {listing}"
        )


def with_reading(
    config: C, program: str | None = None, found: Mapping[str, Any] | None = None, **entries: Any
) -> C:
    """Return the settings with a new `Reading` of their data, which `training_reading` gives.

    `program` is the recipe as the user would type it after `lockstep`. `found` has the fields of
    the report that a stored run has settled, and `entries` further fields of the `Reading`.
    """
    sources = [word for source in config.data_sources for word in ("--data", source)]
    flagged = {config.val_data: "val-data", config.test_data: "test-data"}
    reading = Reading(
        ReadingFlags.of(config),
        is_training=True,
        command=shell_command(["lockstep", program or config.recipe, *sources]),
        usual_groups=config.usual_groups if config.group_related else (),
        tidies_labels=config.tidy_labels,
        checks_labels=config.check_labels,
        finds_augmented_copies=config.augmented_copies,
        source_flags={
            source: name
            for source, name in flagged.items()
            if source and source not in config.data_sources
        },
        patience_seconds=min(Reading.patience_seconds, config.timeout_seconds / 3),
        report=ReadingReport(may_measure_pixels=True, **(found or {})),
        **entries,
    )
    config = config.model_copy()
    config._reading = reading
    return config


def with_changed_reading(config: C, **changes: Any) -> C:
    """Return the settings with these fields of their `Reading` changed."""
    config = config.model_copy()
    config._reading = replace(training_reading(config), **changes)
    return config


def training_reading(config: "Config") -> Reading:
    """Return the run's reading of its data. Outside a run it is a new one each time."""
    return config._reading or with_reading(config)._reading


def reading_like_run(options: ReadingFlags, config: "Config", assets: Mapping[str, Any]) -> Reading:
    """Read a trained run's new data as its own was read, unless `options` say otherwise."""
    trained = ReadingFlags.of(config)
    inherited = {
        name: getattr(trained, name)
        for name in ("file_column", "split_column", "pattern")
        if getattr(trained, name) and not getattr(options, name)
    }
    report = ReadingReport()
    if isinstance(classes := assets.get("classes"), list):
        report.known_classes = set(map(str, classes))
    if pixel_range := assets.get("pixel_range"):
        report.pixel_range = pixel_range[0], pixel_range[1]
    return Reading(
        replace(options, **inherited),
        inherited=frozenset(inherited),
        tidies_labels=config.tidy_labels,
        report=report,
    )
