"""Which lines of a table of numbers are data, and not a preamble, units, a header or a total."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.data.cells import column_key, is_number
from common.data.reading import Reading
from common.data.tables.dialect import LINES_SAMPLED, find_header
from common.data.tables.large import Column, Line, Lines

CELLS_LOOKED_AT = 50
CELLS_SUMMED = 6
MAX_LINES_OF_UNITS = 3
TOTAL = r"^((sub|grand)[ -]?)?totals?\b|\btotal:?$"
SUMMARY = re.compile(
    rf"{TOTAL}|^(sum|summe|gesamt|mean|average|avg|median|min|max|std|stdev|sd|count):?$", re.I
)


def header_and_body(
    lines: Sequence[Line], where: str, reading: Reading, known: Collection[str] = ()
) -> tuple[list[str] | None, Sequence[Line]]:
    """Return the header, if there is one, and the lines of data. The others are noted as ignored.

    `known` are names that show a header.
    """
    head = [(number, list(cells)) for number, cells in lines[:LINES_SAMPLED]]
    kinds = [_kinds(cells) for _, cells in head]
    typical_kinds = Counter(kinds[len(kinds) // 2 :]).most_common(1)[0][0] if kinds else ""
    is_numbers = 2 * typical_kinds.count("n") >= len(typical_kinds) > 0
    top = _below_preamble(head, kinds, typical_kinds, known) if is_numbers else 0
    header, rest = find_header(head[top:], known)
    first = len(head) - len(rest)
    dropped = dict.fromkeys(range(first - bool(header)), "lines above the data")
    if header and is_numbers:
        last = min(first + MAX_LINES_OF_UNITS, len(head) - 1)
        while first < last and _are_units(head[first][1], typical_kinds):
            dropped[first] = "rows of units"
            first = first + 1
    body = lines[first:]
    table = Lines.of(body if isinstance(body, Lines) else _ends(body))
    inside = dict.fromkeys(_repeats(body, table, head[:first], typical_kinds), "repeated headers")
    inside |= dict.fromkeys(_summaries(body, table), "rows of totals")
    for index, why in (dropped | {first + i: why for i, why in inside.items()}).items():
        reading.report.ignored[f"{where}, line {lines[index][0]}"] = why
    return header, _without(body, inside)


def _kinds(cells: Sequence[str]) -> str:
    """Spell a line: n for a number or nothing, d for a text with digits, and w for a word."""
    start = list(cells[:CELLS_LOOKED_AT])
    while start and not start[-1]:
        start.pop()
    return "".join("n" if is_number(c) else "d" if re.search(r"\d", c) else "w" for c in start)


def _are_names(cells: Sequence[str]) -> bool:
    return not any(cell and is_number(cell) for cell in cells[:CELLS_LOOKED_AT])


def _are_units(cells: Sequence[str], typical_kinds: str) -> bool:
    """Whether a line has mostly words where the data has numbers."""
    numeric_cells = [
        cell for cell, kind in zip(cells, typical_kinds, strict=False) if kind == "n" and cell
    ]
    return 2 * sum(map(is_number, numeric_cells)) < len(numeric_cells)


def _below_preamble(
    head: Sequence[Line], kinds: Sequence[str], typical_kinds: str, known: Collection[str]
) -> int:
    """Return where the header stands: in the lines of names that are nearest above the data."""
    in_runs = (i for i in range(len(kinds)) if set(kinds[i : i + 2]) == {typical_kinds})
    start = next(in_runs, kinds.index(typical_kinds))
    narrowest = max(len(typical_kinds) - 1, min(2, len(typical_kinds)))
    names = [i for i in range(start) if len(kinds[i]) >= narrowest and _are_names(head[i][1])]
    if (first := kinds.index(typical_kinds)) < start and any(i < first for i in names):
        names = [i for i in names if i < first] if typical_kinds[0] == "n" else names
    if not names:
        is_block = typical_kinds[0] == "n" and all(kind[0] != "n" for kind in kinds[:start] if kind)
        return start if start and is_block and len(kinds[start - 1]) < len(typical_kinds) else 0

    def is_header_above(index: int) -> bool:
        upper = head[index - 1][1][: len(typical_kinds)]
        lower = head[index][1][: len(typical_kinds)]
        if len(upper) < len(typical_kinds) or not (all(upper[1:]) and _are_names(upper)):
            return False
        are_short = all(len(cell) < 5 or cell[0] in "([" for cell in lower)
        is_known = any(column_key(cell) in known for cell in lower)
        is_as_wide = len(kinds[index - 1]) <= max(len(kinds[index]), len(typical_kinds))
        return is_as_wide and (len(typical_kinds) > 2 or are_short) and not is_known

    top = names[-1]
    while top and is_header_above(top):
        top -= 1
    return top


def _ends(lines: Sequence[Line]) -> Iterator[Line]:
    """Keep the first cells of each line, by which those that are no data are found."""
    return ((number, cells[:CELLS_SUMMED]) for number, cells in lines)


def _repeats(
    body: Sequence[Line], table: Lines, above: Sequence[Line], typical_kinds: str
) -> Iterator[int]:
    """Yield the lines that repeat one above the data, as where files were joined."""
    for _, cells in above:
        place = next(i for i, cell in enumerate(cells) if cell)
        is_told_by_start = not is_number(cells[place]) and typical_kinds[place : place + 1] == "n"
        starts = pa.array([cells[place], "\ufeff" + cells[place]])
        for index in np.flatnonzero(pc.is_in(table.column(place), starts)).tolist():
            if is_told_by_start or list(body[index][1])[place + 1 :] == list(cells[place + 1 :]):
                yield index


def _summaries(body: Sequence[Line], table: Lines) -> Iterator[int]:
    """Yield the last lines if they are named like statistics, and any that sum up those above."""
    end = len(body)
    while end > 2 and _is_named_summary(body[end - 1][1], table):
        end -= 1
        yield end
    totals = {end - 1} if end > 3 else set()
    places = range(min(CELLS_SUMMED, table.widths.max(initial=0)))
    for place in places[:3]:
        is_total = pc.match_substring_regex(table.column(place)[:end], TOTAL, ignore_case=True)
        totals.update(np.flatnonzero(is_total).tolist())

    @cache
    def numbers_at(place: int) -> np.ndarray:
        """Read a column only when it is asked for: the first rules out nearly any line."""
        return Column(table.column(place)).any_numbers()

    start = 0
    for index in sorted(totals):
        if _is_sum(map(numbers_at, places), start, index, body[index][1]):
            start = index + 1
            yield index


def _is_named_summary(cells: Sequence[str], table: Lines) -> bool:
    """A class may be called `average` too, and then has more than one row."""
    return any(
        SUMMARY.search(cell) and pc.sum(pc.equal(table.column(place), cell)).as_py() == 1
        for place, cell in enumerate(islice(cells, 3))
    )


def _is_sum(columns: Iterable[np.ndarray], start: int, index: int, cells: Sequence[str]) -> bool:
    """Whether a line has a name or a blank, and otherwise the sums of the lines from `start`."""
    sums = 0
    for column in columns:
        above = np.nan_to_num(column[start:index], posinf=0, neginf=0)
        if np.isfinite(column[index]) and np.count_nonzero(above) > 1:
            if abs(above.sum() - column[index]) > 2e-3 * np.linalg.norm(above):
                return False
            sums += 1
    has_text = any(not cell or not is_number(cell) for cell in islice(cells, CELLS_SUMMED))
    return sums > 1 or (sums == 1 and has_text)


def _without(lines: Sequence[Line], dropped: Collection[int]) -> Sequence[Line]:
    count = len(lines) - len(dropped)
    if all(i >= count for i in dropped):
        return lines[:count]
    if not isinstance(lines, Lines):
        return [line for i, line in enumerate(lines) if i not in dropped]
    is_kept = ~np.isin(np.arange(len(lines)), list(dropped))
    return Lines(lines.numbers[is_kept], lines.cells.filter(is_kept))
