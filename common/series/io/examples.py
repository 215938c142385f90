"""From a file, folder or zip of series to examples. An export reads with this code too."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions, Window, row_labels, row_segments
from common.data.reading import Reading
from common.data.rows import PATTERN_GROUP, Row, Source
from common.data.tables.labels import Label
from common.data.tables.numbers import find_outliers
from common.series.io.contents import read_files
from common.series.io.files import find_rows
from common.series.io.traces import Trace

MAX_LEVEL = 1e5
"""In stds. Beyond it, the steps of float32 are over a hundredth of the signal."""
SERIES_SAMPLED = 200


@dataclass(frozen=True)
class Series:
    """One example, as float32 (time, channels)."""

    name: str
    values: np.ndarray
    label: Label
    group: str
    split: str
    window: Window | None
    file: File
    part: str
    """Which of its file's series or recordings it is, where that has several."""


@dataclass(frozen=True)
class SeriesSource:
    """A source's series in its own order, and what later data must have in common with them."""

    series: list[Series]
    facts: dict[str, Any]
    """Fields of `ReaderOptions`, as JSON values."""


def read_examples(source: Source | File, options: ReaderOptions) -> SeriesSource:
    """Read an opened source, or a single file that is at hand."""
    by_split = (
        {"train": [Row(source, {})]} if isinstance(source, File) else find_rows(source, options)
    )
    reading = options.reading
    rows = [row for split_rows in by_split.values() for row in split_rows]
    splits = [split for split, split_rows in by_split.items() for _ in split_rows]
    has_table = any(set(row.columns) - {PATTERN_GROUP} for row in rows)
    about = row_labels(rows, options if has_table else ReaderOptions(reading))
    segments = row_segments(rows, options)
    if has_table:  # the flags then name its columns, and not what is in the files
        options = replace(options, label_key=None, group_column=None)
    contents = read_files(rows, [about(row)[0] for row in rows], segments, options)
    everything = [trace for traces in contents.traces.values() for trace in traces]
    channels = options.channels
    turn = _has_channels_last([t for t in everything if t.may_turn], options, channels)
    arrays = [trace.values if turn and trace.may_turn else trace.values.T for trace in everything]
    offsets = options.offsets if channels else _offsets(arrays)
    has_own_labels = any(trace.label for trace in everything)
    is_named_once = len({t.name for t in everything if t.name}) == len(everything)
    found = []
    places = []
    short_channels = []
    for index, traces in contents.traces.items():
        row = rows[index]
        label, group = about(row)
        for number, trace in enumerate(traces):
            raw = trace.values if turn and trace.may_turn else trace.values.T
            if raw.shape[1] != (channels := channels or raw.shape[1]):
                raise UserError(
                    f"{trace.where} has {raw.shape[1]} channels, where {channels} are expected. "
                    "Give all series the same channels, or check --channel-axis."
                )
            values = fill_gaps(raw, offsets)
            short_channels += _short_channels(raw[: len(values)], trace, contents.channel_names)
            if contents.are_recordings:
                is_enough = trace.name and (len(rows) == 1 or is_named_once)
                name = trace.name if is_enough else f"{row.listed_name}:{trace.name}".rstrip(":")
            elif len(rows) == 1:
                name = trace.name or str(number)
            else:
                place = f"{row.listed_name}:{number}" if len(traces) > 1 else row.listed_name
                name = trace.name or place
            own_label = trace.label if has_own_labels else label
            split = ("val" if trace.split == "dev" else trace.split) or splits[index]
            is_alone = contents.are_recordings or len(traces) == 1
            part = trace.name or ("" if is_alone else str(number))
            trace_group = group or trace.group
            found.append(
                Series(name, values, own_label, trace_group, split, trace.window, row.file, part)
            )
            places.append(trace.where)
    if short_channels:
        notice(
            f"A channel is shorter than the others, or has fewer values, in "
            f"{first_few(short_channels, 3)}. Its missing values are filled from its neighbours."
        )
    usable = _without_absurd(found, places, reading)
    facts = {
        "channels": channels,
        "channel_names": list(contents.channel_names),
        "period": contents.period,
        "clock": contents.clock,
        "columns": {
            str(s): list(map(str, column)) for s, column in (everything[0].columns or {}).items()
        },
        "offsets": list(offsets),
    }
    return SeriesSource(usable, facts)


def _offsets(series: Sequence[np.ndarray]) -> list[float]:
    """Return the levels of the channels that vary by too little for float32, as 1e7 ± 0.1 does."""
    sample = [values.astype(float) for values in series[:: 1 + len(series) // SERIES_SAMPLED]]
    sample = [values for values in sample if values.shape[1] == sample[0].shape[1]]
    with warnings.catch_warnings(action="ignore"):  # of empty channels
        levels = np.nanmedian([np.nanmean(values, axis=0) for values in sample], axis=0)
        stds = np.nanmedian([np.nanstd(values - values[0], axis=0) for values in sample], axis=0)
    is_lost = (stds > 0) & (np.abs(levels) > MAX_LEVEL * stds)
    return np.where(is_lost, levels, 0).tolist() if is_lost.any() else []


def _without_absurd(found: list[Series], places: Sequence[str], reading: Reading) -> list[Series]:
    absurd = find_outliers([trace.values for trace in found], places)
    if reading.row_log:
        reading.row_log.problems |= {places[i]: f"{text}." for i, text in absurd.items()}
        return [trace for i, trace in enumerate(found) if i not in absurd]
    if absurd and (len(absurd) == len(found) or not reading.options.skip_bad_files):
        raise UserError(
            f"{first_few(list(absurd.values()), 3)}. Write NaN for an overload or a missing value, "
            "or pass --skip-bad-files to leave such series out."
        )
    reading.set_aside({places[i]: text for i, text in absurd.items()}, has_others=True)
    return [trace for i, trace in enumerate(found) if i not in absurd]


def _short_channels(values: np.ndarray, trace: Trace, names: Sequence[str]) -> list[str]:
    """Describe the channels of (time, channels) that end early, or lack a tenth of their values."""
    missing = np.isnan(values)
    if not missing.any():
        return []
    counts = len(values) - missing.sum(0)
    is_short = missing[-1] | (counts < 0.9 * counts.max())
    return [
        f"{trace.where.removesuffix(',')} ({names[i] if names else f'channel {i + 1}'} has "
        f"{counts[i]:,} of {len(values):,})"
        for i in np.flatnonzero(is_short).tolist()
    ]


def _has_channels_last(
    traces: Sequence[Trace], options: ReaderOptions, channels: int | None
) -> bool:
    """Whether time is the first axis: the one that misfits the model, varies, or is longer."""
    first, last = ({trace.values.shape[axis] for trace in traces} for axis in (0, 1))
    if options.channel_axis != "auto" or not traces:
        return options.channel_axis == "last"
    if (first == {channels}) != (last == {channels}):
        return last == {channels}
    return (len(first), max(first)) > (len(last), max(last))


def fill_gaps(values: np.ndarray, offsets: Sequence[float] = ()) -> np.ndarray:
    """Drop missing values at the end, which are padding, and interpolate those inside."""
    values = (values - np.array(offsets) if offsets else values).astype(np.float32, order="C")
    if not np.isnan(values).any():
        return values
    values = values[: np.flatnonzero(~np.isnan(values).all(axis=1))[-1] + 1]
    for channel in values.T:
        if (gaps := np.isnan(channel)).any() and not gaps.all():
            channel[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), channel[~gaps])
    return values
