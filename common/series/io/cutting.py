"""From recordings to examples: whole, or cut into windows, labelled segments or pieces."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import to_number
from common.data.layout.segments import BACKGROUND, Segment, are_to_cut, between, typical_of
from common.data.reader_options import ReaderOptions, Window
from common.data.tables.labels import Label, are_measurements
from common.data.tables.large import Column
from common.series.io.clock import find_gaps, read_seconds, typical_step
from common.series.io.recordings import LoggedSeries
from common.series.io.traces import Trace

SHORTEST_PIECE = 0.25
"""As a fraction of the longest piece of its recording."""


def examples_of(
    recordings: Mapping[int, Sequence[LoggedSeries]],
    segments: Sequence[Sequence[Segment]],
    options: ReaderOptions,
) -> dict[int, list[Trace]]:
    """Cut each file's recordings: into windows, into labelled segments, or at long gaps."""
    every = [recording for found in recordings.values() for recording in found]
    runs = _segments_in_rows(recordings, segments)
    gaps = {
        id(recording): find_gaps(recording.times).tolist()
        for recording in every
        if recording.times is not None
    }
    _report(every, gaps, options)
    is_split = options.is_gridded and any(gaps.values())
    takes_eventless = options.background and options.reading.checks_labels
    traces: dict[int, list[Trace]] = {}
    for index, found in recordings.items():
        examples = traces[index] = []
        for recording in found:
            ends = [0, *gaps.get(id(recording), ()), len(recording.values)]
            is_eventless = takes_eventless and (
                not runs[index] if runs else bool(recording.labels) and not any(recording.labels)
            )
            if options.window:
                examples += _windows(
                    _labelled(recording, runs[index]) if runs else recording,
                    ends,
                    options,
                    is_eventless,
                )
            elif runs and is_eventless:
                typical = [rows for rows, _ in typical_of(runs.values())]
                rest = between([], ends[-1], typical)
                examples += [_part(recording, rows, {BACKGROUND: 1.0}) for rows in rest]
            elif runs:
                examples += [
                    _part(recording, rows, label)
                    for rows, label in runs[index] or [(range(ends[-1]), {})]
                ]
                if options.background:
                    rest = between([rows for rows, _ in runs[index]], ends[-1])
                    examples += [_part(recording, rows, {BACKGROUND: 1.0}) for rows in rest]
            else:
                examples += (
                    _pieces(recording, ends, options)
                    if is_split
                    else [_whole(recording, recording.labels)]
                )
    if not any(traces.values()):
        raise UserError(f"No segment without a gap has --window {options.window:g} rows. Lower it.")
    return traces


def _report(
    recordings: Sequence[LoggedSeries], gaps: Mapping[int, list[int]], options: ReaderOptions
) -> None:
    found = [
        f"{recording.where.removesuffix(',')} from {recording.stamp(i - 1)} to {recording.stamp(i)}"
        for recording in recordings
        for i in gaps.get(id(recording), ())
    ]
    if found:
        is_joined = not (options.window or options.is_gridded)
        outcome = (
            "As --no-resample says, both sides are joined" if is_joined else "No example spans one"
        )
        notice(f"Gaps in time ({len(found):,}): {first_few(found, 3)}. {outcome}.")
    if short := [
        recording.where for recording in recordings if len(recording.values) < (options.window or 0)
    ]:
        notice(
            f"Left out {len(short):,} recordings that are shorter than --window "
            f"{options.window:g}: {first_few(short, 3)}"
        )


def _whole(recording: LoggedSeries, labels: Sequence[Label]) -> Trace:
    found = {tuple(label.items()) for label in _distinct(labels) if label}
    if len(found) > 1:
        raise UserError(
            f"{recording.where} has a row for each time step, and its label changes on the way. "
            "Cut it into examples with --window ROWS, or name the column that tells its "
            "recordings apart with --id-column. If each row is a series, give --rows series."
        )
    about = recording.name, recording.group, recording.split
    return Trace(recording.where, recording.values.T, dict(next(iter(found), ())), *about)


def _distinct(labels: Sequence[Label]) -> list[Label]:
    return list(dict(zip(map(id, labels), labels, strict=True)).values())


def _part(recording: LoggedSeries, rows: range, label: Label, is_kept: bool = False) -> Trace:
    start = recording.stamp(rows.start)
    end = recording.stamp(rows[-1])
    return Trace(
        where=f"{recording.where.removesuffix(',')}, from {start} to {end},",
        values=recording.values[rows.start : rows.stop].T,
        label=label,
        name=recording.name,
        group=recording.group or recording.subject,
        split=recording.split,
        window=Window(recording.where, rows, start, end, recording if is_kept else None),
    )


def _pieces(
    recording: LoggedSeries, ends: Sequence[int], options: ReaderOptions
) -> Iterator[Trace]:
    """Yield what lies between a recording's gaps, but for slivers."""
    runs = [range(*pair) for pair in pairwise(ends)]
    for rows in runs:
        label = _whole(recording, recording.labels[rows.start : rows.stop]).label
        piece = _part(recording, rows, label)
        if len(rows) >= SHORTEST_PIECE * max(map(len, runs)):
            yield piece
        else:
            options.reading.report.ignored[piece.where.removesuffix(",")] = (
                "short pieces beside a gap"
            )


def _windows(
    recording: LoggedSeries, ends: Sequence[int], options: ReaderOptions, is_eventless: bool
) -> Iterator[Trace]:
    assert options.window
    size = options.window
    stride = options.stride or options.window
    if size % 1 or stride % 1:
        raise UserError("For series, --window and --stride count rows. Give whole numbers.")
    sample = [*_distinct(recording.labels), *recording.labels[:: 1 + len(recording.labels) // 1000]]
    summary = _mean if options.are_numbers or are_measurements(sample) else _most_common
    has_background = is_eventless or (options.background and any(recording.labels))
    unlabelled = {BACKGROUND: 1.0} if has_background else {}
    for first, end in pairwise(ends):
        for start in range(first, end - int(size) + 1, int(stride)):
            rows = range(start, start + int(size))
            if not np.isnan(recording.values[start : rows.stop]).all():
                label = summary(recording.labels[start : rows.stop]) or unlabelled
                yield _part(recording, rows, label, options.keeps_recordings)


def _segments_in_rows(
    recordings: Mapping[int, Sequence[LoggedSeries]], segments: Sequence[Sequence[Segment]]
) -> dict[int, list[tuple[range, Label]]]:
    """Return each file's labelled rows, or nothing if the table's times label no part of a file."""
    if not any(segments):
        return {}
    spans = {i: _spans(found[0], segments[i]) for i, found in recordings.items()}
    if not are_to_cut(
        list(spans.values()), [np.ptp(_times(recording[0])) for recording in recordings.values()]
    ):
        return {}
    runs: dict[int, list[tuple[range, Label]]] = {i: [] for i in recordings}
    for index, (recording, *others) in recordings.items():
        times = _times(recording) - _times(recording)[0]
        slack = 0.25 * (typical_step(times) or 1)
        for segment, (start, end) in zip(segments[index], spans[index], strict=True):
            first, stop = np.searchsorted(times, (start - slack, end + slack)).tolist()
            if others or not start < end or stop - first < 2:
                raise UserError(
                    f"{recording.where} has no rows from {segment.start} to {segment.end}, as its "
                    f"table says. Its times go from {recording.stamp(0)} to "
                    f"{recording.stamp(len(times) - 1)}. Give each file one recording, and the "
                    "table its times."
                )
            runs[index].append((range(first, stop), segment.label))
    return runs


def _times(recording: LoggedSeries) -> np.ndarray:
    return np.arange(len(recording.values)) if recording.times is None else recording.times


def _spans(recording: LoggedSeries, segments: Sequence[Segment]) -> list[tuple[float, float]]:
    """Count the segments' times from the recording's start, unless they are counted so already."""
    if not segments:
        return []
    texts = [
        text.removesuffix(" ms") for segment in segments for text in (segment.start, segment.end)
    ]
    column = Column(pa.array(texts))
    times = _times(recording)
    found = column.any_numbers() if column.holds_numbers else read_seconds(column)
    if segments[0].start.endswith(" ms") and "ms" not in recording.clock:
        found = found / 1000
    is_absolute = found[1::2].min() > times[0]
    return list(map(tuple, (found - is_absolute * times[0]).reshape(-1, 2).tolist()))


def _labelled(recording: LoggedSeries, runs: Sequence[tuple[range, Label]]) -> LoggedSeries:
    labels: list[Label] = [{}] * len(recording.values)
    for rows, label in runs:
        labels[rows.start : rows.stop] = [label] * len(rows)
    return replace(recording, labels=labels)


def _most_common(labels: Sequence[Label]) -> Label:
    counts: Counter[tuple[tuple[str, float], ...]] = Counter()
    by_identity = Counter(map(id, labels))
    for label in _distinct(labels):
        counts[tuple(label.items())] += by_identity[id(label)]
    return dict(counts.most_common(1)[0][0]) if counts else {}


def _mean(labels: Sequence[Label]) -> Label:
    """Average the numbers of a window's time steps. A single one stands as a label's name."""
    labels = [label for label in labels if label]
    if labels and all(list(label.values()) == [1] for label in labels):
        numbers = [to_number(name, "The label column") for label in labels for name in label]
        return {f"{np.mean(numbers):.12g}": 1.0}
    names = dict.fromkeys(name for label in labels for name in label)
    return {n: float(np.mean([label[n] for label in labels if n in label])) for n in names}
