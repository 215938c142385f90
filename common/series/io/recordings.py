"""Series as a logger writes them: a row for each time step, and a column for each channel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from common.core.errors import UserError, first_few
from common.data.cells import Header, column_key, find_column
from common.data.layout.targets import SPLIT_COLUMNS
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.splits.names import group_columns
from common.data.tables.labels import Label, LabelColumns, natural_key
from common.data.tables.large import Column
from common.data.tables.spellings import spellings
from common.series.io.clock import is_time_of_day, read_seconds, unwrapped
from common.series.io.grid import (
    ID_COLUMNS,
    TIME_STEP_LABELS,
    Grid,
    id_columns,
    is_measured,
    starts_with_times,
    time_columns,
)
from common.series.io.table import splits_of_rows
from common.series.io.traces import GROUP_KEYS, NAME_KEYS

SUBJECT_COLUMNS = (*GROUP_KEYS, "user", "user_id", "participant", "participant_id", "person")
NEVER_CHANNELS = (
    *ID_COLUMNS, *NAME_KEYS, *SUBJECT_COLUMNS, *SPLIT_COLUMNS, *TIME_STEP_LABELS,
    "", "unnamed:_0", "index", "row_id", "fold",
)  # fmt: skip
MAX_REPEATED_TIMES = 0.25


@dataclass(frozen=True)
class LoggedSeries:
    """One recording, with its rows in the order of time."""

    where: str
    values: np.ndarray
    """(time, channels), with NaN where a value is missing."""
    channels: Sequence[str] = ()
    name: str = ""
    labels: Sequence[Label] = ()
    """One for each time step, if the file has any."""
    times: np.ndarray | None = None
    stamps: Any = ()
    """The times as they are written: a `Column`, or an array."""
    clock: str = ""
    """The column of the times."""
    group: str = ""
    subject: str = ""
    split: str = ""

    def stamp(self, row: int) -> str:
        """Return a row's time as the user counts it, or else its number."""
        written = self.stamps[row] if len(self.stamps) else row
        return written if isinstance(written, str) else f"{written:.15g}"


def read_recordings(
    grid: Grid, options: ReaderOptions, has_label_beside: bool
) -> Iterator[LoggedSeries]:
    """Yield a file's recordings. `has_label_beside`: its folder or a table gives it a label."""
    is_named = options.label_key or options.id_column or options.time_column
    if grid.array is not None or not (grid.header or is_named or starts_with_times(grid)):
        yield _matrix(grid, options)
        return
    columns = grid.columns
    where = grid.where
    reading = options.reading
    if not grid.shape[0]:
        raise UserError(f"{where} has no rows below a header. Give it some, or remove it.")
    names = list(columns)
    options.key("--time-column", options.time_column, names, (), where)
    for name in options.id_column.split(",") if options.id_column else ():
        options.key("--id-column", name, names, (), where)
    clocks = time_columns(grid, options)
    ids = id_columns(grid, options)
    group = options.key("--group-column", options.group_column, names, (), where)
    of_text = [name for name in names if name in NEVER_CHANNELS and not is_measured(columns[name])]
    subject = find_column(of_text, SUBJECT_COLUMNS)
    splits, split_columns = _splits(grid, options)
    taken = [*clocks, *ids, *split_columns, *filter(None, [group])]
    labels = _label_columns(grid, taken, options, has_label_beside)
    sessions = [name for name in ids if name.startswith("session")]  # each file may count anew
    measured = [
        name for name in group_columns(reading) if name in columns and is_measured(columns[name])
    ]
    group_key = options.group(
        names, [*labels.used, *sessions, *measured], lambda n: columns[n].coded[0], where
    )
    taken += [*labels.used, *filter(None, [group_key, subject])]
    channels = _channels(grid, [*taken, *of_text], labels, options)
    if left_out := [Header.typed(name) for name in names if name not in (*taken, *channels, "")]:
        reading.note(f"Not channels: the columns {first_few(left_out, 12)}.")
    if clocks:
        reading.note(f"Time: the column {first_few(list(map(Header.typed, clocks)))}.")
    if not channels:
        return

    values = grid.numbers(channels, reading)
    times = _times(grid, clocks, reading)
    time_steps = _time_step_labels(grid, labels, reading)
    keys = [columns[name] for name in dict.fromkeys(filter(None, [*ids, subject, group]))]
    members = {
        tuple(column[int(rows[0])] for column in (*keys, splits)): rows
        for rows in _alike([*keys, splits])
    }
    has_own_ids = len({key[: len(ids)] for key in members}) == len(members)
    by_name = sorted(members, key=lambda key: list(map(natural_key, key)))
    for key in members if options.keeps_order else by_name:
        rows = members[key]
        own_times = None
        if not all(key[: len(ids)]):
            raise UserError(f"{grid.place(rows[0])} has no {first_few(ids)}. Give every row one.")
        name = "/".join(filter(None, key[: len(ids)] if has_own_ids else key))
        here = f"{where}, recording {name}," if name else where
        if times is not None:
            rows, own_times = _in_order(rows, unwrapped(times[rows]), here, clocks[0])
        yield LoggedSeries(
            where=here,
            values=values[rows],
            channels=list(map(Header.typed, channels)) if grid.header else (),
            name=name,
            labels=time_steps[rows].tolist() if labels.used else (),
            times=own_times,
            stamps=columns[clocks[0]].take(rows) if clocks else (),
            clock=Header.typed(clocks[0]) if clocks and grid.header else "",
            group=columns[group_key][int(rows[0])] if group_key else "",
            subject=columns[subject][int(rows[0])] if subject else "",
            split=key[-1],
        )


def _alike(columns: Sequence[Column]) -> list[np.ndarray]:
    """Return the sets of rows that agree in these columns, in the order of their first rows."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for values, codes in (column.coded for column in columns if column.distinct > 1):
        numbers = np.unique(numbers * len(values) + codes, return_inverse=True)[1]
    sets = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    return sorted(sets, key=lambda rows: rows[0])


def _times(grid: Grid, clocks: Sequence[str], reading: Reading) -> np.ndarray | None:
    """Read numbers as they are, and dates or times of day as seconds."""
    if not clocks:
        return None
    column = grid.columns[clocks[0]]
    times = (
        grid.numbers(clocks[:1], reading)[:, 0] if column.holds_numbers else read_seconds(column)
    )
    if "date" in clocks[1:] and is_time_of_day(column) and grid.columns["date"].holds_times:
        times = times + read_seconds(grid.columns["date"])
    if (unread := np.flatnonzero(~np.isfinite(times))).size:
        raise UserError(
            f"{grid.place(unread[0])} has {column[int(unread[0])][:40]!r} where a time belongs. "
            "Write a number or a time such as 2024-01-31T12:00:00.25, or another --time-column."
        )
    return times


def _matrix(grid: Grid, options: ReaderOptions) -> LoggedSeries:
    """Read a file without names. Time is its longer axis."""
    options.key("--group-column", options.group_column, [], (), grid.where)
    values = grid.array
    reading = options.reading
    if values is None:
        if grid.shape[1] > 1 and not grid.columns["1"].holds_numbers:
            raise UserError(
                f"{grid.where} has no header, and text in its first column. If that is the time, "
                "give --time-column 1, and if it is the label, --label-column 1."
            )
        values = grid.numbers(list(grid.columns), reading)
    rows, count = values.shape
    is_turned = rows < count if not options.channels else rows == options.channels != count
    if options.channel_axis == "first" or (options.channel_axis == "auto" and is_turned):
        values = values.T
    return LoggedSeries(grid.where, values.astype(float))


def _splits(grid: Grid, options: ReaderOptions) -> tuple[Column, list[str]]:
    """Return each row's split, and the columns that may name one."""
    named = column_key(options.reading.options.split_column or "split")
    names = [name for name in grid.columns if name in (*SPLIT_COLUMNS, named)]
    names = [name for name in names if not is_measured(grid.columns[name])]
    codes = np.zeros(grid.shape[0], np.int32)
    splits = [""]
    if names:
        sets = _alike([grid.columns[name] for name in names])
        for number, rows in enumerate(sets):
            codes[rows] = number
        cells = [{name: grid.columns[name][int(rows[0])] for name in names} for rows in sets]
        splits = splits_of_rows(cells, grid.where, options.reading)[1] or [""] * len(sets)
    return Column(pa.array(splits).take(codes)), names


def _label_columns(
    grid: Grid, taken: Sequence[str], options: ReaderOptions, has_label_beside: bool
) -> LabelColumns:
    """Find the labels by name, or else in the only column of text."""
    free = [name for name in grid.columns if name not in taken]
    default_keys = list(TIME_STEP_LABELS)
    texts = [n for n in free if n not in NEVER_CHANNELS and not grid.columns[n].holds_numbers]
    if len(texts) == 1 and not has_label_beside:
        default_keys += texts
    first = [{name: cells[0] for name, cells in grid.columns.items()}]
    labels = options.label_columns(
        list(grid.columns), first, default_keys, grid.where, is_whole=False
    )
    if labels.used:
        reading = options.reading
        sample = [{name: cell} for name in labels.used for cell in grid.columns[name].sample]
        labels.find_thousands(sample, grid.where, reading)
        reading.report.used.add("label_column")
        reading.note(f"Labels: the column {first_few(list(map(Header.typed, labels.used)), 3)}.")
    return labels


def _time_step_labels(grid: Grid, labels: LabelColumns, reading: Reading) -> np.ndarray:
    """Return each row's label. Rows with the same cells share one."""
    time_steps = np.empty(grid.shape[0], object)
    sets = _alike([grid.columns[name] for name in labels.used]) if labels.used else []
    cells = [{name: grid.columns[name][int(rows[0])] for name in labels.used} for rows in sets]
    if labels.column and reading.tidies_labels:
        changes = spellings(cell[labels.column] for cell in cells)
        cells = [
            {name: changes.get(cell, cell) for name, cell in row_cells.items()}
            for row_cells in cells
        ]
    for rows, row_cells in zip(sets, cells, strict=True):
        time_steps[rows] = labels.read(row_cells, grid.place(rows[0]))
    return time_steps


def _channels(
    grid: Grid, taken: Sequence[str], labels: LabelColumns, options: ReaderOptions
) -> list[str]:
    """Return the columns that the user or the model names, else those that hold measurements."""
    if (wanted := list(map(column_key, options.wanted_channels))) and grid.header:
        # In a session of several files, a channel's name starts with its sensor's.
        of_sensors = [name for name in wanted if name not in grid.columns]
        return [
            n for n in grid.columns if n in wanted or any(w.endswith(f"_{n}") for w in of_sensors)
        ]
    classes = grid.columns[labels.column] if labels.column else None
    return [
        name
        for name, column in grid.columns.items()
        if name not in taken and column.holds_numbers and not _is_code_of(column, classes)
    ]


def _is_code_of(column: Column, classes: Column | None) -> bool:
    """Whether a column only numbers the classes, which would give the answer away."""
    if not classes or not 1 < classes.distinct < len(classes) / 2:
        return False
    is_few = len(set(column.sample)) <= classes.distinct
    return is_few and classes.distinct == column.distinct == len(_alike([column, classes]))


def _in_order(
    rows: np.ndarray, times: np.ndarray, where: str, column: str
) -> tuple[np.ndarray, np.ndarray]:
    """Sort a recording's rows and times, unless so many times repeat that it must be several."""
    if (np.diff(times) >= 0).all():
        return rows, times
    if len(np.unique(times)) < (1 - MAX_REPEATED_TIMES) * len(times):
        raise UserError(
            f"{where} has the same {Header.typed(column)} in many rows that lie apart, so it seems "
            "to hold several recordings. Name what tells them apart with --id-column A or A,B."
        )
    order = np.argsort(times, kind="stable")
    return rows[order], times[order]
