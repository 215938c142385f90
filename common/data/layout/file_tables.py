"""Finding the tables that name a data set's files, by what they hold."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from posixpath import normpath
from urllib.parse import unquote

from common.core.errors import UserError, first_few
from common.data.cells import Header, column_key
from common.data.files.listing import File, Unreadable, local_file, normalise_path
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS
from common.data.splits.names import may_be_same_split, split_folders, split_of_path, split_of_word
from common.data.tables.corrections import SUGGEST_COLUMNS, is_audit_table, rows_of_source
from common.data.tables.formats import Table, read_any_table
from common.data.tables.tool_exports import Cells

# Finding the file that a table's cell names.

LONGEST_PATH = 4096
DELIMITER = re.compile(r"[\s,;|]")


class FileIndex:
    """Finds a file by a relative or absolute path or a bare name, with or without its suffix."""

    def __init__(self, files: Sequence[File], suffixes: Collection[str], below: str = "") -> None:
        """`below` is the name of the files' folder, where tables beside it may name them."""
        self.suffixes = suffixes
        self.files = {normalise_path(f"{below}/{f.name}" if below else f.name): f for f in files}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in self.files:
            self._by_stem[self._stem(path)].append(path)
        for stem in [stem for stem in self._by_stem if " " in stem]:  # as an upload renames it
            self._by_stem.setdefault(stem.replace(" ", "_"), self._by_stem[stem])
        self.folders = Counter(path.rpartition("/")[0] for path in self.files)
        self._folder_names = {part for folder in self.folders for part in folder.split("/")}

    def has_suffix(self, name: str) -> bool:
        """Whether a name ends as some file of the data does."""
        return f".{name.rpartition('.')[2].strip().lower()}" in self.suffixes

    def is_file_name(self, cell: str) -> bool:
        """Whether a cell names one of the files, or looks like the name of one that is missing."""
        if len(cell) > LONGEST_PATH:
            return False
        if not DELIMITER.search(cell) and self.has_suffix(cell):
            return True
        path = normalise_path(cell)
        first, slash, _ = path.partition("/")
        # In `7 cats/a.jpg`, the 7 is a cell of its own, unless a folder is called so.
        has_other_cells = slash and DELIMITER.search(first) and first not in self._folder_names
        return self._stem(path) in self._by_stem and not has_other_cells

    def candidates(self, cell: str, folder: str = "", split: str = "") -> list[str]:
        """Return the paths that a cell may mean, in a table of that folder and of that split."""
        if not cell:
            return []
        names = [
            normalise_path(text) for text in dict.fromkeys([getattr(cell, "whole", cell), cell])
        ]
        for name in names:
            for exact in (normpath(f"{folder}/{name}" if folder else name), name):
                if exact in self.files and (folder == "" or exact != name or "/" in name):
                    return [exact]
        name = names[-1]
        parts = [part for part in name.split("/")[:-1] if part not in ("", "..")]
        split = next(filter(None, map(split_of_word, reversed(parts))), "") or split
        found = self._by_stem.get(self._stem(name), [])
        found = [path for path in found if may_be_same_split(split, _split_of_folders(path))]
        # Leading folders that the data does not have, such as another machine's, do not count.
        for start, part in enumerate([*parts, ""]):
            tail = "".join(f"/{folder_name}" for folder_name in parts[start:])
            if matching := [p for p in found if f"/{p}".rpartition("/")[0].endswith(tail)]:
                return _closest(matching, name, folder)
            if part in self._folder_names and start == len(parts) - 1:
                break
        return []

    def _stem(self, path: str) -> str:
        name = path.rpartition("/")[2]
        return (name.rpartition(".")[0] if self.has_suffix(name) else name).strip()


def _closest(paths: list[str], name: str, folder: str) -> list[str]:
    """Prefer the very name, suffix and spaces included, and then the table's own folder."""
    bare = name.rpartition("/")[2]
    paths = [path for path in paths if path.rpartition("/")[2] == bare] or paths
    return [path for path in paths if path.startswith(f"{folder}/")] or paths


def _split_of_folders(path: str) -> str:
    return _split_of_folder(path.rpartition("/")[0])


@lru_cache(maxsize=4096)
def _split_of_folder(folder: str) -> str:
    """Return the split of the first folder with a split's name, which a class can have too."""
    return next(filter(None, (split_folders([part]).get(part) for part in folder.split("/"))), "")


# Finding the tables that name a data set's files, by what they hold.

NAME_COLUMNS = (*FILE_COLUMNS, "fname", "audio", "audio_path", "image", "image_path", "youtube_id")
TABLES_FOR_THE_DATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
UPLOAD_PREFIX = re.compile(r"^.*?\b[0-9a-f]{8}-(?=[^/]+$)")
MAX_ALIKE = 40
PROBED = 5
ROWS_SAMPLED = 500
TABLE_WORDS = re.compile(r"meta|label|annot|class|caption|list|info|train|val|dev|test")


@dataclass
class FileTable:
    """A table, with the file that each of its rows names."""

    table: Table
    file_column: str
    split: str
    """What the table's own name says."""
    rows: list[tuple[str, Cells]]
    """The path of each file that was found, with its row."""
    lost: list[str]
    """The names that no file was found for."""
    joined: dict[str, File] = field(default_factory=dict)
    """The columns that come from other lists, joined by a number, and those lists."""

    @property
    def where(self) -> str:
        return self.table.file.where


def find_tables(
    candidates: Sequence[File],
    index: FileIndex,
    reading: Reading,
    is_named: bool = False,
    source: str = "",
) -> list[FileTable]:
    """Return the tables that name files of the index. With `is_named`, the user has chosen them.

    `source` is the value of the flag that these files come from.
    """
    read: dict[str, Table] = {}
    found: dict[str, FileTable] = {}

    def try_table(file: File) -> bool:
        if file.where not in read and (table := _read(file, index, reading, is_named)):
            if is_audit_table(table.columns):
                table = _audit_rows(table, source, reading)
            read[file.where] = table
            if matched := _match(table, index, reading, is_named):
                found[file.where] = matched
        return file.where in found and found[file.where].table.has_header

    for group in _groups(candidates):
        # A corpus may have a transcript for each recording, which a few can speak for.
        is_large = len(group) > MAX_ALIKE
        if is_large and not any([try_table(file) for file in group[:: 1 + len(group) // PROBED]]):
            for file in group:
                found.pop(file.where, None)
            group = [f for f in group if TABLE_WORDS.search(PurePosixPath(f.name).stem.lower())]
            group = group if len(group) <= MAX_ALIKE else []
        for file in group:
            try_table(file)
    tables = [found[file.where] for file in candidates if file.where in found]
    for table in tables:
        _join(table, [other for where, other in read.items() if where not in found])
    return tables


def _audit_rows(table: Table, source: str, reading: Reading) -> Table:
    """Return one source's part of `audit`'s table, whose columns stand for those of the flags."""
    reading.report.used |= {"file_column", "label_column", "split_column"}
    rows = rows_of_source(table.rows, source, reading)
    group_column = Header(reading.options.group_column or "group")
    for row in rows:
        row["name"] = row["name"].removeprefix(f"{source}: ")
        if "group" in row:
            row[group_column] = row["group"]
    return replace(table, rows=rows)


def _groups(files: Sequence[File]) -> list[list[File]]:
    groups: dict[tuple[int, str], list[File]] = defaultdict(list)
    for file in files:
        groups[file.name.count("/"), file.suffix].append(file)
    return list(groups.values())


def _read(file: File, index: FileIndex, reading: Reading, is_named: bool) -> Table | None:
    """Read a table. One that cannot be read matters only if it seems to be about these files."""
    is_result = Path(file.where).resolve() in reading.results
    readable = local_file(Path(file.where), file.name) if is_result else file
    try:
        table = read_any_table(readable, reading.options, index.is_file_name)
    except UserError:
        if is_named or _is_metadata(file) or _mentions_files(readable, index):
            raise
        return None
    if not is_named and _is_prediction(table):
        return None
    if is_result and (is_named or _match(table, index, reading, False)):
        file.read()  # which refuses to replace the data
    return table


def _is_metadata(file: File) -> bool:
    return PurePosixPath(file.name).name.lower() in TABLES_FOR_THE_DATA


def _mentions_files(file: File, index: FileIndex) -> bool:
    if file.suffix not in (".csv", ".tsv", ".jsonl"):
        return False
    with suppress(Unreadable):
        cells = re.split(r'[,;|\t\r\n"]', file.read()[:20_000].decode(errors="ignore"))
        return sum(not cell.isdecimal() and index.is_file_name(cell) for cell in cells if cell) > 1
    return False


def _is_prediction(table: Table) -> bool:
    """Whether a table holds a model's output, or a competition's example of it, and no labels."""
    columns = list(table.rows[0]) if table.rows else []
    name = table.file.name.lower()
    is_ours = (
        columns[:2] == ["query", "rank"]
        or "caption_predicted" in columns
        or (columns in (["name"], ["name", "start", "end"]) and not split_of_path(name))
        or columns == ["name", "start", "end", "label", "confidence"]
        or (columns[:1] == ["name"] and columns[-1] == "anomaly_score")
        or (tuple(columns[:4]) == SUGGEST_COLUMNS and not any(table.values("label")))
        or (
            columns[:2] == ["name", "label"]
            and len(columns) > 3
            and all(c[:2] == "p_" or c in ("confidence", "unknown") for c in columns[2:])
        )
    )
    return is_ours or "submission" in name.rpartition("/")[2]


def _match(table: Table, index: FileIndex, reading: Reading, is_named: bool) -> FileTable | None:
    folder = normalise_path(table.file.name).rpartition("/")[0]
    split = split_of_path(table.file.name)
    named = column_key(reading.options.file_column or "")
    columns = table.columns

    def paths_of(row: Cells, column: str) -> list[str]:
        row_split = split_of_word(row.get("split", "")) or split
        for name in _spellings(row, column):
            # A class may be called `train`, and validation files may lie in the training folder.
            found = index.candidates(name, folder, row_split)
            if not found and row_split != "test" and not name.isdecimal():
                found = [p for p in index.candidates(name, folder) if split_of_path(p) != "test"]
            if found:
                return found
        return []

    def found_by(column: str) -> set[str]:
        sample = table.rows[:: 1 + len(table.rows) // ROWS_SAMPLED]
        if column not in (named, *NAME_COLUMNS, "id") and not any(
            paths_of(r, column) for r in sample
        ):
            return set()
        paths = {path for row in table.rows for path in paths_of(row, column)[:1]}
        cells = table.values(column)
        return paths if _is_convincing(cells, column, paths, index, named) else set()

    choices = [named] if named in columns and named else columns
    if is_audit_table(columns):
        choices = ["name"]
    found = {column: paths for column in choices if (paths := found_by(column))}
    if not found:
        if is_named or _is_metadata(table.file):
            _refuse_lost_paths(table, named, index)
        return None

    def rank(column: str) -> tuple[bool, int, bool]:
        has_suffix = any(map(index.has_suffix, table.values(column)[:ROWS_SAMPLED]))
        return column in NAME_COLUMNS or has_suffix, len(found[column]), column in NAME_COLUMNS

    column = max(found, key=rank)
    if column == named:
        reading.report.used.add("file_column")
    rows = []
    lost = []
    for row in table.rows:
        if meant := paths_of(row, column):
            rows.append((_the_one(meant, row, column, table), row))
        else:
            lost.append(row.get(column) or "(no name)")
    return FileTable(table, column, split, rows, list(dict.fromkeys(lost)))


def _is_convincing(
    cells: Sequence[str],
    column: str,
    paths: Collection[str],
    index: FileIndex,
    named: str,
) -> bool:
    """Whether a column names files, and does not just hold numbers that some are called."""
    if not paths:
        return False
    if column in (named, *NAME_COLUMNS) or any(map(index.has_suffix, cells[:ROWS_SAMPLED])):
        return True
    are_numbers = all(cell.isdecimal() for cell in cells if cell)
    beside = sum(index.folders[folder] for folder in {path.rpartition("/")[0] for path in paths})
    return 2 * len(paths) >= beside or (not are_numbers and 2 * len(paths) >= len(set(cells)) > 2)


def _refuse_lost_paths(table: Table, named: str, index: FileIndex) -> None:
    """Refuse a table that is meant for this data, where its names lead to no file."""
    for column in table.columns:
        first = next(filter(None, table.values(column)), "")
        if first and (column in (named, *FILE_COLUMNS) or index.has_suffix(first)):
            raise NoFiles(
                f"{table.file.where} names no file that exists, such as {first}. Give --data the "
                "folder of the files, and --table the table."
            )


class NoFiles(UserError):
    """A table names files, and none of them is there."""


def _the_one(paths: list[str], row: Cells, column: str, table: Table) -> str:
    """Choose among files of one name: by a folder that the row names too, or outside `test`."""
    if len(paths) > 1:
        paths = [path for path in paths if set(path.split("/")[:-1]) & set(row.values())] or paths
    if len(paths) > 1:
        paths = [
            path for path in paths if split_of_path(path.rpartition("/")[0] or "x") != "test"
        ] or paths
    if len(paths) > 1:
        raise UserError(
            f"{table.file.where} names {row[column]}, which could be any of {first_few(paths)}. "
            "Give its path from the table's folder."
        )
    return paths[0]


def _spellings(row: Cells, column: str) -> Iterator[str]:
    """Yield the table's own name, then those of an upload, or of a clip of a video."""
    yield (name := row.get(column, ""))
    if "%" in name or "-" in name or "?" in name:
        yield (name := unquote(name.rpartition("?d=")[2].partition("?")[0]))
        yield UPLOAD_PREFIX.sub("", name)
    if column in ("youtube_id", "ytid") and (video := row.get(column)):
        start = row.get("start_time", "")
        ends = [f"_{start}"]
        if start.isdecimal() and len(start) < 10:
            ends += [f"_{int(start) * 1000}_{int(start) * 1000 + 10_000}", f"_{int(start) * 1000}"]
        yield from (f"{lead}{video}{end}" for end in (*ends, "") for lead in ("", "Y"))
        yield row.get("audiocap_id", "")


def _join(table: FileTable, others: Sequence[Table]) -> None:
    """Add the lists of two columns that speak of the same rows by their number."""
    key = table.table.columns[0]
    numbers = set(table.table.values(key))
    if key == table.file_column or len(numbers) < len(table.table.rows):
        return
    for other in others:
        if len(other.columns) == 2 and set(other.values(other.columns[0])) == numbers:
            values = dict(zip(*map(other.values, other.columns), strict=True))
            name = Header(PurePosixPath(other.file.name).stem)
            column = other.columns[1] if other.has_header else name
            for _, row in table.rows:
                row.setdefault(column, values[row[key]])
            table.joined[column] = other.file
