"""Large tables, whose lines and columns Arrow holds and reads all at once."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.data.cells import MISSING, is_number, to_number
from common.data.reading import Reading
from common.data.tables.numbers import OTHER, number_reader

# The lines of a large table, held by Arrow: Python's strings take five times the memory.

CELL_BATCH_SIZE = 1 << 18
CHARACTER_BATCH_SIZE = 1 << 22

Line = tuple[int, Sequence[str]]
"""A line's number in its file, and its cells."""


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


class Lines(Sequence[Line]):
    """Lines that give a whole column at once."""

    def __init__(self, numbers: np.ndarray, cells: pa.ChunkedArray) -> None:
        self.numbers = numbers
        self.cells = cells

    @classmethod
    def of(cls, lines: Iterable[Line]) -> "Lines":
        if isinstance(lines, Lines):
            return lines
        rest = iter(lines)
        kind = pa.list_(pa.string())
        chunks = []
        numbers: list[int] = []
        for first in rest:
            some = list(chain([first], islice(rest, CELL_BATCH_SIZE // (1 + len(first[1])))))
            numbers += [number for number, _ in some]
            chunks.append(pa.array([list(cells) for _, cells in some], kind))
        return cls(np.array(numbers, np.int64), pa.chunked_array(chunks, kind))

    @classmethod
    def split(cls, text: str, delimiter: str) -> "Lines":
        """Split a text without quotes, and leave out its empty lines."""
        numbers = []
        chunks = []
        start = 0
        count = 0
        while start < len(text):
            end = text.find("\n", start + CHARACTER_BATCH_SIZE) + 1 or len(text)
            part = text[start:end].replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
            lines = pc.split_pattern(pa.array([part]), "\n").values
            is_filled = pc.not_equal(pc.utf8_trim(lines, f"{delimiter} \t"), "")
            rows = pc.split_pattern(lines.filter(is_filled), delimiter)
            cells = pc.utf8_trim_whitespace(rows.values)
            chunks.append(pa.ListArray.from_arrays(rows.offsets, cells))
            numbers.append(count + 1 + np.flatnonzero(is_filled))
            start = end
            count = count + len(lines)
        return cls(np.concatenate(numbers), pa.chunked_array(chunks))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Lines(self.numbers[index], self.cells[index])
        return int(self.numbers[index]), WideLine(self.cells[index].values)

    def __iter__(self) -> Iterator[Line]:
        return zip(self.numbers.tolist(), (WideLine(row.values) for row in self.cells), strict=True)

    @property
    def widths(self) -> np.ndarray:
        return pc.list_value_length(self.cells).to_numpy()

    def column(self, place: int) -> pa.Array:
        """Return each line's cell at a place, which is empty where the line is shorter."""
        parts = []
        for chunk in self.cells.chunks:
            offsets = chunk.offsets.to_numpy()
            places = offsets[:-1] + place
            cells = chunk.values.take(pa.array(places, mask=places >= offsets[1:]))
            parts.append(cells.fill_null("") if cells.null_count else cells)
        return pa.concat_arrays(parts) if parts else pa.array([], pa.string())


class WideRow(Mapping[str, str]):
    """A line's cells by their columns. All rows share `places`."""

    __slots__ = ("line", "places")

    def __init__(self, places: Mapping[str, int], line: Sequence[str]) -> None:
        self.places = places
        self.line = line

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
    places = itemgetter(*columns)(row.places)
    cells = list(row.line)
    return itemgetter(*places)(cells + [""] * (max(places) + 1 - len(cells)))


def may_hold_comma(cells: Sequence[str] | Mapping[str, Any]) -> bool:
    """Whether a row is worth searching for a decimal mark."""
    line = cells.line if isinstance(cells, WideRow) else cells
    return not isinstance(line, WideLine) or pc.any(pc.match_substring(line.cells, ",")).as_py()


# One column of a long table, read all at once.

CELLS_SAMPLED = 200
TIME = re.compile(r"(\d{1,4}([-/.])\w{1,3}\2\d{1,4}([ T]|$))?(\d{1,2}:\d\d[\w:.,+ -]*)?")
"""A date, a time of day, or both."""


class Column(Sequence[str]):
    """One column of a large table, held by Arrow."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Any) -> Any:
        return self.cells[index].as_py()

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.cells.take(rows))

    @cached_property
    def sample(self) -> list[str]:
        """Evenly spaced cells that are not missing."""
        cells = self.cells.take(np.arange(0, len(self), 1 + len(self) // CELLS_SAMPLED))
        return [cell for cell in cells.to_pylist() if cell.lower() not in MISSING]

    @cached_property
    def coded(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells in the order of their first rows, and each row's place among them."""
        encoded = self.cells.dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    @cached_property
    def distinct(self) -> int:
        return pc.count_distinct(self.cells).as_py()

    @cached_property
    def holds_numbers(self) -> bool:
        """Whether most filled cells are numbers. The others are then mistakes, and reported."""
        return 2 * sum(map(is_number, self.sample)) >= len(self.sample)

    @property
    def holds_times(self) -> bool:
        return not self.holds_numbers and all(map(TIME.fullmatch, self.sample))

    def holding(self, text: str) -> list[str]:
        """Return the first cells that hold a text."""
        return self.cells.filter(pc.match_substring(self.cells, text))[:CELLS_SAMPLED].to_pylist()

    def numbers(self, mark: str | None, reading: Reading, place: Callable[[int], str]) -> Any:
        """Read the cells by a decimal mark. `place` names a row for a message."""
        if not (mark and self.holding(OTHER[mark])) and (plain := self._plain()) is not None:
            return plain
        read = number_reader(mark, reading)
        (values, codes) = self.coded
        firsts = np.unique(codes, return_index=True)[1].tolist()
        return np.array([read(v, place(i)) for v, i in zip(values, firsts, strict=True)])[codes]

    def any_numbers(self) -> np.ndarray:
        """Read the cells for a look at them, with NaN for what is no number."""
        if (plain := self._plain()) is not None:
            return plain
        values, codes = self.coded
        return np.array([to_number(v, "") if is_number(v) else np.nan for v in values])[codes]

    def _plain(self) -> np.ndarray | None:
        """Let Arrow read the numbers, if it can. Each cell that it fails on takes long."""
        if not self.holds_numbers:
            return None
        if "," not in "".join(self.sample):
            with suppress(pa.ArrowInvalid):
                return pc.cast(self.cells, pa.float64()).to_numpy()
        is_missing = pc.is_in(pc.utf8_lower(self.cells), pa.array(MISSING))
        cells = pc.if_else(is_missing, "nan", pc.replace_substring(self.cells, ",", "."))
        with suppress(pa.ArrowInvalid):
            return pc.cast(cells, pa.float64()).to_numpy()
        return None
