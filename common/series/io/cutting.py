"""From a source's recordings to examples: the same channels in all, cut into windows if asked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import column_key, to_number
from common.data.tables.labels import Label, are_measurements
from common.series.io.clock import find_gaps
from common.series.io.hints import Hints
from common.series.io.recordings import LoggedSeries
from common.series.io.traces import Trace, Window


def with_same_channels(recordings: Sequence[LoggedSeries], hints: Hints) -> list[LoggedSeries]:
    """Order every recording's channels by name, and drop columns that only describe it."""
    named = [own for own in recordings if own.channels]
    if not named:
        return list(recordings)
    columns: dict[str, str] = {}
    varying = set()
    for own in named:
        for name, values in zip(own.channels, own.values.T, strict=True):
            columns.setdefault(column_key(name), name)
            if len(np.unique(values[~np.isnan(values)])) > 1:
                varying.add(column_key(name))
    is_settled = hints.channel_names or hints.input_key or len(columns) == hints.channels
    if (
        not is_settled
        and varying
        and (steady := [n for c, n in columns.items() if c not in varying])
    ):
        hints.reading.note(
            f"Not channels: the columns {first_few(steady)}, which never change within a recording."
        )
        columns = {key: name for key, name in columns.items() if key in varying}

    def aligned(own: LoggedSeries) -> LoggedSeries:
        places = {column_key(name): at for at, name in enumerate(own.channels)}
        if missing := [name for key, name in columns.items() if key not in places]:
            raise UserError(
                f"{own.where} has no column {first_few(missing)}, as others do. Give all the same "
                "channels, or name those to use with --input-key A,B,C."
            )
        values = own.values[:, [places[key] for key in columns]]
        return replace(own, values=values, channels=list(columns.values()))

    return [aligned(own) if own.channels else own for own in recordings]


def report_flaws(recordings: Sequence[LoggedSeries], hints: Hints) -> None:
    """Warn of gaps in time, of times that repeat, and of recordings too short for a window."""
    gaps, repeats = [], []
    for own in recordings:
        if own.times is not None:
            where = own.where.removesuffix(",")
            for at in find_gaps(own.times):
                gaps.append(f"{where} from {own.stamps[at - 1]} to {own.stamps[at]}")
            if (np.diff(own.times) == 0).any():
                repeats.append(where)
    if gaps:
        outcome = "No window spans one" if hints.window else "The rows on both sides are joined"
        notice(f"Warning: gaps in time ({len(gaps):,}): {first_few(gaps, 3)}. {outcome}.")
    if repeats:
        notice(f"Warning: some times occur twice in {first_few(repeats, 3)}. All rows are kept.")
    if short := [own.where for own in recordings if len(own.values) < (hints.window or 0)]:
        notice(
            f"Warning: left out {len(short):,} recordings that are shorter than --window "
            f"{hints.window:g}: {first_few(short, 3)}"
        )


def cut(recording: LoggedSeries, hints: Hints) -> Iterator[Trace]:
    """Yield the whole recording as one example, or each window that lies between its gaps."""
    are_numbers = hints.are_numbers or are_measurements(recording.labels)
    whole = Trace(
        recording.where, recording.values.T, {}, recording.name, recording.group, recording.split
    )
    if not hints.window:
        labels = {tuple(label.items()) for label in recording.labels if label}
        if len(labels) > 1:
            raise UserError(
                f"{recording.where} has a row for each moment, and its label changes on the way. "
                "Cut it into examples with --window ROWS, or name the column that tells its "
                "recordings apart with --id-column. If each row is a series, give --rows series."
            )
        yield replace(whole, label=dict(next(iter(labels), ())))
        return
    size, stride = hints.window, hints.stride or hints.window
    if size % 1 or stride % 1:
        raise UserError("For series, --window and --stride count rows. Give whole numbers.")
    gaps = [] if recording.times is None else find_gaps(recording.times).tolist()
    stamps = recording.stamps or range(len(recording.values))
    for first, end in pairwise([0, *gaps, len(recording.values)]):
        for start in range(first, end - int(size) + 1, int(stride)):
            rows = range(start, start + int(size))
            values = recording.values[start : rows.stop]
            labels_here = recording.labels[start : rows.stop]
            if not np.isnan(values).all():
                yield replace(
                    whole,
                    where=f"{recording.where.removesuffix(',')}, at {stamps[start]},",
                    values=values.T,
                    label=_mean(labels_here) if are_numbers else _most_common(labels_here),
                    group=recording.group or recording.subject,
                    window=Window(recording.where, rows, str(stamps[start]), str(stamps[rows[-1]])),
                )


def _most_common(labels: Sequence[Label]) -> Label:
    counts = Counter(tuple(label.items()) for label in labels)
    return dict(counts.most_common(1)[0][0]) if counts else {}


def _mean(labels: Sequence[Label]) -> Label:
    """Average the numbers of a window's moments. A single one stands as a label's name."""
    labels = [label for label in labels if label]
    if labels and all(list(label.values()) == [1] for label in labels):
        numbers = [to_number(name, "The label column") for label in labels for name in label]
        return {f"{np.mean(numbers):.12g}": 1.0}
    names = dict.fromkeys(name for label in labels for name in label)
    return {n: float(np.mean([label[n] for label in labels if n in label])) for n in names}
