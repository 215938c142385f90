"""Which files of a source hold series, and what its folders and tables say of each."""

import io
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath

from common.core.console import notice
from common.core.errors import first_few
from common.data.files.listing import File
from common.data.layout.assembly import lay_out
from common.data.layout.file_index import FileIndex
from common.data.layout.file_tables import TABLE_WORDS, find_tables
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import Kind, Source, Splits, files_of_kind, split_in_path
from common.data.splits.names import words_of
from common.data.tables.formats import TABLE_SUFFIXES
from common.series.io.hints import Hints
from common.series.io.traces import LABEL_KEYS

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


def find_rows(source: Source, hints: Hints) -> Splits:
    """Return the files of series by split, each with what a table or its folder says of it."""
    reading = hints.reading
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
