"""Labels and splits as release 0.2 found them, so that the runs which it started can resume."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath
from posixpath import normpath

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.dialect import read_table
from common.data.files import File, normalise_path
from common.data.intake import or_default
from common.data.reading import Reading
from common.data.rows import SPLITS, Row, Splits, file_columns
from common.data.tables import NoSuchColumn, find_column

METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
LABELS_NAMES = ("labels.csv", "labels.tsv")


def _tables(
    files: Sequence[File], file_keys: Sequence[str]
) -> list[tuple[File, list[dict[str, str]]]]:
    """Read the metadata tables or, without any, those of labels that have a column of files."""

    def named(names: Sequence[str]) -> list[File]:
        return [file for file in files if PurePosixPath(file.name).name.lower() in names]

    def rows_of(table: File) -> list[dict[str, str]]:
        return read_table(table.content(), table.where, file_keys)

    tables = [(table, rows_of(table)) for table in named(METADATA_NAMES)]
    if tables:
        return tables
    for table in named(LABELS_NAMES):
        with suppress(NoSuchColumn):
            tables.append((table, rows_of(table)))
    return tables


def with_metadata(
    wanted: list[File], files: list[File], reading: Reading | None = None
) -> list[Row]:
    """Pair each file with its row of the metadata table above it."""
    columns: dict[str, dict[str, str]] = {}
    present = {normalise_path(file.name) for file in wanted}
    file_keys = file_columns(reading=reading)
    tables = [] if wanted == files else _tables(files, file_keys)
    for table, rows in tables:
        or_default(reading).ignored.pop(table.where, None)
        lost = []
        for row in rows:
            listed = row[find_column(row, file_keys) or ""]
            name = normpath(
                PurePosixPath(normalise_path(table.name)).parent / normalise_path(listed)
            )
            if name not in present:
                lost.append(listed)
            elif columns.setdefault(name, row) != row:
                raise UserError(f"{table.where} has two different rows for {listed}. Remove one.")
        if lost and len(lost) == len(rows):
            raise UserError(
                f"{table.where} names no file that exists, such as {lost[0]}. Its paths must be "
                "relative to its own folder."
            )
        if lost:
            notice(f"Warning: {len(lost):,} rows of {table.where} have no file: {first_few(lost)}.")
    if tables and (
        bare := [file.name for file in wanted if normalise_path(file.name) not in columns]
    ):
        notice(
            f"Warning: {len(bare):,} files have no row in {tables[0][0].where}: {first_few(bare)}."
        )
    places = {name: place for place, name in enumerate(columns)}
    found = []
    for file in wanted:
        name = normalise_path(file.name)
        row = columns.get(name, {})
        listed = row.get(find_column(row, file_keys) or "", "")
        found.append(Row(file, row, place=places.get(name, len(places)), name_in_table=listed))
    return found


def into_splits(rows: list[Row], source: str) -> Splits:
    """Sort rows into splits where the top folders are named so, and find each row's folder."""
    tops = _top_folders(rows)
    if not any(top.lower() in SPLITS for top in tops):
        return {"train": _in_folders(rows)}
    if strays := sorted({top or "files at the top" for top in tops if top.lower() not in SPLITS}):
        raise UserError(
            f"{source} has split folders, and beside them {first_few(strays)}. Move those into a "
            f"split, or point to one split's folder."
        )
    splits: Splits = {}
    for row, top in zip(rows, tops, strict=True):
        splits.setdefault(SPLITS[top.lower()], []).append(row)
    return {name: _in_folders(part) for name, part in splits.items()}


def _in_folders(rows: list[Row]) -> list[Row]:
    tops = _top_folders(rows)
    return [replace(row, folder=top) for row, top in zip(rows, tops, strict=True)]


def _top_folders(rows: list[Row]) -> list[str]:
    """Return each row's first folder below those that all rows share."""
    folders = [normalise_path(row.file.name).split("/")[:-1] for row in rows]
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))))
    return [folder[shared] if len(folder) > shared else "" for folder in folders]
