"""From what `--data` names to rows: a file each, with whatever is known about it."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from posixpath import normpath
from typing import TypeVar

from common.core.config import Config
from common.core.console import notice
from common.core.errors import UserError, first_few, suggest
from common.core.storage import expand_home
from common.data import hub
from common.data.files import File, list_files, normalise_path
from common.data.intake import or_default
from common.data.reading import Reading
from common.data.rows import SPLITS, Kind, Row, Splits, file_columns
from common.data.tables import NoSuchColumn, column_key, find_column, read_table

Part = TypeVar("Part")

METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
LABELS_NAMES = ("labels.csv", "labels.tsv")


@dataclass(frozen=True)
class Source:
    """What `--data` names, opened: either loose files, or the rows of a Hugging Face dataset."""

    name: str
    path: Path
    files: list[File] = field(default_factory=list)
    """All files of a folder or zip, or the one file that was named."""
    dataset: Splits | None = None
    """The rows of Parquet files, a saved dataset or a Hub dataset."""


def open_source(name: str, kind: Kind, reading: Reading | None = None) -> Source:
    """Decide what form of data `name` is, and open it. Nothing else makes that decision."""
    path = expand_home(name)
    if not path.exists():
        if not (kind.is_on_hub and _may_be_hub_id(name)):
            raise UserError(missing_path_message(name))
        found = hub.read_hub(name, kind, missing_path_message(name), reading)
        if not isinstance(found, Path):
            return Source(name, path, dataset=found)
        path = found
    if kind.is_on_hub and hub.is_saved_dataset(path):
        return Source(name, path, dataset=hub.read_saved(path, kind, reading))
    files = list_files(path, reading)
    parquet = [file for file in files if file.suffix == ".parquet"]
    has_loose_files = any(file.suffix in kind.suffixes for file in files)
    if kind.is_on_hub and parquet and not has_loose_files and path.suffix.lower() != ".zip":
        return Source(name, path, files, hub.read_parquet(parquet, kind, name, reading))
    return Source(name, path, files)


def read_source(source: str, kind: Kind, reading: Reading | None = None) -> Splits:
    """Return the rows of each split. Data without splits is all `train`."""
    opened = open_source(source, kind, reading)
    if opened.dataset:
        return opened.dataset
    wanted = files_of_kind(opened.path, opened.files, kind, reading)
    return into_splits(with_metadata(wanted, opened.files, reading), source)


def missing_path_message(source: str) -> str:
    path = expand_home(source)
    near = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    return f"{source} does not exist.{suggest(path.name, near) or ' Check the path.'}"


def read_splits(
    config: Config, read: Callable[[str], Mapping[str, Part]], demo: Callable[[], Part]
) -> dict[str, Part]:
    """Find `train`, and any `val` and `test`. A flag goes before a split found in --data."""
    found = read(config.data) if config.data else {"train": demo()}
    parts = {"train": choose_split(found, "train", config.data or "")}
    for split, source in (("val", config.val_data), ("test", config.test_data)):
        if source:
            parts[split] = choose_split(read(source), split, source)
        elif split in found and len(found) > 1 and (split == "test" or config.val_fraction != 0):
            parts[split] = found[split]
    return parts


def all_rows(splits: Splits) -> list[Row]:
    """Join the rows of every split, in the order of the data's own table where it has one."""
    return [row for rows in splits.values() for row in sorted(rows, key=lambda row: row.place)]


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.columns if column))


def choose_column(
    columns: Sequence[str], flag: str, named: str | None, usual: Sequence[str]
) -> str | None:
    """Return the column that `flag` names, which must exist, else the first of the usual ones."""
    if named and column_key(named) not in columns:
        there = f"It has {first_few(columns, 10)}." if columns else "It has no metadata.csv."
        raise UserError(f"{flag} cannot be {named}: the data has no such column. {there}")
    return column_key(named) if named else find_column(columns, usual)


def choose_split(splits: Mapping[str, Part], wanted: str, source: str) -> Part:
    """Return the split of that name, or the only one."""
    if wanted in splits:
        return splits[wanted]
    if len(splits) == 1:
        return next(iter(splits.values()))
    raise UserError(
        f"{source} has no {wanted} split, only {first_few(list(splits))}. Point to one."
    )


def files_of_kind(
    path: Path, files: Sequence[File], kind: Kind, reading: Reading | None = None
) -> list[File]:
    """Pick the files of a kind by their suffixes. A file that is named on its own always counts."""
    if path.is_file() and path.suffix.lower() != ".zip":
        return list(files)
    wanted = [file for file in files if file.suffix in kind.suffixes]
    if not wanted:
        holds = f"only {first_few([file.name for file in files], 3)}" if files else "it is empty"
        raise UserError(
            f"{path} holds no {kind.name} files: {holds}. Give a folder or zip with files such as "
            f"{', '.join(list(kind.suffixes)[:3])}."
        )
    others = (file.where for file in files if file.suffix not in kind.suffixes)
    or_default(reading).ignored |= dict.fromkeys(others, f"files that are not {kind.name} files")
    return wanted


def _may_be_hub_id(source: str) -> bool:
    path = Path(source)
    is_file_name = re.fullmatch(r"\.[A-Za-z]\w{1,6}", path.suffix)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not (
        path.parent.exists() or is_file_name
    )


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


def each_source(sources: str | Sequence[str]) -> list[tuple[str, str]]:
    """Pair each value of a flag that may be repeated with what goes before its examples' names."""
    names = [sources] if isinstance(sources, str) else list(dict.fromkeys(sources))
    return [(name, f"{name}: " if len(names) > 1 else "") for name in names]
