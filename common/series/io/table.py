"""Series in a table with a row for each: in a column for each time step, or as lists in cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from common.core.errors import UserError, first_few, first_line
from common.data.cells import Header, as_text, column_key, find_column, is_number, to_number
from common.data.layout.table_labels import read_splits_of
from common.data.layout.targets import SPLIT_COLUMNS, Target
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.tables.arrow import check_parquet_size, class_names
from common.data.tables.labels import LABEL_COLUMNS, from_weights
from common.data.tables.large import cells_of, may_hold_comma
from common.data.tables.numbers import read_cells, reader_for
from common.series.io.traces import (
    GROUP_KEYS,
    INPUT_KEYS,
    LABEL_KEYS,
    NAME_KEYS,
    Trace,
    each_usable,
    stacked,
)

# Telling from a header which columns are the time steps of a series, and in what order.

TIME_STEP_STEMS = ("", "t", "time")
CHANNEL_STEMS = ("ch", "chan", "channel", "sensor", "eeg", "emg")
NUMBERED = re.compile(r"(.*?)([+-]?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?)[\s_]*[(\[]?([a-zµ]{0,2})[)\]]?")
"""A column's stem, time step and unit, as in `t12`, `t-2`, `5e-05` or `0.5 s`."""
MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    "|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
DATES = (
    r"\d{1,4}([-/:.]\d{1,4}){2}.*",  # 2024-01-31, 00:30:15
    r"\d{4}[-/ ]?[qwm]\d\d?",  # 2024Q1
    r"\d{4}[-/]\d\d|\d\d/\d{4}",  # 2024-01
    r"\d+:\d\d.*",  # 00:30
    rf"(\d+[ -])?{MONTH}([ -]\d+)*",  # Jan 2024
)
DATED = re.compile(rf"(|[a-z_ ]*?[_ ]|[a-z](?=\d))({'|'.join(DATES)})")
"""A column's stem, and its date or time of day."""


def find_runs(columns: Sequence[str]) -> dict[str, list[str]]:
    """Return each channel's columns in the order of time: `a0, a1, b0, b1` are two channels."""
    runs: dict[tuple[str, str], list[tuple[float | None, str]]] = defaultdict(list)
    for column in columns:
        name = Header.typed(column).lower().replace("\N{MINUS SIGN}", "-")
        if dated := DATED.fullmatch(name):
            runs[dated[1].strip("_ "), ""].append((None, column))
        elif numbered := NUMBERED.fullmatch(name):
            time_step = float(numbered[2].replace(",", "."))
            runs[column_key(numbered[1]).strip("_"), numbered[3]].append((time_step, column))
        else:
            runs[column, ""].append((0.0, column))  # `t` beside `t-1` is the present

    kept = {key: run for key, run in runs.items() if len(run) > 1}
    stems = Counter(stem for stem, _ in kept)
    return {
        stem if stems[stem] == 1 else f"{stem}_{unit}": _in_order(run)
        for (stem, unit), run in kept.items()
    }


def _in_order(run: Sequence[tuple[float | None, str]]) -> list[str]:
    """Keep the file's order, but sort plain numbers, which a tool may have sorted as text."""
    time_steps = [time_step for time_step, _ in run if time_step is not None]
    steps = np.diff(time_steps)
    is_steady = (steps > 0).all() or (steps < 0).all()
    if len(time_steps) < len(run) or (is_steady and min(time_steps) < 0):
        return [column for _, column in run]
    has_hyphens = max(time_steps) <= 0 and Header.typed(run[0][1])[0].isalpha()
    order = np.argsort(np.abs(time_steps) if has_hyphens else time_steps, kind="stable")
    return [run[i][1] for i in order]


# Series in a table with a row for each: in a column for each time step, or as lists in cells.

NOT_VALUES = (*NAME_KEYS, *GROUP_KEYS, *LABEL_COLUMNS, "", "unnamed:_0")

LONGEST_BY_CHANCE = 6
MIN_COUNTED = 8

Cells = Mapping[str, Any]


@dataclass(frozen=True)
class ParquetColumns:
    """A Parquet file, whose cells become Python's values a column at a time."""

    table: pa.Table
    where: str

    @classmethod
    def of(cls, content: bytes, where: str) -> "ParquetColumns":
        """Open a Parquet file."""
        from pyarrow import parquet

        check_parquet_size(content, where)
        try:
            return cls(parquet.read_table(pa.BufferReader(content)), where)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UserError(
                f"{where} is not whole Parquet ({first_line(error)}). Write it again."
            ) from None

    @cached_property
    def _spelled(self) -> dict[str, str]:
        return {Header(name): name for name in self.table.column_names if name[:2] != "__"}

    @cached_property
    def _classes(self) -> dict[str, Sequence[str]]:
        return class_names(self.table.schema)

    @property
    def names(self) -> list[str]:
        return list(self._spelled)

    def cells(self, column: str) -> list[Any]:
        """Return a column's cells as text."""
        name = self._spelled[column]
        cells = self.table[name].to_pylist()
        classes = self._classes.get(name)
        return [_class_names(cell, classes) for cell in cells] if classes else cells

    def rows(self) -> list[tuple[str, Cells]]:
        """Pair how a message names each row with its cells."""
        names = self.names
        rows = (
            dict(zip(names, row, strict=True)) for row in zip(*map(self.cells, names), strict=True)
        )
        return [(f"{self.where}, row {n},", row) for n, row in enumerate(rows)]


def series_of_rows(
    rows: Sequence[tuple[str, Cells]], where: str, options: ReaderOptions
) -> Iterator[Trace]:
    """Yield a series for each row. `rows` pairs how a message names a row with its cells."""
    if not rows:
        return
    columns = list(rows[0][1])
    cells = [row for _, row in rows]
    labels = options.label_columns(columns, cells, LABEL_KEYS, where)
    reading = options.reading
    if labels.used:
        reading.report.used.add("label_column")
        reading.note(
            f"Classes: the column {first_few(list(map(Header.typed, labels.used)), 3)} of {where}."
        )
    split_columns, splits = splits_of_rows(cells, where, reading)
    group = (
        options.group(columns, labels.used, lambda n: (as_text(r[n]) for r in cells), where) or ""
    )
    name = find_column(columns, NAME_KEYS) or ""
    taken = {*labels.used, group, *split_columns, *NOT_VALUES}
    free = [column for column in columns if column not in taken]
    by_stem = _as_trained(free, where, options) or _channels(free, cells, where, options)
    channels = list(by_stem.values())
    in_series = set(chain.from_iterable(channels))
    used = {*in_series, *labels.used, group, name, *split_columns, ""}
    if left_out := [Header.typed(column) for column in columns if column not in used]:
        reading.note(f"Not part of the series: the columns {first_few(left_out, 12)}.")
    time_steps = [column for run in channels if len(run) > 1 for column in run]
    read = reader_for(((i, cells_of(r, time_steps)) for i, r in rows if may_hold_comma(r)), reading)
    vectors = _label_vectors([row.get(labels.column or "") for row in cells])
    about = [column for column in (*labels.used, group, name) if column]

    def trace_of(index: int, here: str, row: Cells) -> Trace:
        parts = [_channel(cells_of(row, channel), here, read) for channel in channels]
        may_turn = len(parts) == 1 and parts[0].ndim == 2
        if not may_turn and any(values.ndim != 1 for values in parts):
            raise UserError(f"{here} has lists nested too deep. Name one column with --input-key.")
        text = dict(zip(about, map(as_text, cells_of(row, about)), strict=True))
        if vectors is None:
            label = labels.read(text, here)
        else:
            names = list(map(str, range(vectors.shape[1])))
            label = from_weights(names, vectors[index], here, options.are_numbers)
        values = parts[0] if may_turn else stacked(parts)
        split = splits[index] if splits else ""
        names_of_row = text.get(name, ""), text.get(group, "")
        return Trace(here, values, label, *names_of_row, split, may_turn, columns=by_stem)

    readers = (
        (here, partial(trace_of, index, here, row)) for index, (here, row) in enumerate(rows)
    )
    yield from each_usable(readers, reading.row_log)


def splits_of_rows(
    rows: Sequence[Cells], where: str, reading: Reading
) -> tuple[list[str], list[str]]:
    """Return the columns that may name a split, and each row's split if one does."""
    named = column_key(reading.options.split_column or "split")
    columns = [column for column in (*SPLIT_COLUMNS, named) if column in rows[0]]
    texts = [{column: as_text(row[column]) for column in columns} for row in rows]
    return columns, read_splits_of(texts, (), Target(), reading, where)


def _as_trained(
    columns: list[str], where: str, options: ReaderOptions
) -> dict[str, list[str]] | None:
    """Match a trained model's channels by name. A single one may go by any other names."""
    if not options.columns or options.input_key in options.required:
        return None
    runs = find_runs(columns)
    present = set(columns)
    wanted = list(chain.from_iterable(options.columns.values()))
    if not present & set(wanted) and len(options.columns) == 1:
        return None
    missing = [column for column in wanted if column not in present]
    if missing and (options.length or not options.columns.keys() <= runs.keys()):
        raise UserError(
            f"{where} has no column {first_few(missing)}. Columns are matched by name, and the "
            f"model was trained on {first_few(wanted, 6)}."
        )
    return {stem: runs.get(stem) or list(column) for stem, column in options.columns.items()}


def _channels(
    columns: list[str], rows: Sequence[Cells], where: str, options: ReaderOptions
) -> dict[str, list[str]]:
    """Return the columns of each channel: `a0, a1, ..., b0, b1, ...` are two."""
    sample = [cells_of(row, columns) for row in rows[:20]]
    lists = [c for c, *cells in zip(columns, *sample, strict=True) if any(map(_holds_list, cells))]
    found = {column: [column] for column in lists} or find_runs(columns)
    numbers = [c for c, *cells in zip(columns, *sample, strict=True) if _are_numbers(cells)]
    if not lists and not options.input_key and len(numbers) > 2 and _are_by_chance(found, numbers):
        found = {"": numbers}
    if options.input_key:
        keys = [column_key(key).strip("_") for key in options.input_key.split(",")]
        chosen = [options.key("--input-key", key, list(found), (), where) for key in keys]
        if all(chosen):
            return {key: found[key] for key in chosen if key}
    if default_column := find_column(lists, INPUT_KEYS[1:]):
        return {default_column: [default_column]}
    if len({len(run) for run in found.values()}) != 1:
        raise UserError(
            f"{where} does not show which columns hold the series, among {first_few(columns, 8)}. "
            "Number them, such as t0, t1, t2, and give that stem as --input-key."
        )
    return found


def _are_numbers(cells: Sequence[Any]) -> bool:
    """Whether cells are measurements: mostly numbers, which do not just count the rows."""
    texts = list(map(as_text, cells))
    if len(texts) > MIN_COUNTED and all(map(str.isdecimal, texts)):
        return set(np.diff(list(map(float, texts)))) != {1}
    return any(texts) and 2 * sum(map(is_number, texts)) > len(texts)


def _are_by_chance(runs: Mapping[str, list[str]], numbers: Sequence[str]) -> bool:
    """Whether numbered columns are a few among other measures, as `pm10, pm25` beside `wind`."""
    numbered = set(chain.from_iterable(runs.values()))
    others = len(set(numbers) - numbered)
    longest = max(map(len, runs.values()), default=0)
    return not runs.keys() & set(TIME_STEP_STEMS) and longest <= min(LONGEST_BY_CHANCE, 2 * others)


def _holds_list(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(items := _items(cell)) > 2 and all(map(is_number, items))
    return isinstance(cell, list) and not any(isinstance(item, str) for item in cell)


def _items(cell: str) -> list[str]:
    inside = cell.strip("[] ")
    return inside.split(next((mark for mark in ";," if mark in inside), None))


def _channel(cells: Sequence[Any], where: str, read: Callable[[str, str], float]) -> np.ndarray:
    """Read one channel from a cell for each time step, or from one cell with a list."""
    if len(cells) == 1 and not isinstance(cells[0], str):
        cells = cells[0] or []
    elif len(cells) == 1:
        cells = _items(cells[0])
        read = to_number
    try:
        return read_cells(cells, where, read)
    except (ValueError, TypeError):
        raise UserError(f"{where} has a cell that is not an even array of numbers.") from None


def _label_vectors(cells: Sequence[Any]) -> np.ndarray | None:
    """Return (rows, classes) if the cells hold a weight for each class, else None."""
    if not all(isinstance(cell, list) and len(cell) == len(cells[0]) > 1 for cell in cells):
        return None
    try:
        vectors = np.array(cells)
    except ValueError:
        return None
    is_hot = vectors.dtype.kind in "iub" and np.isin(vectors, (0, 1)).all()
    return (
        vectors.astype(float)
        if vectors.ndim == 2 and (is_hot or vectors.dtype.kind == "f")
        else None
    )


def _class_names(cell: Any, classes: Sequence[str]) -> Any:
    if isinstance(cell, list):
        return [_class_names(item, classes) for item in cell]
    return classes[cell] if cell is not None and 0 <= cell < len(classes) else None
