"""What every reader of users' data returns: rows, sorted into splits."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from common.data.files import File
from common.data.intake import or_default
from common.data.reading import Reading
from common.data.tables import column_key, find_column

FILE_COLUMNS = ("file_name", "filename", "file", "path", "file_path", "filepath")
PATTERN_GROUP = "{group}"
"""The column in which a row holds the group that `--pattern` gives it."""
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def file_columns(
    usual: Sequence[str] = FILE_COLUMNS, reading: Reading | None = None
) -> Sequence[str]:
    """Return the columns that may name a file, with that of `--file-column` first."""
    named = or_default(reading).options.file_column
    return (column_key(named), *usual) if named else usual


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
