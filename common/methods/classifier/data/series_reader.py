"""From a file, folder or zip of series to labelled arrays, sorted into splits."""

import io
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from common.core.cache_folder import digest_of
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cache.arrays import computed_arrays
from common.data.cache.arrow_files import Arrays
from common.data.files.listing import File
from common.data.layout.assembly import MAIN_SPLITS, lay_out
from common.data.layout.file_index import FileIndex
from common.data.layout.file_tables import TABLE_WORDS, find_tables
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import PATTERN_GROUP, Kind, Row, Source, Splits, split_in_path
from common.data.sources.opening import open_source
from common.data.sources.rows_by_split import files_of_kind
from common.data.splits.names import words_of
from common.data.tables.formats import TABLE_SUFFIXES
from common.data.tables.outliers import find_outliers
from common.methods.classifier.data.items import Item, Labelled, row_labels
from common.series.io.contents import read_files
from common.series.io.hints import Hints
from common.series.io.traces import LABEL_KEYS, Trace

SERIES = Kind(
    "series", (".npz", ".ts", ".tsv", ".csv", ".txt", ".parquet", ".npy", ".xlsx"), is_on_hub=False
)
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
FEWEST_FOR_A_TABLE = 4
MOST_VALUES_HELD = 1 << 24


@dataclass(frozen=True)
class SeriesSource:
    """A source's series by split, and what later data must have in common with them."""

    parts: dict[str, Labelled]
    channel_names: Sequence[str]
    period: float | None


def read_series(source: str, hints: Hints, channels: int | None = None) -> dict[str, Labelled]:
    """Read each split's series as float32 (time, channels), with `channels` channels if given."""
    return read_source_of_series(source, replace(hints, channels=channels)).parts


def read_source_of_series(source: str | File, hints: Hints) -> SeriesSource:
    """Read what `--data` names, or a single file that is at hand."""
    return hints.reading.once(("series", source, repr(hints)), lambda: _read(source, hints))


def _read(source: str | File, hints: Hints) -> SeriesSource:
    reading = hints.reading
    if isinstance(source, File):
        by_split = {"train": [Row(source, {})]}
    else:
        by_split = _find_rows(open_source(source, SERIES, reading), hints, reading)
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
    items: list[tuple[str, Item]] = []
    short_channels = []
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
            item = Item(name, own_label, group or trace.group, [values], 0, window=trace.window)
            own_split = "val" if trace.split == "dev" else trace.split
            items.append((own_split or splits[index], item))
    if short_channels:
        notice(
            f"Warning: a channel is shorter than the others, or has fewer values, in "
            f"{first_few(short_channels, 3)}. Its missing values are filled from its neighbours."
        )
    parts = _into_parts(items, [trace.where for trace in everything], reading)
    parts = {name: _mapped_if_large(part) for name, part in parts.items()}
    return SeriesSource(parts, contents.channel_names, contents.period)


def _mapped_if_large(items: Labelled) -> Labelled:
    """Move many series into the cache, whose memory the processes share and the system reclaims."""
    if sum(item.size for item in items) <= MOST_VALUES_HELD:
        return items
    identity = f"series {digest_of([item.length for item in items])}"
    digests = [item.digest for item in items]
    arrays = computed_arrays(identity, digests, lambda: [item.values for item in items])
    arrays = Arrays(arrays.path)  # which does not hold on to the series to make them again
    return Labelled(replace(item, _arrays=arrays, _index=at) for at, item in enumerate(items))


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


def _into_parts(
    items: Sequence[tuple[str, Item]], places: Sequence[str], reading: Reading
) -> dict[str, Labelled]:
    """Sort the series into their splits, without those that hold an absurd value."""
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
    for name in [
        name for name in parts if name not in MAIN_SPLITS and reading.is_training and len(parts) > 1
    ]:
        notice(
            f"Left out {len(parts.pop(name)):,} series that are no part of train, val or test "
            f"({name})."
        )
    return parts


def _find_rows(source: Source, hints: Hints, reading: Reading) -> Splits:
    """Return the files of series by split, each with what a table or its folder says of it."""
    files = _with_arrays_joined(_series_files(source, reading))
    if len(files) > FEWEST_FOR_A_TABLE:  # a table of labels has the same suffixes as series do
        index = FileIndex(files, SERIES.suffixes)
        suffixes = Counter(f"{PurePosixPath(file.name).parent}/{file.suffix}" for file in files)
        texts = [f for f in files if f.suffix in TABLE_SUFFIXES and _may_name_files(f, suffixes)]
        tables = {table.where for table in find_tables(texts, index, reading)}
        files = [file for file in files if file.where not in tables]
    target = Target(named=hints.label_key, may_be_number=True)
    splits = lay_out(source, files, target, reading)
    return _by_file_names(
        {name: sorted(own, key=lambda row: row.place) for name, own in splits.items()}, reading
    )


def _may_name_files(file: File, suffixes: Counter[str]) -> bool:
    """Whether a file is named like a table of labels, or stands apart from the series."""
    is_named_so = TABLE_WORDS.search(PurePosixPath(file.name).stem.lower())
    return (
        bool(is_named_so)
        or suffixes[f"{PurePosixPath(file.name).parent}/{file.suffix}"] <= FEWEST_FOR_A_TABLE
    )


def _with_arrays_joined(files: list[File]) -> list[File]:
    """Present a folder's `x_train.npy`, `y_train.npy` and their like as one NPZ file."""
    arrays = [file for file in files if file.suffix == ".npy"]
    words = {word for file in arrays for word in words_of(PurePosixPath(file.name).stem)}
    folders = {str(PurePosixPath(file.name).parent) for file in arrays}
    if not words & set(LABEL_KEYS) or len(arrays) > 8 * len(folders):
        return files

    def join(members: list[File]) -> bytes:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for member in members:
                archive.writestr(PurePosixPath(member.name).name, member.read())
        return packed.getvalue()

    joined = []
    for folder in sorted(folders):
        members = [file for file in arrays if str(PurePosixPath(file.name).parent) == folder]
        where = str(Path(members[0].where).with_name("*.npy"))
        joined.append(
            File(f"{folder}/arrays.npz".removeprefix("./"), where, "", partial(join, members))
        )
    return joined + [file for file in files if file.suffix != ".npy"]


def _series_files(source: Source, reading: Reading) -> list[File]:
    files, ignored = files_of_kind(source.path, source.files, SERIES, reading), reading.ignored
    if len(files) == 1:
        return files
    best: dict[PurePosixPath, File] = {}
    for file in sorted(files, key=lambda file: list(SERIES.suffixes).index(file.suffix)):
        name = PurePosixPath(file.name)
        if name.stem.lower() in ABOUT_THE_DATA and file.suffix != ".npy":
            ignored[file.where] = "files about the data"
        elif best.setdefault(name.with_suffix(""), file) is not file:  # as the archives ship them
            ignored[file.where] = "files that are there in another format too"
    kept = {file.name for file in best.values()}
    return files_of_kind(source.path, [f for f in files if f.name in kept], SERIES, reading)


def _by_file_names(splits: Splits, reading: Reading) -> Splits:
    """Sort files into splits by names such as X_TRAIN, where nothing else says what they are."""
    rows = splits.get("train", [])
    if len(splits) > 1 or any(row.folder or row.columns for row in rows):
        return splits
    names = [split_in_path(PurePosixPath(row.file.name).name) for row in rows]
    if len(set(names) - {""}) < 2:
        return splits
    named = [row.file.name for row, name in zip(rows, names, strict=True) if name]
    reading.note(f"Splits: the files' names ({first_few(named, 3)}).")
    result: Splits = {}
    for name, row in zip(names, rows, strict=True):
        if name or not reading.is_training:
            result.setdefault(name or "outside the splits", []).append(row)
        else:
            notice(f"Left out {row.file.where}, which is no part of train, val or test.")
    return result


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
