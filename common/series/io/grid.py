"""A file's cells before they are understood, and whether its rows are series or time steps."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.core.errors import UserError
from common.data.cells import MISSING, Header, as_text, column_key, find_column, is_number
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading, RowLog
from common.data.tables.dialect import under_header
from common.data.tables.labels import LABEL_COLUMNS
from common.data.tables.large import TIME, Column, Line, Lines
from common.data.tables.numbers import decimal_mark, shown_mark
from common.series.io.clock import OF_TIME
from common.series.io.npz import load_npy
from common.series.io.table import CHANNEL_STEMS, TIME_STEP_STEMS, ParquetColumns, find_runs
from common.series.io.text import header_and_lines, is_ts

TIME_COLUMN = re.compile(
    r"(t|ts|time|timestamp|time_stamp|timestep|time_step|datetime|date_time|date|elapsed|seconds"
    r"|millis|seconds_elapsed)(_?[(\[]?(s|sec|seconds|ms|us|µs|ns|utc)[)\]]?)?"
)
SHORT_NAMES = ("t", "ts")
COUNTER_COLUMNS = ("step", "frame", "cycle", "measurement_number", "sample_index")
ID_COLUMNS = (
    "recording_id", "recording", "series_id", "sequence_id", "sequence", "trace_id", "segment_id",
    "segment", "trial_id", "trial", "sample_id", "id", "session_id", "session", "name",
)  # fmt: skip
TIME_STEP_LABELS = (*LABEL_COLUMNS, "targets", "activity", "gesture")
"""`y` is not among them: beside `x` and `z` it is a channel."""
MAX_CHANNELS = 16
"""More columns than this are taken for channels only where something else says so."""
MIN_TIME_STEPS = 4
ROWS_SAMPLED = 200
MAX_CELLS = 20_000_000
MOST_BAD_CELLS = 0.1


@dataclass(frozen=True)
class Grid:
    """A table or a matrix. It has `lines` if it is text, is `typed` if Parquet, or an `array`."""

    where: str
    header: Sequence[str] | None = None
    lines: Sequence[Line] = ()
    typed: ParquetColumns | None = None
    array: np.ndarray | None = None

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Each column's cells as text. Without a header the columns are named 1, 2, 3."""
        if self.typed:
            texts = (
                (name, list(map(as_text, self.typed.cells(name)))) for name in self.typed.names
            )
            return {name: Column(pa.array(cells, pa.string())) for name, cells in texts}
        if math.prod(self.shape) > MAX_CELLS:
            raise UserError(
                f"{self.where} has {math.prod(self.shape):,} cells, and a table with a row for "
                f"each time step may have {MAX_CELLS:,}. Split it into files, or save it as .npy."
            )
        names = self.header or [str(n + 1) for n in range(self.shape[1])]
        table = Lines.of(self.lines)
        beyond = (pc.not_equal(table.column(i), "") for i in range(len(names), self.shape[1]))
        too_wide = [self.lines[int(i)] for cells in beyond for i in np.flatnonzero(cells)[:1]]
        list(under_header(names, too_wide, "", self.where))  # which refuses those, and like names
        return {Header(name): Column(table.column(i)) for i, name in enumerate(names)}

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self.array is not None:
            return self.array.shape
        if self.typed:
            return len(self.typed.table), len(self.typed.names)
        if isinstance(self.lines, Lines):
            return len(self.lines), int(self.lines.widths.max(initial=0))
        return len(self.lines), max((len(cells) for _, cells in self.lines), default=0)

    def place(self, row: int) -> str:
        """Return how a message names a row."""
        return (
            f"{self.where}, line {self.lines[row][0]},"
            if self.lines
            else f"{self.where}, row {row},"
        )

    def numbers(self, names: Sequence[str], reading: Reading) -> np.ndarray:
        """Read columns as (rows, columns). Any of them may show the file's decimal mark."""
        columns = [self.columns[name] for name in names]
        cells = [[*column.sample, *column.holding(",")] for column in columns]
        of_file = shown_mark(chain.from_iterable(cells))
        values = np.empty((self.shape[0], len(names)))
        for index, name in enumerate(names):
            where = f"The column {Header.typed(name)} of {self.where}"
            mark = decimal_mark(cells[index], where, reading, of_file)
            try:
                values[:, index] = columns[index].numbers(mark, reading, self.place)
            except UserError:
                if not reading.row_log:
                    raise
                tidy = self._without_words(columns[index], reading.row_log)
                values[:, index] = tidy.numbers(mark, reading, self.place)
        return values

    def _without_words(self, column: Column, log: RowLog) -> Column:
        """Empty a few cells that hold no number, and note them."""
        cells = column.cells.to_pylist()
        bad = [
            row
            for row, cell in enumerate(cells)
            if cell and not (is_number(cell) or cell.lower() in MISSING)
        ]
        for row in bad if len(bad) <= MOST_BAD_CELLS * len(cells) else ():
            here = self.place(row)
            log.problems[here] = f"{here} has {cells[row][:40]!r}, which is taken as missing."
            cells[row] = ""
        return Column(pa.array(cells, pa.string()))


def open_grid(file: File, options: ReaderOptions) -> Grid | None:
    """Return a file's cells, or None if its format itself says what a series is."""
    if file.suffix == ".npz":
        return None
    content = file.content()
    if file.suffix == ".npy":
        array = load_npy(content, file.where)
        is_matrix = array.ndim == 2 and array.dtype.kind in "fiub"
        if array.ndim == 1 and array.dtype.kind in "fiub" and options.window:
            return Grid(file.where, array=array[:, None])
        return Grid(file.where, array=array) if is_matrix else None
    if file.suffix == ".parquet":
        typed = ParquetColumns.of(content, file.where)
        return Grid(file.where, typed.names, typed=typed) if len(typed.table) else None
    if is_ts(content, file.where):
        return None
    header, lines = header_and_lines(content, file.where, options)
    if header is None and all(not cells[-1] for _, cells in lines):  # a delimiter ends each line
        lines = [(number, cells[:-1]) for number, cells in lines]
    return Grid(file.where, header, lines)


def starts_with_times(grid: Grid) -> bool:
    """Whether every line starts with a time."""
    return bool(grid.lines) and all(
        cells[0] and TIME.fullmatch(cells[0]) and not is_number(cells[0])
        for _, cells in grid.lines[:ROWS_SAMPLED]
    )


def time_columns(grid: Grid, options: ReaderOptions) -> list[str]:
    """Return the columns that tell the time by their name or as dates, the one to go by first.

    `t` may be a temperature, and `step` a motor's, so their values must agree. `T` is left to
    `without_clocks`.
    """
    columns = grid.columns
    channels = set(map(column_key, options.channel_names))
    wanted = column_key(options.time_column or options.clock or "?")
    free = [name for name in columns if name not in channels]
    clocks = [name for name in free if TIME_COLUMN.fullmatch(name)]
    if any(name not in SHORT_NAMES for name in clocks):
        clocks = [name for name in clocks if name not in SHORT_NAMES or columns[name].holds_times]
    clocks = [*sorted(clocks, key="date".__eq__), *(n for n in free if n in COUNTER_COLUMNS)]
    doubtful = (*SHORT_NAMES, *COUNTER_COLUMNS)
    clocks = [name for name in clocks if name not in doubtful or _counts_up(name, columns[name])]
    dates = [name for name in free if columns[name].holds_times and columns[name].distinct > 1]
    return list(dict.fromkeys([*(name for name in columns if name == wanted), *clocks, *dates]))


def _counts_up(name: str, column: Column) -> bool:
    """Whether values go one way, but where recordings start; or are even steps in any order."""
    if not column.holds_numbers or Header.typed(name) == "T":
        return column.holds_times
    values = column.any_numbers()
    rises, falls = (int((sign * np.diff(values) > 0).sum()) for sign in (1, -1))
    ticks, counts = np.unique(values, return_counts=True)
    if 3 * min(rises, falls) <= max(rises, falls):
        return True
    return np.allclose(np.diff(ticks), np.diff(ticks)[0], rtol=0.01) and counts[0] == counts.max()


def is_measured(column: Column) -> bool:
    """Whether a column has changing fractions, whatever it is called: `Id` may be a current."""
    if not column.holds_numbers or len(set(column.sample)) < MIN_TIME_STEPS:
        return False
    values = column.any_numbers()
    return bool(2 * (values % 1 > 0).sum() > len(values) < 2 * np.count_nonzero(np.diff(values)))


def id_columns(grid: Grid, options: ReaderOptions) -> list[str]:
    """Return the columns that name a row's recording. A usual name counts if its values repeat."""
    named = [column_key(name) for name in (options.id_column or "?").split(",")]
    if all(name in grid.columns for name in named):
        return named
    repeating = (
        column
        for column in ID_COLUMNS
        if column in grid.columns
        and MIN_TIME_STEPS * grid.columns[column].distinct <= grid.shape[0]
        and not is_measured(grid.columns[column])
    )
    return [column] if (column := next(repeating, None)) else []


def is_long_format(grid: Grid, options: ReaderOptions, is_one_example: bool) -> bool:
    """Whether a file is as a logger writes it. `is_one_example`: its path or a table labels it."""
    if options.rows != "auto" and not options.is_trained:
        return options.rows == "moments"
    if (options.window or options.id_column or options.time_column) and not options.is_trained:
        return True
    if grid.header is None:
        return _is_one_recording(grid, options, is_one_example)
    if options.rows == "series" and not options.channel_names:
        return False
    columns = [Header(name) for name in grid.header]
    if set(map(column_key, options.channel_names)) & set(columns):
        return True
    named = list(filter(None, columns))
    longest = max(find_runs(named).items(), key=lambda run: len(run[1]), default=("t", []))
    stem = longest[0]
    count = len(longest[1])
    is_wide = count > (2 if stem in TIME_STEP_STEMS else MAX_CHANNELS) and stem not in CHANNEL_STEMS
    if grid.shape[0] < MIN_TIME_STEPS or (not is_wide and _holds_lists(grid)):
        return False
    if is_wide:  # unless pandas has numbered the columns of a recording
        is_numbered = stem == "" and count == len(named)
        return is_numbered and _is_one_recording(grid, options, is_one_example)
    labels = grid.columns.get(find_column(columns, TIME_STEP_LABELS) or "")
    if len(columns) <= 2 and not (labels or count):  # too few to be a series in each row
        return True
    has_one_label = is_one_example and (not labels or labels.distinct < 2)
    is_steady = any(_is_steady(grid.columns[column]) for column in time_columns(grid, options))
    is_steady = is_steady or any(starmap(_may_be_clock, grid.columns.items()))
    fits_model = options.is_trained and not labels and len(columns) == options.channels
    return bool(has_one_label or id_columns(grid, options) or is_steady or fits_model)


def _is_steady(column: Column) -> bool:
    """Whether a column may be a clock: few of its values occur twice, or they stand in order."""
    return MIN_TIME_STEPS * column.distinct > len(column) or column.sample == sorted(column.sample)


def _may_be_clock(name: str, column: Column) -> bool:
    """Whether a column of an unusual name rises evenly, and does not just number the rows."""
    steps = np.diff(Column(column.cells[:ROWS_SAMPLED]).any_numbers())
    if not (len(steps) > 2 * MIN_TIME_STEPS and (steps >= 0).all() and steps.any()):
        return False
    typical = np.median(steps)
    return bool(
        OF_TIME.search(name) or (typical != 1 and (np.abs(steps - typical) < typical / 2).all())
    )


def _holds_lists(grid: Grid) -> bool:
    cells = (column[0] for column in grid.columns.values())
    return any(len(re.findall(r"\d[\s,;]+[+-]?\.?\d", cell)) > 1 for cell in cells)


def _is_one_recording(grid: Grid, options: ReaderOptions, is_one_example: bool) -> bool:
    """Tell by its shape whether a matrix without names is one recording, or many series."""
    rows, columns = grid.shape
    sample = [cells for _, cells in grid.lines[:ROWS_SAMPLED]]
    if rows == 1 or not all(is_number(cells[-1]) for cells in sample):
        return False
    if starts_with_times(grid) and columns <= 1 + MAX_CHANNELS:
        return True
    if options.channels:
        is_timed = columns == options.channels + 1 and bool(options.period)
        is_turned = rows == options.channels > 1
        return columns == options.channels or is_timed or is_turned
    if columns == 1 or not is_one_example:
        return columns == 1
    if rows > columns:
        return True
    has_labels = bool(sample) and all(re.fullmatch(r"-?\d+|\D.*", cells[0]) for cells in sample)
    return rows <= MAX_CHANNELS and not has_labels
