"""Labelled segments of long recordings: their times, and what lies between them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from common.core.errors import UserError
from common.data.cells import MISSING, Header, find_column, is_number, to_number
from common.data.tables.corrections import Correction
from common.data.tables.formats import Table
from common.data.tables.labels import Label
from common.data.tables.tool_exports import Cells

T = TypeVar("T")

UNIT = r"(_?(time|times|seconds|secs?|s|ms))?(_?[(\[](s|sec|ms)[)\]])?"
START, END = (re.compile(rf"(t_?)?({w}){UNIT}") for w in ("start|begin|onset", "end|stop|offset"))
OF_RAVEN = re.compile(r"selection|view|channel|begin_(file|path)|.*_\((s|hz|db.*)\)")
TIME_COLUMN = re.compile(
    r"(?:t_?|(?:event|segment|clip)_?)?(?P<role>start|begin|onset|offset|end|stop|duration|length)"
    r"_?(?:time)?_?(?:in_)?[(\[]?(?P<unit>ms|msecs?|millis(?:econds)?|s|secs?|seconds|ss\.msec)?[)\]]?"
)
CLOCK_COLUMN = re.compile(r"(begin|end|duration)(_time)?_hh:mm:ss\.ms")
"""ELAN writes each time in up to three ways."""
WHOLE_FRACTION = 0.9
BACKGROUND = "background"
"""The class of what lies between the labelled segments."""


@dataclass(frozen=True)
class Segment:
    """A labelled part of a long recording, with its times as they are written."""

    start: str
    end: str
    """As they are written: in seconds, or as the recording's own clock has them."""
    label: Label
    correction: Correction | None = None
    """Where `audit`'s table gives the label."""


def span_of(cells: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the start and the end that a row gives."""
    names = [next(filter(pattern.fullmatch, cells), "") for pattern in (START, END)]
    if not all(cells.get(name) for name in names):
        return None
    start, end = (cells[name] for name in names)
    if not (is_number(start) and is_number(end)):
        return start, end
    if within_file := cells.get("file_offset_(s)"):  # Raven counts on through a series of files
        length = to_number(end, "") - to_number(start, "")
        return within_file, f"{to_number(within_file, 'File Offset') + length:.9g}"
    return (f"{start} ms", f"{end} ms") if "ms" in names[0] else (start, end)


def span_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that place a segment, and so are no labels."""
    if not all(any(map(pattern.fullmatch, columns)) for pattern in (START, END)):
        return []
    patterns = START, END, OF_RAVEN, TIME_COLUMN, CLOCK_COLUMN
    return [column for column in columns if any(p.fullmatch(column) for p in patterns)]


def names_times(columns: Sequence[str]) -> bool:
    """Whether a header has the columns of a segment's times."""
    return _time_columns(columns) is not None


def name_times(table: Table, file_column: str | None = None) -> None:
    """Give a table of segments the columns `start` and `end`, and refuse a row that is none.

    They may stand without a header, in milliseconds, or as an offset and a duration.
    """
    columns = table.columns
    found = _time_columns(columns) if table.has_header else _unnamed_times(table, file_column)
    if not found:
        return
    first, second, is_duration = found
    is_plain = not is_duration and START.fullmatch(first) and END.fullmatch(second)
    spans = [(_with_unit(row, first), _with_unit(row, second)) for row in table.rows]
    seconds = np.array([[seconds_of(cell) if cell else np.nan for cell in span] for span in spans])
    seconds[:, 1] += seconds[:, 0] if is_duration else 0
    _refuse_bad_times(table, spans, seconds, file_column)
    if is_plain or not np.isfinite(seconds).any():
        return
    for row, times in zip(table.rows, seconds.tolist(), strict=True):
        for column in [c for c in row if c in (first, second) or END.fullmatch(c)]:
            del row[column]
        for name, time in zip(("start", "end"), times, strict=True):
            row[Header(name)] = "" if math.isnan(time) else f"{time:.12g}"


def _time_columns(columns: Sequence[str]) -> tuple[str, str, bool] | None:
    """Return the columns of the start and of the end or duration, and if it is a duration."""
    plain = [next(filter(pattern.fullmatch, columns), "") for pattern in (START, END)]
    if all(plain):
        return plain[0], plain[1], False
    matches = [m for c in columns if (m := TIME_COLUMN.fullmatch(c) or CLOCK_COLUMN.fullmatch(c))]
    roles = {match[1]: match.string for match in reversed(matches)}
    first = find_column(roles, ("start", "begin", "onset", "offset"))
    second = find_column(roles.keys() - {first}, ("end", "stop", "offset", "duration", "length"))
    if not (first and second):
        return None
    return roles[first], roles[second], second in ("duration", "length")


def _unnamed_times(table: Table, file_column: str | None) -> tuple[str, str, bool] | None:
    """Find two neighbouring columns of times, in a list that names some file more than once."""
    names = table.values(file_column or "")
    if len(set(names)) == len(names):
        return None
    for first, second in pairwise(table.columns):
        pairs = [(row.get(first, ""), row.get(second, "")) for row in table.rows]
        times = [(seconds_of(start), seconds_of(end)) for start, end in pairs if start and end]
        is_rising = 2 * sum(0 <= start < end for start, end in times) > 1.8 * len(times) > 0
        if is_rising and file_column not in (first, second) and len(table.columns) > 3:
            return first, second, False
    return None


def _with_unit(row: Cells, column: str) -> str:
    cell = row.get(column, "")
    if cell.lower() in MISSING:
        return ""
    unit = (match := TIME_COLUMN.fullmatch(column)) and match["unit"]
    return f"{cell} ms" if unit and unit.startswith("m") else cell


def _refuse_bad_times(
    table: Table, spans: Sequence[tuple[str, str]], seconds: np.ndarray, file_column: str | None
) -> None:
    """A row without any time is its whole file's, if that has no other."""
    names = Counter(table.values(file_column or ""))
    if file_column and len(names) == len(table.rows) and not np.isfinite(seconds).any():
        return
    are_seconds = 2 * np.isfinite(seconds).sum() > sum(
        bool(cell) for span in spans for cell in span
    )
    for index, (span, (start, end)) in enumerate(zip(spans, seconds.tolist(), strict=True)):
        name = table.rows[index].get(file_column or "", "")
        if not any(span) and (names[name] == 1 or not any(map(any, spans))):
            continue
        if not all(span):
            problem = f"has no {'end' if span[0] else 'start'}"
        elif are_seconds and not math.isfinite(start + end):
            problem = f"has {span[math.isfinite(start)][:40]!r} where a time belongs"
        elif end < start and ":" not in span[1]:  # a clock may have passed midnight
            problem = "ends before it starts"
        else:
            continue
        about = f" for {name}" if name else ""
        raise UserError(f"{table.row_name(index)} a segment{about}, {problem}. Correct that row.")


def seconds_of(text: str) -> float:
    """Read `75.5`, `1:15.5` or `75500 ms`. Anything else is NaN."""
    parts = text.removesuffix(" ms").split(":")
    if not all(map(is_number, parts)):
        return float("nan")
    seconds = sum(60**power * to_number(part, "") for power, part in enumerate(reversed(parts)))
    return seconds / 1000 if text.endswith(" ms") else seconds


def are_to_cut(spans: Sequence[Sequence[tuple[float, float]]], lengths: Sequence[float]) -> bool:
    """Whether times are those of segments within the files, and not where clips were cut from."""
    if any(len(span) > 1 for span in spans):
        return True
    pairs = [(*span[0], length) for span, length in zip(spans, lengths, strict=True) if span]
    inside = sum(
        start >= 0 and end <= 1.02 * whole and end - start < WHOLE_FRACTION * whole
        for start, end, whole in pairs
    )
    return 2 * inside > len(pairs)


def typical_of(recordings: Iterable[Sequence[T]]) -> Sequence[T]:
    """Return the segments of a recording that has a middling number of them."""
    ordered = sorted(filter(None, recordings), key=len)
    return ordered[len(ordered) // 2]


def between(segments: Sequence[range], length: int, typical: Sequence[range] = ()) -> list[range]:
    """Return pieces of what the segments leave out: of their usual length, and no more of them.

    A recording without any goes by the `typical` segments of another.
    """
    if not (like := segments or typical):
        return []
    size = min(length, sorted(map(len, like))[len(like) // 2])
    reached = 0
    pieces: list[range] = []
    for segment in [*sorted(segments, key=lambda segment: segment.start), range(length, length)]:
        starts = range(reached, segment.start - size // 2, max(1, size))
        pieces += [range(start, min(segment.start, start + size)) for start in starts]
        reached = max(reached, segment.stop)
    return pieces[:: 1 + len(pieces) // (len(like) + 1)]
