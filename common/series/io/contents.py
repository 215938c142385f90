"""What a source's files hold: series as they are, or recordings that become series."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np

from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.files.listing import File
from common.data.layout.segments import Segment
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.rows import Row
from common.data.tables.labels import Label, NoWeight
from common.series.io.clock import RATE_TOLERANCE, typical_step
from common.series.io.clock_channels import without_clocks
from common.series.io.cutting import examples_of
from common.series.io.grid import (
    MAX_CHANNELS,
    MIN_TIME_STEPS,
    Grid,
    is_long_format,
    open_grid,
)
from common.series.io.npz import read_npy, read_npz
from common.series.io.recordings import LoggedSeries, read_recordings
from common.series.io.resampling import (
    missing_channels,
    on_a_grid,
    typical_period,
    with_same_channels,
)
from common.series.io.table import series_of_rows
from common.series.io.text import read_lines, read_text
from common.series.io.traces import Trace, check_values

# Joining the sensors of one session, which an app has written into a file each.

SENSOR = re.compile(
    r"(?<![a-z])(?:(?:linear|total|watch|wrist)[ _-]?)?(?:acc|accel\w*?|gyro?|gyroscope|mag"
    r"|magnet\w*?|gravity|orientation|rotation|compass|barometer|pressure|light|location|gps"
    r"|microphone|heart[ _-]?rate|ecg|emg|eda|ppg|bvp|temperature)(?:[ _-]?uncalibrated)?(?![a-z])",
    re.IGNORECASE,
)
Recordings = dict[int, list[LoggedSeries]]
"""A file's number -> its recordings."""


def with_sessions_joined(
    recordings: Recordings, rows: Sequence[Row], labels: Sequence[Label], options: ReaderOptions
) -> Recordings:
    """Make one recording of the files of each session. It takes the place of their first."""
    wanted = set(map(column_key, options.wanted_channels))
    timed = {}
    for index, (sensor_recording, *more) in recordings.items():
        is_complete = wanted and wanted <= set(map(column_key, sensor_recording.channels))
        if (
            sensor_recording.times is not None
            and sensor_recording.channels
            and not (more or is_complete)
        ):
            timed[index] = sensor_recording
    classes = {
        i: tuple(recording.labels[0] if recording.labels else labels[i])
        for i, recording in timed.items()
    }
    recordings = dict(recordings)
    for name, sensors in _sessions(timed, rows, classes).items():
        first, *others = sorted(sensors.values())
        parts = {sensor: timed[sensors[sensor]] for sensor in sorted(sensors)}
        recordings[first] = [_joined(name, parts)]
        for index in others:
            del recordings[index]
        options.reading.note(
            f"Sensors: {first_few(list(parts), 8)} of each session are joined by time."
        )
    return recordings


def _sessions(
    timed: Mapping[int, LoggedSeries], rows: Sequence[Row], classes: Mapping[int, tuple[str, ...]]
) -> dict[str, dict[str, int]]:
    """Find paths that differ only in a sensor's name, and a folder's files of other channels."""
    by_name: dict[str, dict[str, int]] = defaultdict(dict)
    by_folder: dict[str, dict[str, int]] = defaultdict(dict)
    for index in timed:
        path = PurePosixPath(rows[index].file.name).with_suffix("")
        by_folder[str(path.parent)][path.name] = index
        if sensors := list(SENSOR.finditer(str(path))):
            start, end = sensors[-1].span()
            rest = (str(path)[:start].rstrip("_- ") + str(path)[end:]).replace("//", "/")
            by_name[rest.strip("/_- ")][sensors[-1][0]] = index

    def are_of_one_class(files: Mapping[str, int]) -> bool:
        return len(files) > 1 and len({classes[i] for i in files.values()} - {()}) < 2

    sessions = {name: files for name, files in by_name.items() if are_of_one_class(files)}
    joined = {i for files in sessions.values() for i in files.values()}
    for folder, files in by_folder.items():
        counts = Counter(name for i in files.values() for name in timed[i].channels)
        named = sessions.get(folder, {}).values()
        others = [i for i in files.values() if i not in named]
        are_unlike = all(counts[name] == 1 for i in others for name in timed[i].channels)
        if are_of_one_class(files) and others and are_unlike and joined.isdisjoint(others):
            sessions[folder] = files
    return sessions


def _joined(name: str, sensors: Mapping[str, LoggedSeries]) -> LoggedSeries:
    """Give every sensor's channels a value at each time step of the fastest."""
    steps = [typical_step(_times(sensor)) or np.inf for sensor in sensors.values()]
    place = next(i for i, step in enumerate(steps) if step <= RATE_TOLERANCE * min(steps))
    main = list(sensors.values())[place]
    grid = _times(main)
    columns = []
    channels = []
    names = [channel for sensor in sensors.values() for channel in sensor.channels]
    for sensor, recording in sensors.items():
        times = _times(recording)
        overlap = min(times[-1], grid[-1]) - max(times[0], grid[0]) + (typical_step(times) or 0)
        if len(times) > 1 and 2 * overlap < np.ptp(grid):
            raise UserError(
                f"{recording.where} seems to be a sensor of the same session as {main.where}, but "
                "their times hardly overlap. Give them one clock, or remove one."
            )
        for channel, values in zip(recording.channels, recording.values.T, strict=True):
            known = ~np.isnan(values)
            filled = np.interp(grid, times[known], values[known]) if known.any() else grid * np.nan
            columns.append(values if recording is main else filled)
            channels.append(channel if names.count(channel) == 1 else f"{sensor} {channel}")
    labels = main.labels
    if not labels and (
        own_labels := next((sensor for sensor in sensors.values() if sensor.labels), None)
    ):
        nearest = np.searchsorted(_times(own_labels), grid).clip(max=len(own_labels.labels) - 1)
        labels = [own_labels.labels[i] for i in nearest.tolist()]
    return replace(
        main,
        values=np.stack(columns, axis=1),
        channels=channels,
        labels=labels,
        name=name.strip("."),
    )


def _times(recording: LoggedSeries) -> np.ndarray:
    assert recording.times is not None
    return recording.times


# What a source's files hold: series as they are, or recordings that become series.

READERS = {".npz": read_npz, ".npy": read_npy}
LONG_RUN = 20
FILES_SAMPLED = 9
CELLS_SAMPLED = 1_000_000
S = TypeVar("S", Trace, LoggedSeries)


@dataclass(frozen=True)
class Contents:
    """The series or recordings that a source holds, with their channels and their clock."""

    traces: dict[int, list[Trace]]
    """A file's number -> its series."""
    are_recordings: bool
    channel_names: Sequence[str]
    period: float | None
    clock: str


def read_files(
    rows: Sequence[Row],
    labels: Sequence[Label],
    segments: Sequence[Sequence[Segment]],
    options: ReaderOptions,
) -> Contents:
    """Read every file. `labels` and `segments` are what their folders or a table say of them."""
    reading = options.reading
    files = [row.file for row in rows]
    classes = {tuple(label.items()) for label in labels if label}
    grids = _sample_of_grids(files, options)
    is_labelled_in_parts = any(len(segment) > 1 for segment in segments)
    has_time_steps = is_labelled_in_parts or _have_time_steps(
        grids.values(), len(files), len(classes), options
    )
    traces: dict[int, list[Trace]] = {}
    recordings: dict[int, list[LoggedSeries]] = {}
    problems: dict[str, str] = {}
    for index, file in enumerate(files):
        try:
            grid = grids.pop(index, None) or open_grid(file, options)
            if not (grid and has_time_steps):
                traces[index] = _checked(list(_series(file, grid, options)), file)
            elif found := list(read_recordings(grid, options, bool(labels[index]))):
                recordings[index] = _checked(found, file)
            else:
                _set_aside_without_channels(grid, files, options)
        except UserError as error:
            if len(files) == 1 or isinstance(error, NoWeight):
                raise
            problems[file.where] = str(error)
    grid = None  # whose text takes more memory than its numbers
    reading.set_aside(problems, has_others=bool(traces or recordings))
    if not recordings:
        _check_series(traces, len(classes) > 1, options)
        return Contents(traces, False, options.channel_names, options.period, options.clock)

    recordings = _each(recordings, lambda every: without_clocks(every, options))
    recordings = with_sessions_joined(recordings, rows, labels, options)
    recordings = _each(
        _without_stubs(recordings, reading), partial(with_same_channels, options=options)
    )
    every = list(chain.from_iterable(recordings.values()))
    reading.note(
        f"Series: {len(every):,} recordings, with a row for each time step and the channels "
        f"{first_few(every[0].channels or range(1, every[0].values.shape[1] + 1), 12)}"
        + (". If each row is a series, give --rows series." if reading.is_training else ".")
    )
    period = options.period or typical_period(every)
    if period and options.is_gridded:
        recordings = _each(recordings, lambda every: on_a_grid(every, period, options))
    traces |= examples_of(recordings, segments, options)
    names = every[0].channels or options.channel_names
    return Contents(dict(sorted(traces.items())), True, names, period, every[0].clock)


def _sample_of_grids(files: Sequence[File], options: ReaderOptions) -> dict[int, Grid]:
    grids = {}
    for index in range(0, len(files), 1 + len(files) // FILES_SAMPLED):
        with suppress(UserError):  # which is reported when the file's turn comes
            if grid := open_grid(files[index], options):
                grids[index] = grid
        if sum(math.prod(grid.shape) for grid in grids.values()) > CELLS_SAMPLED:
            break
    return grids


def _have_time_steps(
    grids: Collection[Grid], files: int, classes: int, options: ReaderOptions
) -> bool:
    """Whether most files have a row for each time step. One that is very short has no say."""
    # A folder with a file or two may as well hold all the series of its class.
    are_many = files > 2 * classes or files == classes > MAX_CHANNELS
    is_pool = files > 2 and not (options.needs_labels or options.is_trained)
    filled = [grid for grid in grids if grid.shape[0]]
    votes = []
    for grid in [grid for grid in filled if grid.shape[0] >= MIN_TIME_STEPS] or filled:
        is_narrow = grid.shape[1] <= MAX_CHANNELS < grid.shape[0]
        is_one_example = (are_many or is_narrow) if classes > 1 else (is_pool and is_narrow)
        with suppress(UserError) if files > 1 else nullcontext():
            votes.append(is_long_format(grid, options, is_one_example))
    return 2 * sum(votes) >= len(votes) > 0


def _set_aside_without_channels(grid: Grid, files: Sequence[File], options: ReaderOptions) -> None:
    """Pass over an app's notes beside a recording, and refuse any other file without channels."""
    folder = Path(grid.where).parent
    others = [Path(file.where).stem for file in files if Path(file.where).parent == folder]
    if len(others) > 1 and not any(re.search(r"\d", stem) for stem in others):
        options.reading.report.ignored[grid.where] = "files without a channel"
    elif options.wanted_channels:
        raise missing_channels(grid.where, options.wanted_channels, options)
    else:
        raise UserError(f"{grid.where} has no column of measurements. Name some with --input-key.")


def _each(
    recordings: Recordings, change: Callable[[list[LoggedSeries]], list[LoggedSeries]]
) -> Recordings:
    """Change all the recordings together, and keep each with its file."""
    changed = iter(change(list(chain.from_iterable(recordings.values()))))
    return {index: list(islice(changed, len(found))) for index, found in recordings.items()}


def _without_stubs(recordings: Recordings, reading: Reading) -> Recordings:
    """Leave out of training the files that were stopped at once."""
    typical_length = np.median(
        [len(recording.values) for found in recordings.values() for recording in found]
    )
    if not reading.is_training or typical_length < 5 * MIN_TIME_STEPS:
        return recordings
    stubs = {
        i: recording[0]
        for i, recording in recordings.items()
        if sum(len(r.values) for r in recording) < MIN_TIME_STEPS
    }
    reading.report.ignored |= {
        stub.where: "recordings of hardly any rows" for stub in stubs.values()
    }
    return {i: recording for i, recording in recordings.items() if i not in stubs}


def _series(file: File, grid: Grid | None, options: ReaderOptions) -> Iterable[Trace]:
    if grid and grid.typed:
        return series_of_rows(grid.typed.rows(), file.where, options)
    if grid and grid.lines:
        return read_lines(grid.header, grid.lines, file.where, options)
    if file.suffix == ".parquet":
        return ()
    return READERS.get(file.suffix, read_text)(file.content(), file.where, options)


def _checked(series: list[S], file: File) -> list[S]:
    if not series:
        raise UserError(f"{file.where} holds no series.")
    for trace in series:
        check_values(trace.values, trace.where)
    return series


def _check_series(
    traces: dict[int, list[Trace]], is_one_example: bool, options: ReaderOptions
) -> None:
    """Refuse flags that are for recordings, and say so where the rows may be time steps."""
    reading = options.reading
    if not traces:
        raise UserError("No file has a column of measurements. Name some with --input-key.")
    flags = {
        "--window": options.window,
        "--id-column": options.id_column,
        "--time-column": options.time_column,
    }
    given = [name for name, value in flags.items() if value]
    if given and not options.is_trained and not options.channels:
        raise UserError(
            f"{given[0]} is for a table or .npy with a row for each time step. Leave it out."
        )
    if options.rows != "auto" or not reading.is_training:
        return
    first = next(iter(traces.values()))
    runs = sum(1 for _ in groupby(tuple(trace.label) for trace in first))
    if len(first) > 1 and is_one_example and not first[0].label:
        reading.note("Series: one in each row. If each file is one recording, give --rows moments.")
    elif first[0].values.size <= MAX_CHANNELS and len(first) >= LONG_RUN * runs:
        if _follow_each_other(first) and not any(first[0].columns or ()):
            raise UserError(
                f"{first[0].where} and the rows below it follow each other like the steps of a "
                "recording, but nothing tells their time. If they are, take the first line with a "
                "number of rows. If each row is an example, take the second:"
                + reading.advice("--window", "64")
                + reading.advice("--rows", "series")
            )
        reading.note(
            f"Series: one in each row, of only {first[0].values.size} points. If the rows are the "
            "moments of a recording, give --window ROWS or --id-column."
        )


def _follow_each_other(rows: Sequence[Trace]) -> bool:
    """Whether most columns change far less from one row to the next than they vary in a class."""
    values = [row.values.ravel() for row in rows[:2000] if row.label == rows[0].label]
    if len(values) < LONG_RUN or len({len(values_of) for values_of in values}) > 1:
        return False
    table = np.nan_to_num(values)
    return bool(np.mean(np.diff(table, axis=0).var(0) < 0.5 * table.var(0)) > 0.5)
