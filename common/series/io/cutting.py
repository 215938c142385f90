"""From recordings to examples: whole, or cut into windows, labelled stretches or pieces."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import to_number
from common.data.layout.stretches import BACKGROUND, Stretch, are_to_cut, between
from common.data.reader_options import Hints, Window
from common.data.tables.labels import Label, are_measurements
from common.data.tables.large import Column
from common.series.io.clock import find_gaps, read_seconds, usual_step
from common.series.io.recordings import LoggedSeries
from common.series.io.traces import Trace

SHORTEST_PIECE = 0.25
"""As a fraction of the longest piece of its recording."""


def examples_of(
    recordings: Mapping[int, Sequence[LoggedSeries]],
    stretches: Sequence[Sequence[Stretch]],
    hints: Hints,
) -> dict[int, list[Trace]]:
    """Cut each file's recordings: into windows, into labelled stretches, or at long gaps."""
    every = [own for found in recordings.values() for own in found]
    runs = _stretches_in_rows(recordings, stretches)
    gaps = {id(own): find_gaps(own.times).tolist() for own in every if own.times is not None}
    _report(every, gaps, hints)
    is_split = hints.is_gridded and any(gaps.values())
    traces: dict[int, list[Trace]] = {}
    for index, found in recordings.items():
        examples = traces[index] = []
        for own in found:
            ends = [0, *gaps.get(id(own), ()), len(own.values)]
            if hints.window:
                examples += _windows(_labelled(own, runs[index]) if runs else own, ends, hints)
            elif runs:
                examples += [
                    _part(own, rows, label)
                    for rows, label in runs[index] or [(range(ends[-1]), {})]
                ]
                if hints.background:
                    rest = between([rows for rows, _ in runs[index]], ends[-1])
                    examples += [_part(own, rows, {BACKGROUND: 1.0}) for rows in rest]
            else:
                examples += _pieces(own, ends, hints) if is_split else [_whole(own, own.labels)]
    if not any(traces.values()):
        raise UserError(f"No stretch without a gap has --window {hints.window:g} rows. Lower it.")
    return traces


def _report(
    recordings: Sequence[LoggedSeries], gaps: Mapping[int, list[int]], hints: Hints
) -> None:
    found = [
        f"{own.where.removesuffix(',')} from {own.stamp(at - 1)} to {own.stamp(at)}"
        for own in recordings
        for at in gaps.get(id(own), ())
    ]
    if found:
        is_joined = not (hints.window or hints.is_gridded)
        outcome = (
            "As --no-resample says, both sides are joined" if is_joined else "No example spans one"
        )
        notice(f"Gaps in time ({len(found):,}): {first_few(found, 3)}. {outcome}.")
    if short := [own.where for own in recordings if len(own.values) < (hints.window or 0)]:
        notice(
            f"Left out {len(short):,} recordings that are shorter than --window "
            f"{hints.window:g}: {first_few(short, 3)}"
        )


def _whole(recording: LoggedSeries, labels: Sequence[Label]) -> Trace:
    found = {tuple(label.items()) for label in _distinct(labels) if label}
    if len(found) > 1:
        raise UserError(
            f"{recording.where} has a row for each moment, and its label changes on the way. "
            "Cut it into examples with --window ROWS, or name the column that tells its "
            "recordings apart with --id-column. If each row is a series, give --rows series."
        )
    about = recording.name, recording.group, recording.split
    return Trace(recording.where, recording.values.T, dict(next(iter(found), ())), *about)


def _distinct(labels: Sequence[Label]) -> list[Label]:
    return list(dict(zip(map(id, labels), labels, strict=True)).values())


def _part(recording: LoggedSeries, rows: range, label: Label, is_kept: bool = False) -> Trace:
    start, end = recording.stamp(rows.start), recording.stamp(rows[-1])
    return Trace(
        where=f"{recording.where.removesuffix(',')}, from {start} to {end},",
        values=recording.values[rows.start : rows.stop].T,
        label=label,
        name=recording.name,
        group=recording.group or recording.subject,
        split=recording.split,
        window=Window(recording.where, rows, start, end, recording if is_kept else None),
    )


def _pieces(recording: LoggedSeries, ends: Sequence[int], hints: Hints) -> Iterator[Trace]:
    """Yield what lies between a recording's gaps, but for slivers."""
    runs = [range(*pair) for pair in pairwise(ends)]
    for rows in runs:
        label = _whole(recording, recording.labels[rows.start : rows.stop]).label
        piece = _part(recording, rows, label)
        if len(rows) >= SHORTEST_PIECE * max(map(len, runs)):
            yield piece
        else:
            hints.reading.ignored[piece.where.removesuffix(",")] = "short pieces beside a gap"


def _windows(recording: LoggedSeries, ends: Sequence[int], hints: Hints) -> Iterator[Trace]:
    assert hints.window
    size, stride = hints.window, hints.stride or hints.window
    if size % 1 or stride % 1:
        raise UserError("For series, --window and --stride count rows. Give whole numbers.")
    sample = [*_distinct(recording.labels), *recording.labels[:: 1 + len(recording.labels) // 1000]]
    summary = _mean if hints.are_numbers or are_measurements(sample) else _most_common
    unlabelled = {BACKGROUND: 1.0} if hints.background and any(recording.labels) else {}
    for first, end in pairwise(ends):
        for start in range(first, end - int(size) + 1, int(stride)):
            rows = range(start, start + int(size))
            if not np.isnan(recording.values[start : rows.stop]).all():
                label = summary(recording.labels[start : rows.stop]) or unlabelled
                yield _part(recording, rows, label, hints.keeps_recordings)


def _stretches_in_rows(
    recordings: Mapping[int, Sequence[LoggedSeries]], stretches: Sequence[Sequence[Stretch]]
) -> dict[int, list[tuple[range, Label]]]:
    """Return each file's labelled rows, or nothing if the table's times label no part of a file."""
    if not any(stretches):
        return {}
    spans = {at: _spans(found[0], stretches[at]) for at, found in recordings.items()}
    if not are_to_cut(
        list(spans.values()), [np.ptp(_times(own[0])) for own in recordings.values()]
    ):
        return {}
    runs: dict[int, list[tuple[range, Label]]] = {at: [] for at in recordings}
    for at, (recording, *others) in recordings.items():
        times = _times(recording) - _times(recording)[0]
        slack = 0.25 * (usual_step(times) or 1)
        for stretch, (start, end) in zip(stretches[at], spans[at], strict=True):
            first, stop = np.searchsorted(times, (start - slack, end + slack)).tolist()
            if others or not start < end or stop - first < 2:
                raise UserError(
                    f"{recording.where} has no rows from {stretch.start} to {stretch.end}, as its "
                    f"table says. Its times go from {recording.stamp(0)} to "
                    f"{recording.stamp(len(times) - 1)}. Give each file one recording, and the "
                    "table its times."
                )
            runs[at].append((range(first, stop), stretch.label))
    return runs


def _times(recording: LoggedSeries) -> np.ndarray:
    return np.arange(len(recording.values)) if recording.times is None else recording.times


def _spans(recording: LoggedSeries, stretches: Sequence[Stretch]) -> list[tuple[float, float]]:
    """Count the stretches' times from the recording's start, unless they are counted so already."""
    if not stretches:
        return []
    texts = [text.removesuffix(" ms") for own in stretches for text in (own.start, own.end)]
    column, times = Column(pa.array(texts)), _times(recording)
    found = column.any_numbers() if column.holds_numbers else read_seconds(column)
    if stretches[0].start.endswith(" ms") and "ms" not in recording.clock:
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
    """Average the numbers of a window's moments. A single one stands as a label's name."""
    labels = [label for label in labels if label]
    if labels and all(list(label.values()) == [1] for label in labels):
        numbers = [to_number(name, "The label column") for label in labels for name in label]
        return {f"{np.mean(numbers):.12g}": 1.0}
    names = dict.fromkeys(name for label in labels for name in label)
    return {n: float(np.mean([label[n] for label in labels if n in label])) for n in names}
