"""From what `--data` names to rows: a file each, with whatever is known about it."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from posixpath import normpath
from typing import TypeVar

from common.core.config import Config
from common.core.console import notice
from common.core.errors import UserError, some, suggest
from common.core.storage import expanded
from common.data import hub
from common.data.files import File, canonical, list_files
from common.data.intake import intake
from common.data.rows import SPLITS, Kind, Row, Splits, file_columns
from common.data.tables import NoSuchColumn, column_key, find_column, read_table

Part = TypeVar("Part")

METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
LABELS_NAMES = ("labels.csv", "labels.tsv")


def read_source(source: str, kind: Kind) -> Splits:
    """The rows of each split. Data without splits is all `train`."""
    path = expanded(source)
    if not path.exists():
        if not _may_be_hub_id(source):
            raise UserError(missing(source))
        found = hub.read_hub(source, kind, missing(source))
        if not isinstance(found, Path):
            return found
        path = found
    if hub.is_saved_dataset(path):
        return hub.read_saved(path, kind)
    files = list_files(path)
    parquet = [file for file in files if file.suffix == ".parquet"]
    if (
        parquet
        and path.suffix.lower() != ".zip"
        and not any(f.suffix in kind.suffixes for f in files)
    ):
        return hub.read_parquet(parquet, kind, source)
    wanted = files_of_kind(path, files, kind)
    return into_splits(with_metadata(wanted, files), source)


def missing(source: str) -> str:
    path = expanded(source)
    near = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    return f"{source} does not exist.{suggest(path.name, near) or ' Check the path.'}"


def read_splits(
    config: Config, read: Callable[[str], Mapping[str, Part]], demo: Callable[[], Part]
) -> dict[str, Part]:
    """`train`, and any `val` and `test`. A flag goes before a split found in --data."""
    found = read(config.data) if config.data else {"train": demo()}
    parts = {"train": choose_split(found, "train", config.data or "")}
    for split, source in (("val", config.val_data), ("test", config.test_data)):
        if source:
            parts[split] = choose_split(read(source), split, source)
        elif split in found and len(found) > 1 and (split == "test" or config.val_fraction != 0):
            parts[split] = found[split]
    return parts


def all_rows(splits: Splits) -> list[Row]:
    """The rows of every split, in the order of the data's own table where it has one."""
    return [row for rows in splits.values() for row in sorted(rows, key=lambda row: row.place)]


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.columns if column))


def choose_column(
    columns: Sequence[str], flag: str, named: str | None, usual: Sequence[str]
) -> str | None:
    """The column that `flag` names, which must exist, else the first of the usual ones."""
    if named and column_key(named) not in columns:
        there = f"It has {some(columns, 10)}." if columns else "It has no metadata.csv."
        raise UserError(f"{flag} cannot be {named}: the data has no such column. {there}")
    return column_key(named) if named else find_column(columns, usual)


def choose_split(splits: Mapping[str, Part], wanted: str, source: str) -> Part:
    """The split of that name, or the only one."""
    if wanted in splits:
        return splits[wanted]
    if len(splits) == 1:
        return next(iter(splits.values()))
    raise UserError(f"{source} has no {wanted} split, only {some(list(splits))}. Point to one.")


def files_of_kind(path: Path, files: Sequence[File], kind: Kind) -> list[File]:
    """A file named on its own counts whatever its suffix: decoding will tell."""
    if path.is_file() and path.suffix.lower() != ".zip":
        return list(files)
    wanted = [file for file in files if file.suffix in kind.suffixes]
    if not wanted:
        holds = f"only {some([file.name for file in files], 3)}" if files else "it is empty"
        raise UserError(
            f"{path} holds no {kind.name} files: {holds}. Give a folder or zip with files such as "
            f"{', '.join(list(kind.suffixes)[:3])}."
        )
    others = (file.where for file in files if file.suffix not in kind.suffixes)
    intake().ignored |= dict.fromkeys(others, f"files that are not {kind.name} files")
    return wanted


def _may_be_hub_id(source: str) -> bool:
    path = Path(source)
    is_file_name = re.fullmatch(r"\.[A-Za-z]\w{1,6}", path.suffix)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not (
        path.parent.exists() or is_file_name
    )


def _tables(files: Sequence[File]) -> list[tuple[File, list[dict[str, str]]]]:
    """The metadata tables or, without any, those tables of labels that have a column of files."""

    def named(names: Sequence[str]) -> list[File]:
        return [file for file in files if PurePosixPath(file.name).name.lower() in names]

    def rows_of(table: File) -> list[dict[str, str]]:
        return read_table(table.content(), table.where, file_columns())

    tables = [(table, rows_of(table)) for table in named(METADATA_NAMES)]
    for table in [] if tables else named(LABELS_NAMES):
        with suppress(NoSuchColumn):
            tables.append((table, rows_of(table)))
    return tables


def with_metadata(wanted: list[File], files: list[File]) -> list[Row]:
    """Each file with its row of the metadata table above it."""
    columns: dict[str, dict[str, str]] = {}
    present = {canonical(file.name) for file in wanted}
    tables = [] if wanted == files else _tables(files)
    for table, rows in tables:
        intake().ignored.pop(table.where, None)
        lost = []
        for row in rows:
            listed = row[find_column(row, file_columns()) or ""]
            name = normpath(PurePosixPath(canonical(table.name)).parent / canonical(listed))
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
            notice(f"Warning: {len(lost):,} rows of {table.where} have no file: {some(lost)}.")
    if tables and (bare := [file.name for file in wanted if canonical(file.name) not in columns]):
        notice(f"Warning: {len(bare):,} files have no row in {tables[0][0].where}: {some(bare)}.")
    places = {name: place for place, name in enumerate(columns)}
    return [
        Row(file, columns.get(name, {}), place=places.get(name, len(places)))
        for file in wanted
        for name in [canonical(file.name)]
    ]


def into_splits(rows: list[Row], source: str) -> Splits:
    """Sort rows into splits where the top folders are named so, and find each row's folder."""
    tops = _top_folders(rows)
    if not any(top.lower() in SPLITS for top in tops):
        return {"train": _in_folders(rows)}
    if strays := sorted({top or "files at the top" for top in tops if top.lower() not in SPLITS}):
        raise UserError(
            f"{source} has split folders, and beside them {some(strays)}. Move those into a split, "
            "or point to one split's folder."
        )
    splits: Splits = {}
    for row, top in zip(rows, tops, strict=True):
        splits.setdefault(SPLITS[top.lower()], []).append(row)
    return {name: _in_folders(part) for name, part in splits.items()}


def _in_folders(rows: list[Row]) -> list[Row]:
    tops = _top_folders(rows)
    return [replace(row, folder=top) for row, top in zip(rows, tops, strict=True)]


def _top_folders(rows: list[Row]) -> list[str]:
    """Each row's first folder below those that all rows share."""
    folders = [canonical(row.file.name).split("/")[:-1] for row in rows]
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))))
    return [folder[shared] if len(folder) > shared else "" for folder in folders]
