"""From a file, folder or zip of series to examples. An export reads with this code too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.files.listing import File
from common.data.reading import Reading
from common.data.rows import PATTERN_GROUP, Row, Source
from common.data.tables.labels import Label
from common.data.tables.outliers import find_outliers
from common.series.io.contents import read_files
from common.series.io.files import find_rows
from common.series.io.hints import Hints, row_labels
from common.series.io.traces import Trace, Window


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
    channel_names: Sequence[str]
    period: float | None
    columns: Mapping[str, Sequence[str]] | None


def read_examples(source: Source | File, hints: Hints) -> SeriesSource:
    """Read an opened source, or a single file that is at hand."""
    by_split = (
        {"train": [Row(source, {})]} if isinstance(source, File) else find_rows(source, hints)
    )
    reading = hints.reading
    rows = [row for own in by_split.values() for row in own]
    splits = [split for split, own in by_split.items() for _ in own]
    has_table = any(set(row.columns) - {PATTERN_GROUP} for row in rows)
    about = row_labels(rows, hints if has_table else Hints(reading))
    if has_table:  # the flags then name its columns, and not what is in the files
        hints = replace(hints, label_key=None, group_column=None)
    contents = read_files([row.file for row in rows], [about(row)[0] for row in rows], hints)
    everything = [trace for traces in contents.traces.values() for trace in traces]
    channels = hints.channels
    turn = _has_channels_last([t for t in everything if t.may_turn], hints, channels)
    has_own_labels = any(trace.label for trace in everything)
    is_named_once = len({t.name for t in everything if t.name}) == len(everything)
    found, places, short_channels = [], [], []
    for index, traces in contents.traces.items():
        row = rows[index]
        label, group = about(row)
        for number, trace in enumerate(traces):
            raw = trace.values if turn and trace.may_turn else trace.values.T
            values = fill_gaps(raw)
            if values.shape[1] != (channels := channels or values.shape[1]):
                raise UserError(
                    f"{trace.where} has {values.shape[1]} channels, where {channels} are expected. "
                    "Give all series the same channels, or check --channel-axis."
                )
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
            owner = group or trace.group
            found.append(
                Series(name, values, own_label, owner, split, trace.window, row.file, part)
            )
            places.append(trace.where)
    if short_channels:
        notice(
            f"Warning: a channel is shorter than the others, or has fewer values, in "
            f"{first_few(short_channels, 3)}. Its missing values are filled from its neighbours."
        )
    usable = _without_absurd(found, places, reading)
    return SeriesSource(usable, contents.channel_names, contents.period, everything[0].columns)


def _without_absurd(found: list[Series], places: Sequence[str], reading: Reading) -> list[Series]:
    absurd = find_outliers([own.values for own in found], places)
    if absurd and (len(absurd) == len(found) or not reading.options.skip_bad_files):
        raise UserError(
            f"{first_few(list(absurd.values()), 3)}. Write NaN for an overload or a missing value, "
            "or pass --skip-bad-files to leave such series out."
        )
    reading.set_aside({places[at]: text for at, text in absurd.items()}, has_others=True)
    return [own for at, own in enumerate(found) if at not in absurd]


def _short_channels(values: np.ndarray, trace: Trace, names: Sequence[str]) -> list[str]:
    """Describe the channels of (time, channels) that end early, or lack a tenth of their values."""
    missing = np.isnan(values)
    if not missing.any():
        return []
    counts = len(values) - missing.sum(0)
    is_short = missing[-1] | (counts < 0.9 * counts.max())
    return [
        f"{trace.where.removesuffix(',')} ({names[at] if names else f'channel {at + 1}'} has "
        f"{counts[at]:,} of {len(values):,})"
        for at in np.flatnonzero(is_short).tolist()
    ]


def _has_channels_last(traces: Sequence[Trace], hints: Hints, channels: int | None) -> bool:
    """Whether time is the first axis: the one that misfits the model, varies, or is longer."""
    first, last = ({trace.values.shape[axis] for trace in traces} for axis in (0, 1))
    if hints.channel_axis != "auto" or not traces:
        return hints.channel_axis == "last"
    if (first == {channels}) != (last == {channels}):
        return last == {channels}
    return (len(first), max(first)) > (len(last), max(last))


def fill_gaps(values: np.ndarray) -> np.ndarray:
    """Drop missing values at the end, which are padding, and interpolate those inside."""
    values = values.astype(np.float32, order="C")
    values = values[: np.flatnonzero(~np.isnan(values).all(axis=1))[-1] + 1]
    for channel in values.T:
        if (gaps := np.isnan(channel)).any() and not gaps.all():
            channel[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), channel[~gaps])
    return values
