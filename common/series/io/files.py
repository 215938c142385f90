"""Which files of a source hold series, and what its folders and tables say of each."""

import io
import re
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath

from common.core.console import notice
from common.core.errors import first_few
from common.data.files.listing import File, Unreadable
from common.data.layout.assembly import lay_out
from common.data.layout.file_tables import TABLE_WORDS, FileIndex, find_tables
from common.data.layout.label_files import TRACK_ENDING
from common.data.layout.targets import Target
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.rows import Kind, Source, Splits, files_of_kind, split_in_path
from common.data.splits.names import words_of
from common.data.tables.formats import TABLE_SUFFIXES, TEXT_SUFFIXES
from common.series.io.traces import LABEL_KEYS

SERIES = Kind(
    "series",
    (".npz", ".ts", ".tsv", ".csv", ".txt", ".parquet", ".npy", ".xlsx", ".lvm"),
    is_on_hub=False,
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
    "annotation",
    "annotations",
)
MIN_FOR_A_TABLE = 4
FILES_SAMPLED = 20


def find_rows(source: Source, options: ReaderOptions) -> Splits:
    """Return the files of series by split, each with what a table or its folder says of it."""
    reading = options.reading
    files = _with_arrays_joined(_series_files(source, reading))
    if len(files) > 1:  # a table of labels has the same suffixes as series do
        index = FileIndex(files, SERIES.suffixes)
        tables = {
            table.where for table in find_tables(_unlike_series(files, index), index, reading)
        }
        files = [file for file in files if file.where not in tables]
    target = Target(
        named=options.label_key,
        may_be_number=True,
        takes_segments=True,
        are_several=options.are_several,
    )
    splits = lay_out(source, files, target, reading)
    return _by_file_names(
        {name: sorted(split, key=lambda row: row.place) for name, split in splits.items()}, reading
    )


def _unlike_series(files: list[File], index: FileIndex) -> list[File]:
    """Return the files that may be tables of labels: they stand apart, and start otherwise."""
    beside = Counter((PurePosixPath(file.name).parent, file.suffix) for file in files)
    apart = [
        file
        for file in files
        if file.suffix in TABLE_SUFFIXES
        and (
            TABLE_WORDS.search(PurePosixPath(file.name).stem.lower())
            or beside[PurePosixPath(file.name).parent, file.suffix] <= MIN_FOR_A_TABLE
        )
    ]
    sample = [*apart, *files[:: 1 + len(files) // FILES_SAMPLED]] if apart else []
    starts = {file.name: _start(file) for file in sample if file.suffix in TEXT_SUFFIXES}
    forms = {
        name: re.sub(r"[-+.\d]+", "0", text.partition("\n")[0]) for name, text in starts.items()
    }
    counts = Counter(forms.values())

    def may_name_files(file: File) -> bool:
        file_name = PurePosixPath(file.name).name
        cells = re.split(r'[,;|\t\r\n"]', starts.get(file.name, ""))
        if any(
            index.has_suffix(cell) and file_name not in cell and index.candidates(cell)
            for cell in cells
        ):
            return True
        alike = counts[forms.get(file.name, "?")]
        is_like_series = alike > MIN_FOR_A_TABLE or 2 * alike > len(starts) > 1
        return len(files) > MIN_FOR_A_TABLE and not is_like_series

    return list(filter(may_name_files, apart))


def _start(file: File) -> str:
    try:
        return file.read()[:5000].replace(b"\0", b"").decode(errors="ignore")
    except Unreadable:
        return ""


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
    files = files_of_kind(source.path, source.files, SERIES, reading)
    ignored = reading.report.ignored
    if len(files) == 1:
        return files
    folders = {PurePosixPath(file.name).parent for file in files}
    stems = {file.name.rpartition(".")[0] for file in files if file.suffix != ".npy"}
    best: dict[PurePosixPath, File] = {}
    for file in sorted(files, key=lambda file: list(SERIES.suffixes).index(file.suffix)):
        name = PurePosixPath(file.name)
        is_apps = name.parent.name == "meta" and name.parent.parent in folders
        stem, is_marked = TRACK_ENDING.subn("", file.name.rpartition(".")[0])
        is_track = is_marked and stem in stems
        if (name.stem.lower() in ABOUT_THE_DATA and file.suffix != ".npy") or is_apps or is_track:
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
