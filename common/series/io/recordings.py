"""Series as a logger writes them: a row for each moment, and a column for each channel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from common.core.errors import UserError, first_few
from common.data.cells import MISSING, Header, column_key, find_column, is_number
from common.data.layout.targets import SPLIT_COLUMNS
from common.data.tables.dialect import number_reader
from common.data.tables.labels import Label, LabelColumns, natural_key
from common.series.io.clock import read_times
from common.series.io.grid import (
    ID_COLUMNS,
    MOMENT_LABELS,
    Grid,
    id_columns,
    time_columns,
)
from common.series.io.hints import Hints
from common.series.io.table import splits_of_rows
from common.series.io.traces import GROUP_KEYS, NAME_KEYS

SUBJECT_COLUMNS = (*GROUP_KEYS, "user", "user_id", "participant", "participant_id", "person")
NEVER_CHANNELS = (
    *ID_COLUMNS, *NAME_KEYS, *SUBJECT_COLUMNS, *SPLIT_COLUMNS, *MOMENT_LABELS,
    "", "unnamed:_0", "index", "row_id", "fold",
)  # fmt: skip
MOST_REPEATED_TIMES = 0.25


@dataclass(frozen=True)
class LoggedSeries:
    """One recording, with its rows in the order of time."""

    where: str
    values: np.ndarray
    """(time, channels), with NaN where a value is missing."""
    channels: Sequence[str] = ()
    name: str = ""
    labels: Sequence[Label] = ()
    """One for each moment, if the file has any."""
    times: np.ndarray | None = None
    stamps: Sequence[str] = ()
    """The times as they are written."""
    group: str = ""
    subject: str = ""
    split: str = ""


def read_recordings(grid: Grid, hints: Hints, has_label_beside: bool) -> Iterator[LoggedSeries]:
    """Yield a file's recordings. `has_label_beside`: its folder or a table gives it a label."""
    if grid.header is None and not (hints.label_key or hints.id_column or hints.time_column):
        yield _matrix(grid, hints)
        return
    columns, places, where = grid.columns, list(grid.places()), grid.where
    if not places:
        raise UserError(f"{where} has no rows below a header. Give it some, or remove it.")
    names, reading = list(columns), hints.reading
    hints.key("--time-column", hints.time_column, names, (), where)
    for name in hints.id_column.split(",") if hints.id_column else ():
        hints.key("--id-column", name, names, (), where)
    clocks, ids = time_columns(names, hints), id_columns(grid, hints)
    group = hints.key("--group-column", hints.group_column, names, (), where)
    subject = find_column(names, SUBJECT_COLUMNS)
    splits, split_columns = _splits(grid, hints)
    taken = [*clocks, *ids, *split_columns, *filter(None, [group])]
    labels = _label_columns(grid, taken, hints, has_label_beside)
    sessions = [name for name in ids if name.startswith("session")]  # each file may count anew
    owner = hints.group(names, [*labels.used, *sessions], columns.__getitem__, where)
    channels = _channels(grid, [*taken, *labels.used, *filter(None, [owner])], labels, hints)

    cells = (zip(columns[name], places, strict=True) for name in (*channels, *clocks[:1]))
    read = number_reader(chain.from_iterable(cells), reading)
    values = np.array([list(map(read, columns[name], places)) for name in channels]).T
    times = read_times(columns[clocks[0]], places, read) if clocks else None
    moments = _moment_labels(grid, labels, places)
    keys = [columns[name] for name in dict.fromkeys(filter(None, [*ids, subject, group]))]
    members = defaultdict(list)
    for row, key in enumerate(zip(*keys, splits, strict=True)):
        members[key].append(row)
    has_own_ids = len({key[: len(ids)] for key in members}) == len(members)
    by_name = sorted(members, key=lambda key: list(map(natural_key, key)))
    for key in members if hints.keeps_order else by_name:
        rows = np.array(members[key])
        if not all(key[: len(ids)]):
            raise UserError(f"{places[rows[0]]} has no {first_few(ids)}. Give every row one.")
        name = "/".join(filter(None, key[: len(ids)] if has_own_ids else key))
        here = f"{where}, recording {name}," if name else where
        if times is not None:
            rows = _in_order(rows, times, here, clocks[0])
        yield LoggedSeries(
            where=here,
            values=values[rows],
            channels=list(map(Header.typed, channels)) if grid.header else (),
            name=name,
            labels=[moments[row] for row in rows] if moments else (),
            times=None if times is None else times[rows],
            stamps=[columns[clocks[0]][row] for row in rows] if clocks else (),
            group=columns[owner][rows[0]] if owner else "",
            subject=columns[subject][rows[0]] if subject else "",
            split=key[-1],
        )


def _matrix(grid: Grid, hints: Hints) -> LoggedSeries:
    """Read a file without names. Time is its longer axis, and may stand in its first column."""
    hints.key("--group-column", hints.group_column, [], (), grid.where)
    values, reading = grid.array, hints.reading
    if values is None:
        columns, places = list(grid.columns.values()), list(grid.places())
        if len(columns) > 1 and not is_number(columns[0][0]):
            raise UserError(
                f"{grid.where} has no header, and text in its first column. If that is the time, "
                "give --time-column 1, and if it is the label, --label-column 1."
            )
        cells = chain.from_iterable(zip(own, places, strict=True) for own in columns)
        read = number_reader(cells, reading)
        values = np.array([list(map(read, own, places)) for own in columns]).T
    rows, count = values.shape
    is_turned = rows < count if not hints.channels else rows == hints.channels != count
    if hints.channel_axis == "first" or (hints.channel_axis == "auto" and is_turned):
        values = values.T
    values = values.astype(float)
    steps = np.diff(values[:, 0])
    may_be_timed = values.shape[1] == hints.channels + 1 if hints.channels else values.shape[1] > 1
    if may_be_timed and len(steps) > 8 and (steps > 0).all():
        is_even = np.median(np.abs(steps / np.median(steps) - 1)) < 0.1
        if is_even or hints.channels:
            reading.note("Time: the first column, which rises evenly.")
            stamps = [f"{time:.15g}" for time in values[:, 0]]
            return LoggedSeries(grid.where, values[:, 1:], times=values[:, 0], stamps=stamps)
    return LoggedSeries(grid.where, values)


def _splits(grid: Grid, hints: Hints) -> tuple[Sequence[str], list[str]]:
    """Return each row's split, and the columns that may name one."""
    reading = hints.reading
    named = column_key(reading.options.split_column or "split")
    names = [name for name in grid.columns if name in (*SPLIT_COLUMNS, named)]
    if not names:
        return [""] * grid.shape[0], []
    cells = zip(*(grid.columns[name] for name in names), strict=True)
    rows = [dict(zip(names, own, strict=True)) for own in cells]
    return splits_of_rows(rows, grid.where, reading)[1] or [""] * len(rows), names


def _label_columns(
    grid: Grid, taken: Sequence[str], hints: Hints, has_label_beside: bool
) -> LabelColumns:
    """Find the labels by name, or else in the only column of text."""
    free = [name for name in grid.columns if name not in taken]
    usual = list(MOMENT_LABELS)
    texts = [n for n in free if n not in NEVER_CHANNELS and not _holds_numbers(grid.columns[n])]
    if len(texts) == 1 and not has_label_beside:
        usual += texts
    first = [{name: cells[0] for name, cells in grid.columns.items()}]
    labels = hints.label_columns(list(grid.columns), first, usual, grid.where)
    if labels.used:
        reading = hints.reading
        reading.used.add("label_column")
        reading.note(f"Labels: the column {first_few(list(map(Header.typed, labels.used)), 3)}.")
    return labels


def _moment_labels(grid: Grid, labels: LabelColumns, places: Sequence[str]) -> list[Label]:
    known: dict[tuple[str, ...], Label] = {}
    rows = list(zip(*(grid.columns[name] for name in labels.used), strict=True))
    for cells, place in zip(rows, places, strict=False):
        if cells not in known:
            known[cells] = labels.read(dict(zip(labels.used, cells, strict=True)), place)
    return [known[cells] for cells in rows]


def _holds_numbers(cells: Sequence[str]) -> bool:
    """Whether most filled cells are numbers. The others are then mistakes, and reported."""
    filled = [cell for cell in cells[:: 1 + len(cells) // 500] if cell.lower() not in MISSING]
    return 2 * sum(map(is_number, filled)) >= len(filled)


def _channels(grid: Grid, taken: Sequence[str], labels: LabelColumns, hints: Hints) -> list[str]:
    """Return the columns that the user or the model names, else those that hold measurements."""
    wanted = hints.channel_names or (hints.input_key.split(",") if hints.input_key else ())
    if wanted and grid.header:
        if missing := [name for name in wanted if column_key(name) not in grid.columns]:
            there = first_few(list(map(Header.typed, grid.columns)), 12)
            raise UserError(
                f"{grid.where} has no column {first_few(missing)}, only {there}. The channels are "
                f"matched by name, and must be {first_few(wanted, 12)}."
            )
        own = {name: name for name in grid.columns}
        return [own[column_key(name)] for name in wanted]
    free = [name for name in grid.columns if name not in (*taken, *NEVER_CHANNELS)]
    classes = grid.columns[labels.column] if labels.column else []
    channels = [
        name
        for name in free
        if _holds_numbers(grid.columns[name]) and not _is_code_of(grid.columns[name], classes)
    ]
    if not channels:
        raise UserError(f"{grid.where} has no column of measurements. Name some with --input-key.")
    if left_out := [Header.typed(name) for name in free if name not in channels]:
        hints.reading.note(f"Not channels: the columns {first_few(left_out)}.")
    return channels


def _is_code_of(cells: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether a column only numbers the classes, which would give the answer away."""
    count = len(set(classes))
    if not 1 < count < len(classes) / 2:
        return False
    return count == len(set(cells)) == len(set(zip(cells, classes, strict=True)))


def _in_order(rows: np.ndarray, times: np.ndarray, where: str, column: str) -> np.ndarray:
    """Sort a recording's rows by time, unless so many times repeat that it must be several."""
    own = times[rows]
    is_repeating = len(np.unique(own)) < (1 - MOST_REPEATED_TIMES) * len(own)
    if is_repeating and (np.diff(own) < 0).any():
        raise UserError(
            f"{where} has the same {Header.typed(column)} in many rows that lie apart, so it seems "
            "to hold several recordings. Name what tells them apart with --id-column A or A,B."
        )
    return rows[np.argsort(own, kind="stable")]
