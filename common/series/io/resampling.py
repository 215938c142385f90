"""Giving all recordings the same channels, on one regular grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.reader_options import ReaderOptions
from common.series.io.clock import GAP_FACTOR, RATE_TOLERANCE, find_gaps, typical_step
from common.series.io.recordings import LoggedSeries

# Giving all of a source's recordings the same channels, matched by name.


def with_same_channels(
    recordings: Sequence[LoggedSeries], options: ReaderOptions
) -> list[LoggedSeries]:
    """Order every recording's channels by name, and drop columns that only describe it."""
    named = [recording for recording in recordings if recording.channels]
    found: dict[str, str] = {}
    varying = set()
    for named_recording in named:
        changes = np.fmin.reduce(named_recording.values) < np.fmax.reduce(named_recording.values)
        for name, is_varying in zip(named_recording.channels, changes, strict=True):
            found.setdefault(key := column_key(name), name)
            varying.update([key] * int(is_varying))
    if wanted := options.wanted_channels:
        found = {column_key(name): found.get(column_key(name), name) for name in wanted}
    elif varying and len(found) != options.channels and (steady := found.keys() - varying):
        names = first_few([name for key, name in found.items() if key in steady])
        options.reading.note(
            f"Not channels: the columns {names}, which never change within a recording."
        )
        found = {key: name for key, name in found.items() if key in varying}

    def aligned(recording: LoggedSeries) -> LoggedSeries:
        places = {column_key(name): i for i, name in enumerate(recording.channels)}
        if missing := [name for key, name in found.items() if key not in places]:
            raise missing_channels(recording.where, missing, options)
        if list(places) != list(found):
            recording = replace(
                recording, values=recording.values[:, [places[key] for key in found]]
            )
        return replace(recording, channels=list(found.values()))

    return [aligned(recording) if recording.channels else recording for recording in recordings]


def missing_channels(where: str, missing: Sequence[str], options: ReaderOptions) -> UserError:
    """Return the error for a recording that lacks some channels."""
    if options.wanted_channels:
        wanted = first_few(options.wanted_channels, 12)
        rule = f"The channels are matched by name, and must be {wanted}"
        return UserError(f"{where} has no column {first_few(missing)}. {rule}.")
    return UserError(
        f"{where} has no column {first_few(missing)}, as others do. Give all the same channels, or "
        "name those to use with --input-key A,B,C."
    )


# Putting recordings on one regular grid: at the rate of most in training, and then the model's.

LARGEST_FACTOR = 20
MISSING_ROW = 1.75
"""A step this many times the usual one has lost a row."""
SHORT_GAP, SHORT_GAP_FRACTION = 10, 0.2
"""A gap is filled up to so many rows, or this fraction of an example if that is more."""


def typical_period(recordings: Sequence[LoggedSeries]) -> float | None:
    """Return the time between two rows in most of the recordings that have a clock."""
    steps = [
        typical_step(recording.times) for recording in recordings if recording.times is not None
    ]
    known = list(filter(None, steps))
    return float(np.quantile(known, 0.5, method="lower")) if known else None


def on_a_grid(
    recordings: Sequence[LoggedSeries], period: float, options: ReaderOptions
) -> list[LoggedSeries]:
    """Give each recording a row every `period`, but in its long gaps."""
    regular = [_at_period(recording, period, options.window) for recording in recordings]
    pairs = zip(recordings, regular, strict=True)
    if changed := [old.where.removesuffix(",") for old, new in pairs if new is not old]:
        options.reading.note(
            f"Resampled to a row every {period:.4g}, without short gaps: {first_few(changed, 3)}."
        )
    return regular


def _at_period(recording: LoggedSeries, period: float, window: float | None) -> LoggedSeries:
    """Interpolate a row every `period`, within each segment that has no long gap."""
    times = recording.times
    if times is None or not (step := typical_step(times)):
        return recording
    factor = max(step / period, period / step)
    is_coarse = 2 * np.count_nonzero(np.diff(times)) < len(times)
    longest = (
        GAP_FACTOR if is_coarse else max(SHORT_GAP, SHORT_GAP_FRACTION * (window or len(times)))
    )
    gaps = find_gaps(times, longest)
    if factor <= RATE_TOLERANCE:
        is_even = np.diff(times).all() and len(find_gaps(times, MISSING_ROW)) == len(gaps)
        if is_coarse or is_even:
            return recording
        period = step
    if factor > LARGEST_FACTOR:
        raise UserError(
            f"{recording.where} has a row every {step:.4g}, and the training data's rate is one "
            f"every {period:.4g}. That is too far apart to resample. Give all times in one unit."
        )
    grids = []
    parts = []
    for first, end in pairwise([0, *gaps.tolist(), len(times)]):
        part_times = times[first:end]
        if is_coarse:  # a coarse clock's tick holds several rows
            part_times = part_times[0] + step * np.arange(len(part_times))
        grids.append(
            part_times[0]
            + period * np.arange(int((part_times[-1] - part_times[0]) / period + 1e-6) + 1)
        )
        channels = recording.values[first:end].T
        parts.append(
            [_channel_at(grids[-1], part_times, values, period / step) for values in channels]
        )
    grid = np.concatenate(grids)
    rows = np.searchsorted(times, grid - step / 2).clip(max=len(times) - 1)
    return replace(
        recording,
        values=np.concatenate(parts, axis=1).T,
        times=grid,
        stamps=recording.stamps.take(rows),
        labels=[recording.labels[row] for row in rows.tolist()] if recording.labels else (),
    )


def _channel_at(grid: np.ndarray, times: np.ndarray, values: np.ndarray, stride: float) -> Any:
    """With fewer rows, first smooth away what they cannot hold, or it would alias."""
    known = ~np.isnan(values)
    if not known.any():
        return np.full(len(grid), np.nan)
    values = np.interp(times, times[known], values[known])
    if stride > 1:
        sigma = 0.35 * math.sqrt(stride**2 - 1)
        radius = math.ceil(4 * sigma)
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        values = np.convolve(np.pad(values, radius, mode="edge"), taps / taps.sum(), mode="valid")
    return np.interp(grid, times, values)
