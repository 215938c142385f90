"""Series in text files: the UEA archive's `.ts`, the UCR archive's rows, and CSV with a header."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from common.core.errors import UserError
from common.data.cells import MISSING, column_key, is_number, to_number
from common.data.reader_options import ReaderOptions
from common.data.reading import RowLog
from common.data.tables.body import header_and_body
from common.data.tables.dialect import decode_text, rows_under
from common.data.tables.formats import lines_of
from common.data.tables.labels import Label, from_cell
from common.data.tables.large import Line, may_hold_comma
from common.data.tables.numbers import read_cells, reader_for
from common.series.io.table import series_of_rows
from common.series.io.traces import LABEL_KEYS, NAME_KEYS, Trace, each_usable, stacked

FIRST, LAST = "first", "last"
"""Values of `--label-key`, for a file without a header."""


def read_text(content: bytes, where: str, options: ReaderOptions) -> Iterator[Trace]:
    """Read the series in a text file."""
    if is_ts(content, where):
        return _ts(decode_text(content, where, options.reading), where, options)
    return read_lines(*header_and_lines(content, where, options), where, options)


def is_ts(content: bytes, where: str) -> bool:
    """Whether a file is in the UEA archive's `.ts` format."""
    if b"@" not in content:
        return False
    text = content.replace(b"\0", b"") + b"\n"
    return not where.lower().endswith(".xlsx") and bool(re.search(rb"(?im)(^|\r)\s*@data\s", text))


def header_and_lines(
    content: bytes, where: str, options: ReaderOptions
) -> tuple[list[str] | None, Sequence[Line]]:
    """Split a text table into any header and its lines."""
    known = [*LABEL_KEYS[:-1], *NAME_KEYS]
    if options.label_key not in (None, FIRST, LAST):
        known.append(column_key(options.label_key))
    return header_and_body(lines_of(content, where, options.reading), where, options.reading, known)


def read_lines(
    header: Sequence[str] | None, lines: Sequence[Line], where: str, options: ReaderOptions
) -> Iterator[Trace]:
    """Read a table that has a series in each line."""
    if header is None:
        return _bare_rows(lines, where, options)
    if options.label_key in (FIRST, LAST) and options.label_key not in map(column_key, header):
        options = replace(options, label_key=header[0 if options.label_key == FIRST else -1])
    if log := options.reading.row_log:
        lines = list(_fitting(header, lines, where, log))
    rows = rows_under(header, lines, "", where)
    return series_of_rows([(f"{where}, line {n},", row) for n, row in rows], where, options)


def _fitting(
    header: Sequence[str], lines: Sequence[Line], where: str, log: RowLog
) -> Iterator[Line]:
    """Empty the lines that have too many cells, and note that."""
    for number, cells in lines:
        if is_too_wide := any(cells[len(header) :]):
            here = f"{where}, line {number},"
            log.problems[here] = f"{here} has more cells than the header."
        yield number, [] if is_too_wide else cells


def _ts(text: str, where: str, options: ReaderOptions) -> Iterator[Trace]:
    options.key("--group-column", options.group_column, [], (), where)
    tags: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        here = f"{where}, line {number},"
        if not line or line.startswith(("#", "%")):
            continue
        if "@data" not in tags:
            tag, value, *_ = *line.lower().split(), ""
            tags[tag] = value
            if value == "true" and tag == "@timestamps":
                raise UserError(f"{here} has {line[:40]}. Give evenly spaced series without them.")
            if tag == "@attribute":
                raise UserError(f"{where} is ARFF. Give the archive's .ts or .tsv file instead.")
            continue
        parts = line.split(":")
        label = parts.pop() if "true" in (tags.get("@classlabel"), tags.get("@targetlabel")) else ""
        channels = [[to_number(cell, here) for cell in part.split(",")] for part in parts]
        yield Trace(here, stacked(channels), from_cell(label, options.certain_separators))


def _bare_rows(lines: Sequence[Line], where: str, options: ReaderOptions) -> Iterator[Trace]:
    """Read rows without a header, whose first or last cell may be the label."""
    options.key("--group-column", options.group_column, [], (), where)
    if all(not cells[-1] for _, cells in lines):  # a delimiter ends each line
        lines = [(number, cells[:-1]) for number, cells in lines]
    rows = [cells for _, cells in lines]
    side = options.key("--label-key", options.label_key, [FIRST, LAST], (), where)
    if side is None or (options.is_trained and options.label_key not in options.required):
        side = _label_side(rows, options)
    if side:
        other = LAST if side == FIRST else FIRST
        options.reading.note(
            f"Classes: the {side} column of {where}, which has no header (--label-key {other} "
            f"takes the {other})."
        )
    values = {FIRST: slice(1, None), LAST: slice(-1), None: slice(None)}[side]
    places = [f"{where}, line {number}," for number, _ in lines]
    unclear = (row for row in zip(rows, places, strict=True) if may_hold_comma(row[0]))
    read = reader_for(((here, cells[values]) for cells, here in unclear), options.reading)

    def trace_of(cells: Sequence[str], here: str) -> Trace:
        label: Label = {}
        if side:
            name = _class_name(cells[0] if side == FIRST else _last_filled(cells))
            label = from_cell(name, "" if is_number(name) else options.certain_separators)
        if side == LAST:
            cells = cells[: max(i for i, cell in enumerate(cells) if cell) + 1]
        return Trace(here, stacked([read_cells(list(cells[values]), here, read)]), label)

    readers = (partial(trace_of, *row) for row in zip(rows, places, strict=True))
    yield from each_usable(zip(places, readers, strict=True), options.reading.row_log)


def _last_filled(cells: Sequence[str]) -> str:
    return next(cell for cell in reversed(cells) if cell)


def _label_side(rows: Sequence[Sequence[str]], options: ReaderOptions) -> str | None:
    """Decide for the whole file whether its rows start or end with a label, or have none."""
    ends = {
        FIRST: [_class_name(cells[0]) for cells in rows],
        LAST: [_class_name(_last_filled(cells)) for cells in rows],
    }
    for side, cells in ends.items():
        if 2 * sum(not is_number(cell) for cell in cells) > len(cells):
            return side
    widths = set(map(len, rows))
    if options.is_trained and widths == {options.length}:
        return None
    if options.classes:
        known = {
            side: sum(cell in options.classes for cell in cells) for side, cells in ends.items()
        }
        side = max(known, key=lambda name: (known[name], name == (options.label_key or FIRST)))
        has_room = options.length is not None and widths == {options.length + 1}
        is_plain = 2 * known[side] > len(rows) and (
            _are_whole(ends[side]) or known[side] == len(rows)
        )
        return side if has_room or is_plain else None

    first, last = (len(set(cells)) for cells in ends.values())
    last_fits = (
        _are_whole(ends[LAST]) and 1 < last <= len(rows) / 2 and not set(ends[LAST]) & set(MISSING)
    )
    if _are_whole(ends[FIRST]) or not all(map(is_number, ends[FIRST])):
        # Whole readings vary much more than classes do.
        return LAST if last_fits and first > max(3 * last, len(rows) / 3) else FIRST
    if last_fits:
        return LAST
    return FIRST if options.are_numbers or first <= min(10, len(rows) / 2) else None


def _are_whole(cells: Sequence[str]) -> bool:
    return all(
        re.fullmatch(r"[+-]?\d*([.,]0+)?", cell) or cell.lower() in MISSING for cell in cells
    )


def _class_name(cell: str) -> str:
    """Return a class's name. The UCR archive's older files write the class 2 as 2.0000000e+00."""
    is_written_out = re.fullmatch(r"-?\d\.\d+e[+-]\d\d", cell) and float(cell).is_integer()
    return str(int(float(cell))) if is_written_out else cell
