"""The lines of a large, wide table, held by Arrow: Python's strings take five times the memory."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

LINES_AT_ONCE = 1000


class WideLine(Sequence[str]):
    """A line's cells in an Arrow array."""

    __slots__ = ("cells",)

    def __init__(self, cells: pa.Array) -> None:
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Any) -> Any:
        found = self.cells[index]
        return WideLine(found) if isinstance(index, slice) else found.as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells.to_numpy(zero_copy_only=False))


def split_unquoted(text: str, delimiter: str) -> Iterator[tuple[int, WideLine]]:
    """Yield the number and the cells of each line that is not empty."""
    lines = enumerate((line[1] for line in re.finditer(r"([^\r\n]*)(?:\r\n?|\n|$)", text)), start=1)
    filled = ((number, line) for number, line in lines if line.strip(f"{delimiter} \t"))
    while some := dict(islice(filled, LINES_AT_ONCE)):
        rows = pc.split_pattern(pa.array(some.values()), delimiter)
        rows = pa.ListArray.from_arrays(rows.offsets, pc.utf8_trim_whitespace(rows.values))
        yield from zip(some, (WideLine(row.values) for row in rows), strict=True)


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
    return not isinstance(line, WideLine) or pc.any(pc.match_substring(line.cells, ",")).as_py()
