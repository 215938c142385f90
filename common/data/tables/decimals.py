"""Whether a table's commas and points part decimals or thousands."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from common.core.errors import UserError
from common.data.cells import to_number
from common.data.reading import Reading

THOUSANDS = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?")
    for mark, other in (",.", ".,")
}
DECIMALS = {mark: re.compile(rf"[+-]?\d*\{mark}\d+([eE][+-]?\d+)?") for mark in ",."}
OTHER = {",": ".", ".": ","}

Read = Callable[[str, str], float]
"""(cell, its place) -> the number."""


def shown_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark if some number can be read in only one way, as 0,5 or 1,250.5."""
    has_point = False
    for cell in cells:
        if "," in cell and _shows(",", cell):
            return ","
        has_point = has_point or _shows(".", cell)
    return "." if has_point else None


def _shows(mark: str, cell: str) -> bool:
    if THOUSANDS[OTHER[mark]].fullmatch(cell):
        return not DECIMALS[OTHER[mark]].fullmatch(cell)
    return bool(DECIMALS[mark].fullmatch(cell)) and not THOUSANDS[mark].fullmatch(cell)


def decimal_mark(
    cells: Sequence[str], where: str, reading: Reading, of_file: str | None = None
) -> str | None:
    """Return the decimal mark of a column, or None where a comma and a point may both be one.

    `of_file` is what the other columns show. Beside whole hundreds, 1,250 is a whole number too.
    """
    reading.used.add("decimal")
    if mark := reading.options.decimal or shown_mark(cells) or of_file:
        return mark
    with_comma = next((cell for cell in cells if THOUSANDS[","].fullmatch(cell)), None)
    whole = [cell.lstrip("+-") for cell in cells if cell.lstrip("+-").isdecimal()]
    if max(map(len, whole), default=0) == 3:
        if with_comma:
            return "."
        if 0 < max((cell.find(".") for cell in cells), default=0) < 2:
            return ","
    if with_comma:
        raise UserError(
            f"{where} has {with_comma!r}, whose comma may part thousands or decimals. Give "
            "--decimal . for the first, or --decimal , for the second."
        )
    return None


def number_reader(mark: str | None, reading: Reading) -> Read:
    """Return `to_number` for a decimal mark."""
    if mark is None:
        return to_number
    thousands = OTHER[mark]

    def read(cell: str, where: str) -> float:
        if THOUSANDS[thousands].fullmatch(cell):
            cell = cell.replace(thousands, "")
        elif thousands in cell and reading.options.decimal:
            raise UserError(f"{where} has {cell[:40]!r}, which does not fit --decimal {mark}")
        return to_number(cell, where)

    return read


def reader_for(rows: Iterable[tuple[str, Sequence[Any]]], reading: Reading) -> Read:
    """Return the reader for numbers of one kind. `rows` pairs a row's place with its cells."""
    cells: set[str] = set()
    place = ""
    for where, row in rows:
        texts = [cell for cell in row if isinstance(cell, str)]
        if "," in "".join(texts):
            place = place or where
            cells.update(texts)
            if shown_mark(texts):
                break
    return number_reader(decimal_mark(sorted(cells), place, reading), reading)


def read_cells(cells: Sequence[Any], where: str, read: Read) -> np.ndarray:
    """Read many cells at once where they are plain numbers, and else each by `read`."""
    if read is to_number:
        with suppress(ValueError):
            return np.array(cells, float)
    return np.array([read(cell, where) if isinstance(cell, str) else cell for cell in cells], float)
