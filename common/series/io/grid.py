"""A file's cells before they are understood, and whether its rows are series or moments."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from common.core.errors import UserError
from common.data.cells import Header, as_text, column_key, find_column, is_number
from common.data.files.listing import File
from common.data.tables.dialect import Line, under_header
from common.data.tables.labels import LABEL_COLUMNS
from common.series.io.hints import Hints
from common.series.io.moments import find_runs
from common.series.io.npz import load_npy
from common.series.io.table import Cells, parquet_rows
from common.series.io.text import header_and_lines, is_ts

TIME_COLUMN = re.compile(
    r"(t|ts|time|timestamp|time_stamp|timestep|time_step|datetime|date_time|date|elapsed|seconds"
    r"|millis|seconds_elapsed)(_?[(\[]?(s|sec|seconds|ms|us|µs|ns|utc)[)\]]?)?"
)
COUNTER_COLUMNS = ("step", "frame", "cycle", "measurement_number", "sample_index")
ID_COLUMNS = (
    "recording_id", "recording", "series_id", "sequence_id", "sequence", "trace_id", "segment_id",
    "segment", "trial_id", "trial", "sample_id", "id", "session_id", "session", "name",
)  # fmt: skip
MOMENT_LABELS = (*LABEL_COLUMNS, "targets", "activity", "gesture")
"""`y` is not among them: beside `x` and `z` it is a channel."""
MOMENT_STEMS, CHANNEL_STEMS = ("", "t", "time"), ("ch", "chan", "channel", "sensor", "eeg", "emg")
MOST_CHANNELS = 16
"""More columns than this are taken for channels only where something else says so."""
FEWEST_MOMENTS = 4
ROWS_SAMPLED = 200
MOST_CELLS = 20_000_000


@dataclass(frozen=True)
class Grid:
    """A table or a matrix. It has `lines` if it is text, `typed` rows if Parquet, or an `array`."""

    where: str
    header: Sequence[str] | None = None
    lines: Sequence[Line] = ()
    typed: Sequence[tuple[str, Cells]] = ()
    array: np.ndarray | None = None

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """Each column's cells as text. Without a header the columns are named 1, 2, 3."""
        if self.typed:
            rows = [row for _, row in self.typed]
            return {name: [as_text(row[name]) for row in rows] for name in rows[0]}
        if math.prod(self.shape) > MOST_CELLS:
            raise UserError(
                f"{self.where} has {math.prod(self.shape):,} cells, and a table with a row for "
                f"each moment may have {MOST_CELLS:,}. Split it into files, or save it as .npy."
            )
        names = self.header or [str(n + 1) for n in range(self.shape[1])]
        columns: dict[str, list[str]] = {Header(name): [] for name in names}
        for _, row in under_header(names, self.lines, "", self.where):
            for name, cell in row.items():
                columns[name].append(cell)
        return columns

    @property
    def shape(self) -> tuple[int, ...]:
        if self.array is not None:
            return self.array.shape
        if self.typed:
            return len(self.typed), len(self.typed[0][1])
        return len(self.lines), max((len(cells) for _, cells in self.lines), default=0)

    def places(self) -> Iterator[str]:
        """Yield how a message names each row."""
        yield from (place for place, _ in self.typed)
        yield from (f"{self.where}, line {number}," for number, _ in self.lines)


def open_grid(file: File, hints: Hints) -> Grid | None:
    """Return a file's cells, or None if its format itself says what a series is."""
    if file.suffix == ".npz":
        return None
    content = file.content()
    if file.suffix == ".npy":
        array = load_npy(content, file.where)
        is_matrix = array.ndim == 2 and array.dtype.kind in "fiub"
        if array.ndim == 1 and array.dtype.kind in "fiub" and hints.window:
            return Grid(file.where, array=array[:, None])
        return Grid(file.where, array=array) if is_matrix else None
    if file.suffix == ".parquet":
        rows = parquet_rows(content, file.where)
        return Grid(file.where, list(rows[0][1]), typed=rows) if rows else None
    if is_ts(content, file.where):
        return None
    header, lines = header_and_lines(content, file.where, hints)
    if header is None and all(not cells[-1] for _, cells in lines):  # a delimiter ends each line
        lines = [(number, cells[:-1]) for number, cells in lines]
    return Grid(file.where, header, lines)


def time_columns(columns: Sequence[str], hints: Hints) -> list[str]:
    """Return the columns that tell the time, the one to go by first."""
    named = [column for column in columns if column == column_key(hints.time_column or "?")]
    clocks = [column for column in columns if TIME_COLUMN.fullmatch(column)]
    counters = [column for column in columns if column in COUNTER_COLUMNS]
    return list(dict.fromkeys([*named, *sorted(clocks, key="date".__eq__), *counters]))


def id_columns(grid: Grid, hints: Hints) -> list[str]:
    """Return the columns that name a row's recording. A usual name counts if its values repeat."""
    named = [column_key(name) for name in (hints.id_column or "?").split(",")]
    if all(name in grid.columns for name in named):
        return named
    repeating = (
        column
        for column in ID_COLUMNS
        if column in grid.columns
        and FEWEST_MOMENTS * len(set(grid.columns[column])) <= grid.shape[0]
    )
    return [column] if (column := next(repeating, None)) else []


def has_moments_in_rows(grid: Grid, hints: Hints, is_one_example: bool) -> bool:
    """Whether a file is as a logger writes it. `is_one_example`: its path or a table labels it."""
    if hints.rows != "auto" and not hints.classes:
        return hints.rows == "moments"
    if (hints.window or hints.id_column or hints.time_column) and not hints.classes:
        return True
    if grid.header is None:
        return _is_one_recording(grid, hints, is_one_example)
    if hints.rows == "series" and not hints.channel_names:
        return False
    columns = [Header(name) for name in grid.header]
    if set(map(column_key, hints.channel_names)) & set(columns):
        return True
    named = list(filter(None, columns))
    longest = max(find_runs(named).items(), key=lambda run: len(run[1]), default=("t", []))
    stem, count = longest[0], len(longest[1])
    is_wide = count > (2 if stem in MOMENT_STEMS else MOST_CHANNELS) and stem not in CHANNEL_STEMS
    if grid.shape[0] < FEWEST_MOMENTS or (not is_wide and _holds_lists(grid)):
        return False
    if is_wide:  # unless pandas has numbered the columns of a recording
        is_numbered = stem == "" and count == len(named)
        return is_numbered and _is_one_recording(grid, hints, is_one_example)
    labels = grid.columns.get(find_column(columns, MOMENT_LABELS) or "", [])
    has_one_label = is_one_example and len(set(labels)) < 2
    is_steady = any(_is_steady(grid.columns[column]) for column in time_columns(columns, hints))
    fits_model = bool(hints.classes) and not labels and len(columns) == hints.channels
    return bool(has_one_label or id_columns(grid, hints) or is_steady or fits_model)


def _is_steady(cells: Sequence[str]) -> bool:
    """Whether a column may be a clock: few of its values occur twice, or they stand in order."""
    return FEWEST_MOMENTS * len(set(cells)) > len(cells) or list(cells) == sorted(cells)


def _holds_lists(grid: Grid) -> bool:
    cells = (column[0] for column in grid.columns.values())
    return any(len(re.findall(r"\d[\s,;]+[+-]?\.?\d", cell)) > 1 for cell in cells)


def _is_one_recording(grid: Grid, hints: Hints, is_one_example: bool) -> bool:
    """Tell by its shape whether a matrix without names is one recording, or many series."""
    rows, columns = grid.shape
    sample = [cells for _, cells in grid.lines[:ROWS_SAMPLED]]
    if rows == 1 or not all(is_number(cells[-1]) for cells in sample):
        return False
    if hints.channels:
        is_timed = columns == hints.channels + 1 and bool(hints.period)
        is_turned = rows == hints.channels > 1
        return columns == hints.channels or is_timed or is_turned
    if columns == 1 or not is_one_example:
        return columns == 1
    if rows > columns:
        return True
    has_labels = bool(sample) and all(re.fullmatch(r"-?\d+|\D.*", cells[0]) for cells in sample)
    return rows <= MOST_CHANNELS and not has_labels
