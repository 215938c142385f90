"""What readers are told, and the record that they keep of what they found and left out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from common.core.config import Config
from common.core.console import notice
from common.core.errors import UserError


@dataclass(frozen=True)
class Listing:
    """One split, with an entry for each example in `names`, `digests` and `groups`."""

    summary: str
    names: Sequence[str]
    digests: Sequence[str]
    groups: Sequence[Iterable[str]] = ()
    """Its classes or its speaker."""
    sizes: Callable[[], Iterable[str]] = tuple
    """Lines on durations or sizes, which only `inspect` asks for."""


MOST_LISTED = 50


@dataclass(frozen=True)
class ReadOptions:
    """What the user has said about reading data. Each field is a flag of every command."""

    skip_bad_files: bool = False
    file_column: str | None = None


@dataclass
class Reading:
    """One reading of data. Every reader takes it, obeys its options and adds to its record."""

    options: ReadOptions = field(default_factory=ReadOptions)
    is_inspected: bool = False
    """Whether this is for `inspect`, which prints the long report itself."""
    results: dict[Path, str] = field(default_factory=dict)
    """A file that the command will write -> its flag. It must not be read as data."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Where a file is -> why it is no part of the data."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Where a file is -> a sentence on why it cannot be used."""
    listings: dict[str, Listing] = field(default_factory=dict)
    """A split's name -> what it holds. It is filled only for `inspect`."""

    test_fingerprint: str | None = None
    """A digest of the test data, by which a finished run knows whether it has evaluated it."""

    def set_aside(self, problems: Mapping[str, str], has_others: bool) -> None:
        """Refuse these files all together or, where the user allows it, go on without them."""
        if not problems:
            return
        lines = list(problems.values())[:MOST_LISTED]
        if len(problems) > MOST_LISTED:
            lines.append(f"and {len(problems) - MOST_LISTED:,} more")
        listing = "\n  ".join(lines)
        if self.options.skip_bad_files and has_others:
            self.skipped |= problems
            notice(f"Warning: skipping {len(problems):,} files that cannot be used:\n  {listing}")
            return
        skip = ", or pass --skip-bad-files" if has_others else ""
        if len(problems) == 1:
            raise UserError(f"{listing.removesuffix('.')}. Remove or replace the file{skip}.")
        raise UserError(
            f"{len(problems):,} files cannot be used. Remove or replace them{skip}:\n  {listing}"
        )


def inherit_options(reading: Reading, config: Config) -> None:
    """Read a trained run's new data as its own was read, unless the command says otherwise."""
    file_column = reading.options.file_column or config.file_column
    reading.options = replace(reading.options, file_column=file_column)
