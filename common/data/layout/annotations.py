"""Where a data set keeps what it says of its files: in tables near them, or beside each one."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from common.core.errors import UserError
from common.core.storage import expand_home
from common.data.files.archives import is_archive_name
from common.data.files.listing import File, local_file, normalise_path, opened_if_gzipped
from common.data.layout.file_tables import (
    MAX_ALIKE,
    TABLE_WORDS,
    FileIndex,
    FileTable,
    NoFiles,
    find_tables,
)
from common.data.layout.label_files import Track
from common.data.layout.pairs import read_pairs
from common.data.layout.segments import span_columns
from common.data.layout.table_labels import FileRecord, find_split_column, name_target, read_entries
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import Source
from common.data.splits.names import may_be_same_split, split_of_name
from common.data.tables.corrections import ORIGINAL, is_audit_table
from common.data.tables.dialect import decode_text, json_lines
from common.data.tables.formats import TABLE_SUFFIXES
from common.data.tables.tool_exports import Cells

TABLE_FOLDERS = re.compile(r"meta|annot|label|csv|list|split", re.IGNORECASE)


def read_tables(
    source: Source,
    files: Mapping[str, File],
    target: Target,
    reading: Reading,
    classes: Collection[str],
) -> tuple[dict[str, FileRecord], str]:
    """Return what tables say of each file, and the split of a folder whose table lies beside it."""
    suffixes = {file.suffix for file in files.values()} | set(source.suffixes)
    index = FileIndex(list(files.values()), suffixes)

    def entries_of(tables: list[FileTable], is_chosen: bool) -> dict[str, FileRecord]:
        tables = [t for t in tables if reading.checks_labels or is_chosen or not t.table.is_of_tool]
        takes_pairs = target.holds_out_classes and (is_chosen or not classes)
        pairs = read_pairs(tables, index, target, reading) if takes_pairs else {}
        return pairs or read_entries(tables, target, reading, classes, is_chosen)

    chosen = source.table or _named_table(source, reading)
    if chosen:
        is_main = "table" not in reading.report.used
        try:
            tables = find_tables([chosen], index, reading, is_named=True, source=source.name)
        except NoFiles:
            if is_main:
                raise
            tables = []
        if not source.table:
            tables = [
                rest
                for table in tables
                if (rest := _unclaimed(table, source, target, reading)).rows
            ]
        if tables or source.table:
            if not source.table:
                reading.report.used.add("table")
            return entries_of(tables, is_chosen=True), ""
    stems = {
        path.rpartition(".")[0]
        for path in files
        if PurePosixPath(path).suffix.lower() not in TABLE_SUFFIXES
    }
    candidates = [
        file
        for file in source.files
        if file.suffix in (*TABLE_SUFFIXES, ".xml")
        and normalise_path(file.name) not in files
        and normalise_path(file.name).rpartition(".")[0] not in stems
    ]
    if not source.path.is_file() or is_archive_name(source.path.name):
        entries = entries_of(find_tables(candidates, index, reading), is_chosen=False)
        if entries or classes or not source.path.is_dir() or not target.is_needed:
            return entries, ""
        return _read_tables_beside(source.path, files, suffixes, target, reading)
    return {}, ""


def _unclaimed(table: FileTable, source: Source, target: Target, reading: Reading) -> FileTable:
    """Leave out the rows that have found their file in an earlier source.

    Test data often has the same names as the training data, and must not get its labels, unless
    the table's split column holds that row out.
    """
    if ORIGINAL in table.table.columns and is_audit_table(table.table.columns):
        return table  # whose rows say which source they are of
    sources: dict[str, Path] = reading.once("owners of --table's rows", dict)
    cells = [row for _, row in table.rows]
    column, meanings = find_split_column(cells, table.joined, target, reading)
    rows = [
        (path, row)
        for path, row in table.rows
        if sources.setdefault(row.get(table.file_column, ""), source.path) == source.path
        or meanings.get(row.get(column, ""), "") not in ("", "train")
    ]
    return replace(table, rows=rows, lost=[name for name in table.lost if name not in sources])


def _named_table(source: Source, reading: Reading) -> File | None:
    if not reading.options.table or reading.report.has_corrections:
        return None
    path = expand_home(reading.options.table)
    for file in source.files:  # its path may also be given from the data, even inside an archive
        if (not path.exists() and file.name == reading.options.table) or Path(file.where) == path:
            return file
    if not path.is_file():
        raise UserError(f"--table {path} does not exist. Check the path.")
    return opened_if_gzipped(local_file(path, path.name, reading.results))


def _read_tables_beside(
    path: Path,
    files: Mapping[str, File],
    suffixes: Collection[str],
    target: Target,
    reading: Reading,
) -> tuple[dict[str, FileRecord], str]:
    """Look next to the folder, for a table whose name ties it to that folder, as Clotho's does."""
    folder = path.absolute() if path.name not in ("", "..") else path.resolve()
    index = FileIndex(list(files.values()), suffixes, below=folder.name)
    nearby = [p for p in folder.parent.glob("[!.]*") if p != folder]
    nearby += [p for f in nearby if TABLE_FOLDERS.match(f.name) for p in f.glob("[!.]*")]
    candidates = [
        local_file(p, p.relative_to(folder.parent).as_posix(), reading.results)
        for p in sorted(nearby)
        if p.suffix.lower() in TABLE_SUFFIXES and p.is_file()
    ]
    own_split = split_of_name(folder.name)
    tables = []
    for file in candidates[:MAX_ALIKE]:
        with suppress(UserError if Path(file.where).resolve() not in reading.results else NoFiles):
            tables += find_tables([file], index, reading)
    kept = []
    for table in tables:
        has_its_split = bool(own_split) and table.split == own_split
        names = [row[table.file_column] for _, row in table.rows]
        covers = 2 * len(set(names)) >= len(files) and not all(name.isdecimal() for name in names)
        fits = covers and may_be_same_split(own_split, table.split)
        if has_its_split:
            kept.append(table)
        elif fits and _is_named_after(table.table.file.name, folder.name):
            kept.append(replace(table, lost=[]))
        elif fits and reading.is_training:
            reading.report.doubts.append(
                f"{path} has no labels. {table.where} names its files, but lies outside it. If "
                f"that holds the labels, give it:{reading.advice('--table', table.where)}"
            )
    entries = read_entries(kept, target, reading, (), False)
    inside = {path.removeprefix(f"{folder.name}/"): entry for path, entry in entries.items()}
    return inside, own_split if entries else ""


def _is_named_after(table: str, folder: str) -> bool:
    """Whether a table's name is the folder's, with at most words such as `labels` beside it."""
    table_words, folder_words = (
        set(re.findall(r"[^\W_]+", name.lower())) for name in (PurePosixPath(table).stem, folder)
    )
    return folder_words <= table_words and all(map(TABLE_WORDS.match, table_words - folder_words))


def add_sidecars(
    source: Source,
    files: Mapping[str, File],
    entries: dict[str, FileRecord],
    target: Target,
    reading: Reading,
    classes: Collection[str],
) -> None:
    """Read what lies beside a file under its name, as in WebDataset: `.cls`, `.json` and `.txt`."""
    if entries:
        return
    wanted = {".cls": "label"} | ({".txt": "caption"} if target.noun == "caption" else {})
    if not classes:
        wanted[".json"] = ""
    by_stem = {path.rpartition(".")[0]: path for path in files}
    found: dict[str, Cells] = defaultdict(dict)
    for file in source.files:
        path = by_stem.get(normalise_path(file.name).rpartition(".")[0])
        if path and file.suffix in wanted and files[path] is not file:
            text = decode_text(file.content(), file.where, reading)
            if column := wanted[file.suffix]:
                found[path][column] = text.strip()
            elif text.strip():
                with suppress(UserError):
                    found[path] |= json_lines(" ".join(text.splitlines()), file.where)[0]
            reading.report.ignored.pop(file.where, None)
    if found:
        name_target(
            list(found.values()), [], target, reading, classes, "the files beside each example"
        )
    for path, cells in found.items():
        entries[path] = FileRecord(len(entries), "", cells, "")


def add_tracks(
    tracks: Mapping[str, Track], entries: dict[str, FileRecord], target: Target, reading: Reading
) -> None:
    """Give each recording the segments of its track."""
    if not (rows := [row for track in tracks.values() for row in track.rows]):
        return
    taken = span_columns(list(rows[0]))
    is_found = name_target(rows, taken, target, reading, (), "the tables of segments")
    if not is_found and reading.checks_labels and reading.report.doubts:
        raise UserError(reading.report.doubts[0])  # or the folders would be taken for labels
    for path, track in tracks.items():
        first, *others = track.rows or [dict.fromkeys(rows[0], "")]
        entry = entries.setdefault(path, FileRecord(len(entries), "", {}, track.files[0].where))
        entry.cells = entry.cells | first
        entry.more_cells = others
