"""Finding the columns that tell the time under no usual name, from all the recordings together.

A clock rises in a straight line, at one pace in every recording. A charge or a temperature bends,
or rises faster in some. Only where the values cannot tell does the name decide.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from common.core.errors import UserError
from common.data.cells import column_key
from common.data.reader_options import ReaderOptions
from common.series.io.clock import OF_TIME, unwrapped
from common.series.io.recordings import LoggedSeries

OF_A_SIGNAL = re.compile(
    r"charge|capacity|temp(?!s)|volt|current|energy|distance|position|pressure|level|°"
    r"|(^|[_(\[])(soc|m?ah|k?wh)[)\]]?$"
)
MIN_ROWS = 8
EVEN_FRACTION = 0.8
"""So many of a clock's steps lie within half of the usual one. The others are gaps."""


@dataclass(frozen=True)
class Pace:
    """How evenly a column rises."""

    step: float
    error: float
    """The standard error of the step, which is 0 without jitter."""

    @property
    def is_exact(self) -> bool:
        return self.error < 1e-4 * self.step


def without_clocks(
    recordings: Sequence[LoggedSeries], options: ReaderOptions
) -> list[LoggedSeries]:
    """Take the clocks out of the channels. The first is the time of a recording that has none."""
    recordings = list(recordings)
    indices_of = defaultdict(list)
    for index, recording in enumerate(recordings):
        if recording.channels and not options.wanted_channels:
            for name in recording.channels:
                indices_of[name].append(index)
        elif (
            not recording.channels and recording.times is None
        ):  # without names, only the first can be one
            indices_of[""].append(index)
    for name, places in indices_of.items():
        if _is_clock(name, [recordings[i] for i in places], options):
            options.reading.note(f"Time: the column {name or 1}, which rises evenly.")
            for index in places:
                recordings[index] = _without(recordings[index], name)
    return recordings


def _place(recording: LoggedSeries, name: str) -> int:
    return recording.channels.index(name) if name else 0


def _without(recording: LoggedSeries, name: str) -> LoggedSeries:
    place = _place(recording, name)
    if recording.times is None:
        written = recording.values[:, place]
        recording = replace(recording, times=unwrapped(written), stamps=written, clock=name)
    channels = [channel for channel in recording.channels if channel != name]
    return replace(recording, values=np.delete(recording.values, place, 1), channels=channels)


def _is_clock(name: str, recordings: Sequence[LoggedSeries], options: ReaderOptions) -> bool:
    if not name and options.channels:
        return all(
            recording.values.shape[1] == options.channels + 1 and _rises(recording, "")
            for recording in recordings
        )
    long = [recording for recording in recordings if len(recording.values) > MIN_ROWS]
    is_alone = all(recording.values.shape[1] == 1 for recording in long)
    if is_alone or not all(_rises(recording, name) for recording in long):
        return False
    if OF_TIME.search(column_key(name)):
        return True
    columns = [unwrapped(recording.values[:, _place(recording, name)]) for recording in long]
    paces = [pace for values in columns if (pace := _pace(values))]
    if OF_A_SIGNAL.search(column_key(name)):
        return False
    if all(recording.times is not None for recording in long):
        counts_rows = len(paces) == len(long) and all(pace.is_exact for pace in paces)
        return (counts_rows and _agree(paces)) or _follows_time(columns, long)
    if len(paces) < len(long):
        return False
    if name and not _agree(paces) and all(pace.is_exact for pace in paces):
        raise UserError(
            f"The column {name} rises evenly, but faster in some recordings than in others. If it "
            f"is the time, give --time-column {name}. If it is measured, name the channels with "
            "--input-key A,B,C."
        )
    return not name or _agree(paces)


def _rises(recording: LoggedSeries, name: str) -> bool:
    values = recording.values[:, _place(recording, name)]
    if 2 * (np.diff(values) >= 0).sum() < len(values) - 1 or not np.isfinite(values).all():
        return False
    values = unwrapped(values)
    return bool((np.diff(values) >= 0).all() and values[-1] > values[0])


def _pace(values: np.ndarray) -> Pace | None:
    """Return the step of values that rise in a straight line, but for jitter and gaps."""
    steps = np.diff(values)
    even = steps[np.abs(steps - np.median(steps)) < 0.5 * np.median(steps)]
    if len(even) < EVEN_FRACTION * len(steps):
        return None
    third = len(even) // 3
    jitter = np.diff(even).std() / np.sqrt(2)
    bend = abs(even[:third].mean() - even[-third:].mean())
    if bend > 0.01 * even.mean() + 4 * jitter * np.sqrt(2 / third):
        return None
    return Pace(even.mean(), jitter / np.sqrt(len(even)))


def _agree(paces: Sequence[Pace]) -> bool:
    typical_pace = np.median([pace.step for pace in paces])
    return all(
        abs(pace.step - typical_pace) <= 0.01 * typical_pace + 4 * pace.error for pace in paces
    )


def _follows_time(columns: Sequence[np.ndarray], recordings: Sequence[LoggedSeries]) -> bool:
    """Whether a column is the time again, in one other unit."""
    paces = []
    for values, recording in zip(columns, recordings, strict=True):
        assert recording.times is not None
        if not (span := np.ptp(recording.times)):
            return False
        paces.append(Pace(np.ptp(values) / span, 0))
        rest = values - values[0] - paces[-1].step * (recording.times - recording.times[0])
        if np.ptp(rest) > 0.05 * np.ptp(values) / len(values):
            return False
    return _agree(paces)
