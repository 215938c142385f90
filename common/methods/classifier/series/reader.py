"""From a file, folder or zip of series to labelled arrays, sorted into splits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from common.core.errors import UserError, first_few
from common.data.files import File
from common.data.intake import or_default
from common.data.outliers import find_outliers
from common.data.reading import Reading
from common.data.rows import Kind, Row, split_in_path
from common.data.sources import (
    Source,
    files_of_kind,
    into_splits,
    open_source,
    with_metadata,
)
from common.methods.classifier.dataset import Item, Labelled, row_labels
from common.methods.classifier.hints import Hints
from common.methods.classifier.series.npz import read_npz
from common.methods.classifier.series.table import read_parquet
from common.methods.classifier.series.text import read_text
from common.methods.classifier.series.traces import Trace

SERIES = Kind("series", (".npz", ".ts", ".tsv", ".csv", ".txt", ".parquet"), is_on_hub=False)
ABOUT_THE_DATA = (
    "readme",
    "license",
    "licence",
    "attribution",
    "citation",
    "notes",
    "metadata",
    "labels",
)
READERS = {".npz": read_npz, ".parquet": read_parquet}


def read_series(source: str, hints: Hints, channels: int | None = None) -> dict[str, Labelled]:
    """Read each split's series as float32 (time, channels), with `channels` channels if given."""
    reading = or_default(hints.reading)
    opened = open_source(source, SERIES, reading)
    rows = with_metadata(_series_files(opened, reading), opened.files, reading)
    rows.sort(key=lambda row: row.place)
    has_table = any(row.columns for row in rows)
    about = row_labels(rows, hints if has_table else Hints())
    if has_table:  # the flags then name its columns, and not what is in the files
        hints = replace(hints, label_key=None, group_column=None)
    problems: dict[str, str] = {}
    found = []
    for split, own in _by_split(rows, source).items():
        for row in own:
            try:
                found.append((split, row, _read(row.file, hints)))
            except UserError as error:
                if len(rows) == 1:
                    raise
                problems[row.file.where] = str(error)
    reading.set_aside(problems, has_others=bool(found))
    everything = [trace for *_, traces in found for trace in traces]
    turn = _has_channels_last([t for t in everything if t.may_turn], hints, channels)
    has_own_labels = any(trace.label for trace in everything)
    items: list[tuple[str, Item]] = []
    for split, row, traces in found:
        for number, trace in enumerate(traces):
            values = _tidied(trace.values if turn and trace.may_turn else trace.values.T)
            if values.shape[1] != (channels := channels or values.shape[1]):
                raise UserError(
                    f"{trace.where} has {values.shape[1]} channels, where {channels} are expected. "
                    "Give all series the same channels, or check --channel-axis."
                )
            if len(rows) == 1:
                place = str(number)
            else:
                place = f"{row.listed_name}:{number}" if len(traces) > 1 else row.listed_name
            label, group = about(row)
            if has_own_labels:
                label = trace.label
            item = Item(trace.name or place, label, group or trace.group, [values], 0)
            items.append((trace.split or split, item))
    places = [trace.where for trace in everything]
    absurd = find_outliers([item.values for _, item in items], places)
    if absurd and (len(absurd) == len(items) or not reading.options.skip_bad_files):
        raise UserError(
            f"{first_few(list(absurd.values()), 3)}. Write NaN for an overload or a missing value, "
            "or pass --skip-bad-files to leave such series out."
        )
    reading.set_aside({places[at]: text for at, text in absurd.items()}, has_others=True)
    parts: dict[str, Labelled] = {}
    for index, (split, item) in enumerate(items):
        if index not in absurd:
            parts.setdefault(split, Labelled()).append(item)
    return parts


def _series_files(source: Source, reading: Reading) -> list[File]:
    files, ignored = files_of_kind(source.path, source.files, SERIES, reading), reading.ignored
    if len(files) == 1:
        return files
    best: dict[PurePosixPath, File] = {}
    for file in sorted(files, key=lambda file: list(SERIES.suffixes).index(file.suffix)):
        name = PurePosixPath(file.name)
        if name.stem.lower() in ABOUT_THE_DATA:
            ignored[file.where] = "files about the data"
        elif best.setdefault(name.with_suffix(""), file) is not file:  # as the archives ship them
            ignored[file.where] = "files that are there in another format too"
    kept = {file.name for file in best.values()}
    return files_of_kind(source.path, [f for f in files if f.name in kept], SERIES, reading)


def _by_split(rows: list[Row], source: str) -> dict[str, list[Row]]:
    """Sort files into splits by their folders, or by names such as X_TRAIN if all have one."""
    splits = into_splits(rows, source)
    names = [split_in_path(PurePosixPath(row.file.name).name) for row in rows]
    if len(splits) > 1 or any(row.folder for row in splits.get("train", ())):
        return splits
    if not all(names) or len(set(names)) == 1:
        return splits
    pairs = list(zip(names, rows, strict=True))
    return {name: [row for its, row in pairs if its == name] for name in dict.fromkeys(names)}


def _read(file: File, hints: Hints) -> list[Trace]:
    traces = list(READERS.get(file.suffix, read_text)(file.content(), file.where, hints))
    if not traces:
        raise UserError(f"{file.where} holds no series.")
    for trace in traces:
        if np.isnan(trace.values).all():
            raise UserError(f"{trace.where} has no values. Remove it.")
        if (peak := np.nanmax(np.abs(trace.values.astype(float)))) > np.finfo(np.float32).max:
            raise UserError(
                f"{trace.where} has an infinite value, {peak:.3g}. Write NaN for a missing one."
            )
    return traces


def _has_channels_last(traces: Sequence[Trace], hints: Hints, channels: int | None) -> bool:
    """Whether time is the first axis: the one that misfits the model, varies, or is longer."""
    first, last = ({trace.values.shape[axis] for trace in traces} for axis in (0, 1))
    if hints.channel_axis != "auto" or not traces:
        return hints.channel_axis == "last"
    if (first == {channels}) != (last == {channels}):
        return last == {channels}
    return (len(first), max(first)) > (len(last), max(last))


def _tidied(values: np.ndarray) -> np.ndarray:
    """Drop missing values at the end, which are padding, and interpolate those inside."""
    values = values.astype(np.float32, order="C")
    values = values[: np.flatnonzero(~np.isnan(values).all(axis=1))[-1] + 1]
    for channel in values.T:
        if (gaps := np.isnan(channel)).any() and not gaps.all():
            channel[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), channel[~gaps])
    return values
