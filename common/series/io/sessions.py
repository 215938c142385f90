"""Joining the sensors of one session, which an app has written into a file each."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.reader_options import Hints
from common.data.rows import Row
from common.data.tables.labels import Label
from common.series.io.clock import RATE_TOLERANCE, usual_step
from common.series.io.recordings import LoggedSeries

SENSOR = re.compile(
    r"(?<![a-z])(?:(?:linear|total|watch|wrist)[ _-]?)?(?:acc|accel\w*?|gyro?|gyroscope|mag"
    r"|magnet\w*?|gravity|orientation|rotation|compass|barometer|pressure|light|location|gps"
    r"|microphone|heart[ _-]?rate|ecg|emg|eda|ppg|bvp|temperature)(?:[ _-]?uncalibrated)?(?![a-z])",
    re.IGNORECASE,
)
Recordings = dict[int, list[LoggedSeries]]
"""A file's number -> its recordings."""


def with_sessions_joined(
    recordings: Recordings, rows: Sequence[Row], labels: Sequence[Label], hints: Hints
) -> Recordings:
    """Make one recording of the files of each session. It takes the place of their first."""
    wanted, timed = set(map(column_key, hints.wanted_channels)), {}
    for at, (own, *more) in recordings.items():
        is_complete = wanted and wanted <= set(map(column_key, own.channels))
        if own.times is not None and own.channels and not (more or is_complete):
            timed[at] = own
    classes = {at: tuple(own.labels[0] if own.labels else labels[at]) for at, own in timed.items()}
    recordings = dict(recordings)
    for name, sensors in _sessions(timed, rows, classes).items():
        first, *others = sorted(sensors.values())
        parts = {sensor: timed[sensors[sensor]] for sensor in sorted(sensors)}
        recordings[first] = [_joined(name, parts)]
        for at in others:
            del recordings[at]
        hints.reading.note(
            f"Sensors: {first_few(list(parts), 8)} of each session are joined by time."
        )
    return recordings


def _sessions(
    timed: Mapping[int, LoggedSeries], rows: Sequence[Row], classes: Mapping[int, tuple[str, ...]]
) -> dict[str, dict[str, int]]:
    """Find paths that differ only in a sensor's name, and a folder's files of other channels."""
    by_name: dict[str, dict[str, int]] = defaultdict(dict)
    by_folder: dict[str, dict[str, int]] = defaultdict(dict)
    for at in timed:
        path = PurePosixPath(rows[at].file.name).with_suffix("")
        by_folder[str(path.parent)][path.name] = at
        if sensors := list(SENSOR.finditer(str(path))):
            start, end = sensors[-1].span()
            rest = (str(path)[:start].rstrip("_- ") + str(path)[end:]).replace("//", "/")
            by_name[rest.strip("/_- ")][sensors[-1][0]] = at

    def are_of_one_class(files: Mapping[str, int]) -> bool:
        return len(files) > 1 and len({classes[at] for at in files.values()} - {()}) < 2

    sessions = {name: files for name, files in by_name.items() if are_of_one_class(files)}
    joined = {at for files in sessions.values() for at in files.values()}
    for folder, files in by_folder.items():
        counts = Counter(name for at in files.values() for name in timed[at].channels)
        named = sessions.get(folder, {}).values()
        others = [at for at in files.values() if at not in named]
        are_unlike = all(counts[name] == 1 for at in others for name in timed[at].channels)
        if are_of_one_class(files) and others and are_unlike and joined.isdisjoint(others):
            sessions[folder] = files
    return sessions


def _joined(name: str, sensors: Mapping[str, LoggedSeries]) -> LoggedSeries:
    """Give every sensor's channels a value at each moment of the fastest."""
    steps = [usual_step(_times(own)) or np.inf for own in sensors.values()]
    place = next(at for at, step in enumerate(steps) if step <= RATE_TOLERANCE * min(steps))
    main = list(sensors.values())[place]
    grid, columns, channels = _times(main), [], []
    names = [channel for own in sensors.values() for channel in own.channels]
    for sensor, own in sensors.items():
        times = _times(own)
        overlap = min(times[-1], grid[-1]) - max(times[0], grid[0]) + (usual_step(times) or 0)
        if len(times) > 1 and 2 * overlap < np.ptp(grid):
            raise UserError(
                f"{own.where} seems to be a sensor of the same session as {main.where}, but their "
                "times hardly overlap. Give them one clock, or remove one."
            )
        for channel, values in zip(own.channels, own.values.T, strict=True):
            known = ~np.isnan(values)
            filled = np.interp(grid, times[known], values[known]) if known.any() else grid * np.nan
            columns.append(values if own is main else filled)
            channels.append(channel if names.count(channel) == 1 else f"{sensor} {channel}")
    labels = main.labels
    if not labels and (own_labels := next((own for own in sensors.values() if own.labels), None)):
        nearest = np.searchsorted(_times(own_labels), grid).clip(max=len(own_labels.labels) - 1)
        labels = [own_labels.labels[at] for at in nearest.tolist()]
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
