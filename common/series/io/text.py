"""Series in text files: the UEA archive's `.ts`, the UCR archive's rows, and CSV with a header."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from common.core.errors import UserError
from common.data.cells import MISSING, column_key, is_number, to_number
from common.data.reader_options import Hints
from common.data.tables.body import header_and_body
from common.data.tables.dialect import decode_text, rows_under
from common.data.tables.formats import lines_of
from common.data.tables.labels import Label, from_cell
from common.data.tables.large import Line, may_hold_comma
from common.data.tables.numbers import read_cells, reader_for
from common.series.io.table import series_of_rows
from common.series.io.traces import LABEL_KEYS, NAME_KEYS, Trace, stacked

FIRST, LAST = "first", "last"
"""Values of `--label-key`, for a file without a header."""


def read_text(content: bytes, where: str, hints: Hints) -> Iterator[Trace]:
    if is_ts(content, where):
        return _ts(decode_text(content, where, hints.reading), where, hints)
    return read_lines(*header_and_lines(content, where, hints), where, hints)


def is_ts(content: bytes, where: str) -> bool:
    if b"@" not in content:
        return False
    text = content.replace(b"\0", b"") + b"\n"
    return not where.lower().endswith(".xlsx") and bool(re.search(rb"(?im)(^|\r)\s*@data\s", text))


def header_and_lines(
    content: bytes, where: str, hints: Hints
) -> tuple[list[str] | None, Sequence[Line]]:
    known = [*LABEL_KEYS[:-1], *NAME_KEYS]
    if hints.label_key not in (None, FIRST, LAST):
        known.append(column_key(hints.label_key))
    return header_and_body(lines_of(content, where, hints.reading), where, hints.reading, known)


def read_lines(
    header: Sequence[str] | None, lines: Sequence[Line], where: str, hints: Hints
) -> Iterator[Trace]:
    """Read a table that has a series in each line."""
    if header is None:
        return _bare_rows(lines, where, hints)
    if hints.label_key in (FIRST, LAST) and hints.label_key not in map(column_key, header):
        hints = replace(hints, label_key=header[0 if hints.label_key == FIRST else -1])
    rows = rows_under(header, lines, "", where)
    return series_of_rows([(f"{where}, line {n},", row) for n, row in rows], where, hints)


def _ts(text: str, where: str, hints: Hints) -> Iterator[Trace]:
    hints.key("--group-column", hints.group_column, [], (), where)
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
        yield Trace(here, stacked(channels), from_cell(label, hints.certain_separators))


def _bare_rows(lines: Sequence[Line], where: str, hints: Hints) -> Iterator[Trace]:
    """Read rows without a header, whose first or last cell may be the label."""
    hints.key("--group-column", hints.group_column, [], (), where)
    if all(not cells[-1] for _, cells in lines):  # a delimiter ends each line
        lines = [(number, cells[:-1]) for number, cells in lines]
    rows = [cells for _, cells in lines]
    side = hints.key("--label-key", hints.label_key, [FIRST, LAST], (), where)
    if side is None or (hints.classes and hints.label_key not in hints.required):
        side = _label_side(rows, hints)
    if side:
        other = LAST if side == FIRST else FIRST
        hints.reading.note(
            f"Classes: the {side} column of {where}, which has no header (--label-key {other} "
            f"takes the {other})."
        )
    values = {FIRST: slice(1, None), LAST: slice(-1), None: slice(None)}[side]
    places = [f"{where}, line {number}," for number, _ in lines]
    unclear = (row for row in zip(rows, places, strict=True) if may_hold_comma(row[0]))
    read = reader_for(((here, cells[values]) for cells, here in unclear), hints.reading)
    for cells, here in zip(rows, places, strict=True):
        label: Label = {}
        if side:
            name = _class_name(cells[0] if side == FIRST else _last_filled(cells))
            label = from_cell(name, "" if is_number(name) else hints.certain_separators)
        if side == LAST:
            cells = cells[: max(at for at, cell in enumerate(cells) if cell) + 1]
        yield Trace(here, stacked([read_cells(list(cells[values]), here, read)]), label)


def _last_filled(cells: Sequence[str]) -> str:
    return next(cell for cell in reversed(cells) if cell)


def _label_side(rows: Sequence[Sequence[str]], hints: Hints) -> str | None:
    """Decide for the whole file whether its rows start or end with a label, or have none."""
    ends = {
        FIRST: [_class_name(cells[0]) for cells in rows],
        LAST: [_class_name(_last_filled(cells)) for cells in rows],
    }
    for side, cells in ends.items():
        if 2 * sum(not is_number(cell) for cell in cells) > len(cells):
            return side
    if hints.classes:
        widths = set(map(len, rows))
        if widths == {hints.length}:
            return None
        known = {side: sum(cell in hints.classes for cell in cells) for side, cells in ends.items()}
        side = max(known, key=lambda name: (known[name], name == (hints.label_key or FIRST)))
        has_room = hints.length is not None and widths == {hints.length + 1}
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
    return FIRST if hints.are_numbers or first <= min(10, len(rows) / 2) else None


def _are_whole(cells: Sequence[str]) -> bool:
    return all(
        re.fullmatch(r"[+-]?\d*([.,]0+)?", cell) or cell.lower() in MISSING for cell in cells
    )


def _class_name(cell: str) -> str:
    """Return a class's name. The UCR archive's older files write the class 2 as 2.0000000e+00."""
    is_written_out = re.fullmatch(r"-?\d\.\d+e[+-]\d\d", cell) and float(cell).is_integer()
    return str(int(float(cell))) if is_written_out else cell
