"""One command's reading of data: what the user allows, and what was left out on the way.

It is ambient, so that every reader of every recipe obeys the same flags without being handed them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from common.core.console import notice
from common.core.errors import UserError

MOST_LISTED = 50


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


@dataclass
class Intake:
    skip_bad_files: bool = False
    file_column: str | None = None
    is_inspected: bool = False
    """Readers then keep their `listings` for `inspect`."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Where a file is -> why it is no part of the data."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Where a file is -> a sentence on why it cannot be used."""
    listings: dict[str, Listing] = field(default_factory=dict)
    results: dict[Path, str] = field(default_factory=dict)
    """A file that the command will write -> its flag. It must not be read as data."""

    def set_aside(self, problems: Mapping[str, str], has_others: bool) -> None:
        """Refuse these files all together or, where the user allows it, go on without them."""
        if not problems:
            return
        lines = list(problems.values())[:MOST_LISTED]
        lines += [f"and {len(problems) - MOST_LISTED:,} more"] * (len(problems) > MOST_LISTED)
        listing = "\n  ".join(lines)
        if self.skip_bad_files and has_others:
            self.skipped |= problems
            notice(f"Warning: skipping {len(problems):,} files that cannot be used:\n  {listing}")
            return
        skip = ", or pass --skip-bad-files" * has_others
        if len(problems) == 1:
            raise UserError(f"{listing.removesuffix('.')}. Remove or replace the file{skip}.")
        raise UserError(
            f"{len(problems):,} files cannot be used. Remove or replace them{skip}:\n  {listing}"
        )


_current: ContextVar[Intake] = ContextVar("intake")


def intake() -> Intake:
    """Outside a command: the defaults, and a record that nobody reads."""
    return _current.get(None) or Intake()


@contextmanager
def taking_in(new: Intake) -> Iterator[Intake]:
    token = _current.set(new)
    try:
        yield new
    finally:
        _current.reset(token)
