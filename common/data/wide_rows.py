"""The lines of a large, wide table, kept as text: a string for each cell is ten times that."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any


class WideLine(Sequence[str]):
    """A line's cells, which are split when they are asked for."""

    __slots__ = ("_count", "delimiter", "text")

    def __init__(self, text: str, delimiter: str, count: int | None = None) -> None:
        self.text, self.delimiter, self._count = text, delimiter, count

    def __len__(self) -> int:
        if self._count is None:
            is_plain = '"' not in self.text
            self._count = self.text.count(self.delimiter) + 1 if is_plain else len(self._cells())
        return self._count

    def _cells(self) -> list[str]:
        return _split(self.text, self.delimiter)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            kept = range(len(self))[index]
            if not kept:
                return []
            if kept.start == 0 and kept.step == 1:
                return WideLine(self.text, self.delimiter, len(kept))
            return self._cells()[: len(self)][index]
        index = range(len(self))[index]
        if '"' not in self.text and index < FEW:
            return self.text.split(self.delimiter, index + 1)[index].strip()
        if '"' not in self.text and (back := self.text.count(self.delimiter) + 1 - index) < FEW:
            return self.text.rsplit(self.delimiter, back)[-back].strip()
        return self._cells()[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells()[: len(self)])


FEW = 8
"""A cell this near to an end of its line, as labels and names are, is found without the others."""


@lru_cache(maxsize=32)
def _split(text: str, delimiter: str) -> list[str]:
    if '"' in text:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = text.split(delimiter)
    return list(map(str.strip, cells))


class WideRow(Mapping[str, str]):
    """A line's cells by their columns. All rows share `places`."""

    __slots__ = ("line", "places")

    def __init__(self, places: Mapping[str, int], line: Sequence[str]) -> None:
        self.places, self.line = places, line

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __getitem__(self, column: str) -> str:
        return self.line[place] if (place := self.places[column]) < len(self.line) else ""


def cells_of(row: Mapping[str, Any], columns: Sequence[str]) -> Sequence[Any]:
    """Return many cells of a row at once."""
    if len(columns) < 2 or not isinstance(row, WideRow):
        return [row[column] for column in columns]
    places, cells = itemgetter(*columns)(row.places), list(row.line)
    return itemgetter(*places)(cells + [""] * (max(places) + 1 - len(cells)))


def may_hold_comma(cells: Sequence[str] | Mapping[str, Any]) -> bool:
    """Whether a row is worth searching for a decimal mark."""
    line = cells.line if isinstance(cells, WideRow) else cells
    if not isinstance(line, WideLine):
        return True
    return "," in (
        line.text if line.delimiter != "," else "".join(line) if '"' in line.text else ""
    )
