"""What a source's files hold: series as they are, or recordings that become series."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from common.core.errors import UserError, first_few
from common.data.files.listing import File
from common.data.tables.labels import Label, NoWeight
from common.series.io.cutting import cut, report_flaws, with_same_channels
from common.series.io.grid import (
    MOST_CHANNELS,
    Grid,
    has_moments_in_rows,
    open_grid,
)
from common.series.io.hints import Hints
from common.series.io.npz import read_npy, read_npz
from common.series.io.recordings import LoggedSeries, read_recordings
from common.series.io.resampling import at_one_period, usual_period
from common.series.io.table import read_parquet, series_of_rows
from common.series.io.text import read_lines, read_text
from common.series.io.traces import Trace

READERS = {".npz": read_npz, ".npy": read_npy, ".parquet": read_parquet}
LONG_RUN = 20


@dataclass(frozen=True)
class Contents:
    traces: dict[int, list[Trace]]
    """A file's number -> its series."""
    are_recordings: bool
    channel_names: Sequence[str]
    period: float | None


def read_files(files: Sequence[File], labels: Sequence[Label], hints: Hints) -> Contents:
    """Read every file. `labels` are what their folders or a table say of them."""
    reading = hints.reading
    classes = {tuple(label.items()) for label in labels if label}
    is_one_example = len(classes) > 1
    # A folder with a file or two may as well hold all the series of its class.
    are_many = len(files) > 2 * len(classes) or len(files) == len(classes) > MOST_CHANNELS
    has_moments: bool | None = None
    traces: dict[int, list[Trace]] = {}
    recordings: dict[int, list[LoggedSeries]] = {}
    problems: dict[str, str] = {}
    for index, file in enumerate(files):
        try:
            grid = open_grid(file, hints)
            if grid and has_moments is None and grid.shape[0]:  # the first file speaks for all
                is_narrow = grid.shape[1] <= MOST_CHANNELS < grid.shape[0]
                is_whole = is_one_example and (are_many or is_narrow)
                has_moments = has_moments_in_rows(grid, hints, is_whole)
            if grid and has_moments:
                recordings[index] = list(read_recordings(grid, hints, bool(labels[index])))
                _check_values(recordings[index], file)
            else:
                traces[index] = list(_series(file, grid, hints))
                _check_values(traces[index], file)
        except UserError as error:
            if len(files) == 1 or isinstance(error, NoWeight):
                raise
            problems[file.where] = str(error)
            traces.pop(index, None)
            recordings.pop(index, None)
    reading.set_aside(problems, has_others=bool(traces or recordings))
    if not recordings:
        _check_series(traces, is_one_example, hints)
        return Contents(traces, False, hints.channel_names, hints.period)

    every = with_same_channels([own for found in recordings.values() for own in found], hints)
    names = every[0].channels or hints.channel_names
    reading.note(
        f"Series: {len(every):,} recordings, with a row for each moment and the channels "
        f"{first_few(every[0].channels or range(1, every[0].values.shape[1] + 1), 12)}"
        + (". If each row is a series, give --rows series." if reading.is_training else ".")
    )
    period = hints.period or usual_period(every)
    if period and (hints.resamples or hints.classes):
        every = at_one_period(every, period, reading)
    report_flaws(every, hints)
    in_turn = iter(every)
    for index, found in recordings.items():
        traces[index] = [t for own in islice(in_turn, len(found)) for t in cut(own, hints)]
    if not any(traces.values()):
        raise UserError(f"No stretch without a gap has --window {hints.window:g} rows. Lower it.")
    return Contents(dict(sorted(traces.items())), True, names, period)


def _series(file: File, grid: Grid | None, hints: Hints) -> Iterable[Trace]:
    if grid and grid.typed:
        return series_of_rows(grid.typed, file.where, hints)
    if grid and grid.lines:
        return read_lines(grid.header, grid.lines, file.where, hints)
    return READERS.get(file.suffix, read_text)(file.content(), file.where, hints)


def _check_values(series: Sequence[Trace | LoggedSeries], file: File) -> None:
    if not series:
        raise UserError(f"{file.where} holds no series.")
    for own in series:
        if np.isnan(own.values).all():
            raise UserError(f"{own.where} has no values. Remove it.")
        if (peak := np.nanmax(np.abs(own.values.astype(float)))) > np.finfo(np.float32).max:
            raise UserError(
                f"{own.where} has an infinite value, {peak:.3g}. Write NaN for a missing one."
            )


def _check_series(traces: dict[int, list[Trace]], is_one_example: bool, hints: Hints) -> None:
    """Refuse flags that are for recordings, and say so where the rows may be moments after all."""
    reading = hints.reading
    flags = {
        "--window": hints.window,
        "--id-column": hints.id_column,
        "--time-column": hints.time_column,
    }
    given = [name for name, value in flags.items() if value]
    if given and not hints.classes and not hints.channels:
        raise UserError(
            f"{given[0]} is for a table or .npy with a row for each moment. Leave it out."
        )
    if hints.rows != "auto" or not reading.is_training:
        return
    first = next(iter(traces.values()))
    runs = sum(1 for _ in groupby(tuple(trace.label) for trace in first))
    if len(first) > 1 and is_one_example and not first[0].label:
        reading.note("Series: one in each row. If each file is one recording, give --rows moments.")
    elif first[0].values.size <= MOST_CHANNELS and len(first) >= LONG_RUN * runs:
        reading.note(
            f"Warning: each row is taken for a series of only {first[0].values.size} points. If "
            "the rows are the moments of a recording, give --window ROWS or --id-column."
        )
