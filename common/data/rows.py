"""What every reader of users' data returns: rows, sorted into splits."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from common.core.errors import UserError, first_few
from common.data.cells import column_key, find_column
from common.data.files.archives import is_archive_name
from common.data.files.listing import File
from common.data.reading import Reading

FILE_COLUMNS = ("file_name", "filename", "file", "path", "file_path", "filepath")
PATTERN_GROUP = "{group}"
"""The column in which a row holds the group that `--pattern` gives it."""
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def file_columns(reading: Reading, default_columns: Sequence[str] = FILE_COLUMNS) -> Sequence[str]:
    """Return the columns that may name a file, with that of `--file-column` first."""
    named = reading.options.file_column
    return (column_key(named), *default_columns) if named else default_columns


@dataclass(frozen=True)
class Kind:
    """A kind of file, such as audio."""

    name: str
    suffixes: Collection[str]
    is_on_hub: bool = True
    """Whether a Hugging Face dataset can hold such files in a column."""


@dataclass(frozen=True)
class Row:
    """A file, with what its table and its folder say about it."""

    file: File
    columns: Mapping[str, str]
    folder: str = ""
    """Its first sub-folder below the split and any wrapping folders: its speaker or class."""
    place: int = 0
    """Where the metadata table lists it."""
    name_in_table: str = ""
    more_columns: Sequence[Mapping[str, str]] = ()
    """Its further rows, where a table has one for each caption."""
    group: str = ""
    """Its patient, session or the like."""

    @property
    def listed_name(self) -> str:
        """As the data's own table names it, else its path relative to the data."""
        column = find_column(self.columns, FILE_COLUMNS) or ""
        return self.name_in_table or self.columns.get(column) or self.file.name


Splits = dict[str, list[Row]]


def split_in_path(name: str) -> str:
    """Return the split that a folder is named for, else one that a word of the path names."""
    *folders, file = name.lower().split("/")
    words = (re.split(r"[^a-z]+", part) for part in (file, *folders[::-1]))
    return next((SPLITS[word] for word in chain(folders, *words) if word in SPLITS), "")


@dataclass(frozen=True)
class Source:
    """What `--data` names, opened: either loose files, or the rows of a Hugging Face dataset."""

    name: str
    path: Path
    files: list[File] = field(default_factory=list)
    """All files of a folder or archive, those near a table, or the one file that was named."""
    dataset: Splits | None = None
    """The rows of Parquet files, a saved dataset or a Hub dataset."""
    table: File | None = None
    """The table of files, where that is what was named."""
    suffixes: Collection[str] = ()
    """Those of the kind of file that was looked for."""

    @property
    def is_table(self) -> bool:
        return self.table is not None


def columns_of(rows: Sequence[Row]) -> list[str]:
    """Return the columns that any of the rows has, in order."""
    return list(dict.fromkeys(column for row in rows for column in row.columns if column))


def files_of_kind(path: Path, files: Sequence[File], kind: Kind, reading: Reading) -> list[File]:
    """Pick the files of a kind by their suffixes. A file that is named on its own always counts."""
    if path.is_file() and not is_archive_name(path.name):
        return list(files)
    wanted = [file for file in files if file.suffix in kind.suffixes]
    if not wanted:
        holds = f"only {first_few([file.name for file in files], 3)}" if files else "it is empty"
        raise UserError(
            f"{path} holds no {kind.name} files: {holds}. Give a folder or archive with files such "
            f"as {', '.join(list(kind.suffixes)[:3])}."
        )
    others = (file.where for file in files if file.suffix not in kind.suffixes)
    reading.report.ignored |= dict.fromkeys(others, f"files that are not {kind.name} files")
    return wanted
