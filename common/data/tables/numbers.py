"""A table's numbers: their decimal marks, and values that no measurement gave."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from common.core.console import notice
from common.core.errors import UserError
from common.data.cells import to_number
from common.data.reading import Reading

# Whether a table's commas and points part decimals or thousands.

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
    reading.report.used.add("decimal")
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


# Finding values that no measurement gave, such as an instrument's overload reading of 9.9e37.

ABSURD = 1e30
"""A value this large is a marker, whatever the rest of the data is like."""
ABSURD_FACTOR, SUSPICIOUS_FACTOR = 1e9, 1e3
"""How many times a channel's usual peak a value may be before it is refused, or warned of."""


def find_outliers(examples: Sequence[np.ndarray], places: Sequence[str]) -> dict[int, str]:
    """Return a sentence for each (time, channels) example that must be refused, and warn of others.

    One such value ruins the statistics that every example is scaled by.
    """
    peaks = np.stack([np.abs(np.nan_to_num(values)).max(axis=0) for values in examples])
    peaks = peaks.astype(np.float64)  # (examples, channels)
    typical = np.array(
        [np.median(channel[channel > 0]) if channel.any() else 1.0 for channel in peaks.T]
    )
    factors = np.where(peaks >= ABSURD, np.inf, peaks / typical)

    def sentence(index: int) -> str:
        channel = factors[index].argmax()
        values = np.nan_to_num(examples[index][:, channel])
        text = f"{places[index]} has the value {values[np.abs(values).argmax()]:.3g}"
        if typical[channel] < peaks[index, channel]:
            text += f", where most stay near {typical[channel]:.3g}"
        return text

    worst = factors.max(axis=1)
    refused = {index: sentence(index) for index in np.flatnonzero(worst > ABSURD_FACTOR).tolist()}
    suspicious = np.flatnonzero((worst > SUSPICIOUS_FACTOR) & (worst <= ABSURD_FACTOR))
    if len(suspicious):
        largest = int(suspicious[worst[suspicious].argmax()])
        notice(
            f"Warning: {sentence(largest)} ({len(suspicious):,} "
            "examples have such values). If that marks an overload or a gap, write NaN instead."
        )
    return refused
