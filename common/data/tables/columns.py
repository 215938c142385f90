"""One column of a long table, read all at once."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.data.cells import MISSING, is_number, to_number
from common.data.reading import Reading
from common.data.tables.decimals import OTHER, number_reader

CELLS_SAMPLED = 200
TIME = re.compile(r"(\d{1,4}([-/.])\w{1,3}\2\d{1,4}([ T]|$))?(\d{1,2}:\d\d[\w:.,+ -]*)?")
"""A date, a time of day, or both."""


class Column(Sequence[str]):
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
        read, (values, codes) = number_reader(mark, reading), self.coded
        firsts = np.unique(codes, return_index=True)[1].tolist()
        return np.array([read(v, place(at)) for v, at in zip(values, firsts, strict=True)])[codes]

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
