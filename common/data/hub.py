"""Data that is already in Hugging Face's forms: Parquet, a saved dataset, or a Hub id."""

import errno
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from huggingface_hub import constants, dataset_info, snapshot_download

from common.core.console import has_terminal
from common.core.errors import UserError, first_few, first_line
from common.data.cache import CACHE_REMEDY, cache_folder
from common.data.files import File, Unreadable, list_files, local_file
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS, SPLITS, Kind, Row, Splits, file_columns, split_in_path
from common.data.tables import Header, as_text, find_column

LONGEST_LIST = 1000
"""A column of longer lists holds features, not labels or captions, and is not read."""


def is_saved_dataset(path: Path) -> bool:
    has_splits = (path / "dataset_dict.json").is_file()
    return has_splits or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def read_saved(path: Path, kind: Kind, reading: Reading | None = None) -> Splits:
    failure = f"{path} is not a whole saved dataset. Save it again."
    loaded = _load(lambda: datasets.load_from_disk(str(path)), failure)
    return _splits(loaded, kind, str(path), path, _stamp(list_files(path, reading)), reading)


def read_parquet(
    files: Sequence[File], kind: Kind, source: str, reading: Reading | None = None
) -> Splits:
    """Read Parquet files, and sort them into splits by the words in their paths, like the Hub."""
    groups: dict[str, list[str]] = {}
    for file in files:
        groups.setdefault(split_in_path(file.name) or "train", []).append(file.where)
    stamp = _stamp(files)
    builder = partial(
        datasets.Dataset.from_parquet, cache_dir=str(cache_folder() / f"parquet-{stamp}")
    )
    failure = f"{source} cannot be read as Parquet. Write it again."
    loaded = {name: _load(partial(builder, paths), failure) for name, paths in groups.items()}
    return _splits(loaded, kind, source, Path(files[0].where).parent, stamp, reading)


def read_hub(name: str, kind: Kind, missing: str, reading: Reading | None = None) -> Splits | Path:
    """Load a Hub dataset.

    One of loose files comes back as a folder, since `datasets` drops some.
    """
    failure = f"{missing} Nor could it be loaded as a Hub dataset."
    try:  # one quick question, since a mistyped path looks like a Hub id and retries take a minute
        files = [file.rfilename for file in dataset_info(name, timeout=10).siblings or []]
    except Exception as error:
        try:
            return _downloaded_before(name, kind, reading)
        except Exception:
            raise UserError(f"{failure} ({first_line(error)})") from None
    if _are_loose(files, kind):
        return Path(_load(lambda: snapshot_download(name, repo_type="dataset"), failure))
    return _splits(
        _load(lambda: datasets.load_dataset(name), failure), kind, name, Path(), "", reading
    )


def _are_loose(names: Sequence[str], kind: Kind) -> bool:
    suffixes = {Path(name).suffix.lower() for name in names}
    return ".parquet" not in suffixes and bool(suffixes & set(kind.suffixes))


def _downloaded_before(name: str, kind: Kind, reading: Reading | None) -> Splits | Path:
    with suppress(OSError):
        folder = Path(snapshot_download(name, repo_type="dataset", local_files_only=True))
        if _are_loose([file.name for file in list_files(folder)], kind):
            return folder
    was_offline = constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    try:
        return _splits(datasets.load_dataset(name), kind, name, Path(), "", reading)
    finally:
        constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE = was_offline


def _load(load: Callable[[], Any], failure: str) -> Any:
    was_on = not datasets.are_progress_bars_disabled()
    if not has_terminal():
        datasets.disable_progress_bars()
    try:
        return load()
    except Exception as error:  # `datasets` lets through those of Arrow, HTTP and the file system
        cause = error.__cause__ or error
        if _is_of_the_cache(cause):
            raise UserError(
                f"Cannot write the cache: {first_line(cause)}. {CACHE_REMEDY} Downloads follow "
                f"HF_HOME."
            ) from None
        raise UserError(f"{failure} ({first_line(cause)})") from None
    finally:
        if was_on:
            datasets.enable_progress_bars()


def _is_of_the_cache(error: BaseException) -> bool:
    """Whether an error comes from where `datasets` writes, and says nothing about the data."""
    if not isinstance(error, OSError):
        return False
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "disk space" in str(error)
    folders = (cache_folder(), Path(constants.HF_HOME))
    path = Path(str(error.filename))
    is_inside = any(path.is_relative_to(f) or f.is_relative_to(path) for f in folders)
    return is_full or (is_inside and not isinstance(error, FileNotFoundError))


def _stamp(files: Sequence[File]) -> str:
    return sha256(repr([file.stamp for file in files]).encode()).hexdigest()[:24]


def _splits(
    loaded: Any, kind: Kind, source: str, base: Path, stamp: str, reading: Reading | None
) -> Splits:
    splits: Splits = {}
    for name, dataset in (loaded if isinstance(loaded, dict) else {"train": loaded}).items():
        split = SPLITS.get(re.split(r"[^a-z]", name.lower())[0], name)
        if rows := _rows(dataset, kind, source, base, f"{stamp}:{dataset._fingerprint}", reading):
            splits.setdefault(split, []).extend(rows)
    if not splits:
        raise UserError(f"{source} has no rows.")
    return splits


def _rows(
    dataset: Any, kind: Kind, source: str, base: Path, stamp: str, reading: Reading | None
) -> list[Row]:
    """Read through Arrow, which leaves the files encoded: `datasets` would want torchcodec."""
    table = dataset.data.table
    names: dict[str, str] = {Header(name): name for name in table.column_names}
    embedded = [
        key
        for key, name in names.items()
        if pa.types.is_struct(of := table.schema.field(name).type) and "bytes" in of.names
    ]
    key = find_column(embedded, (kind.name, *embedded)) or find_column(
        names, file_columns((kind.name, *FILE_COLUMNS), reading)
    )
    column = table[names[key]] if key else None
    if column is None or not (key in embedded or _is_text(column.type)):
        raise UserError(
            f"{source} has no column of {kind.name} files or their paths, only "
            f"{first_few(table.column_names, 10)}. Store them as datasets.{kind.name.title()}()."
        )

    cells = {}
    for other, name in names.items():
        of = table.schema.field(name).type
        feature = dataset.features[name]
        if pa.types.is_list(of) or pa.types.is_large_list(of) or pa.types.is_fixed_size_list(of):
            of, feature = of.value_type, getattr(feature, "feature", feature)
            if len(table) and len(table[name][0].as_py() or ()) > LONGEST_LIST:
                continue
        if _is_text(of) or pa.types.is_primitive(of) or pa.types.is_dictionary(of):
            classes = getattr(feature, "names", None)
            cells[other] = [_text(value, classes) for value in table[name].to_pylist()]

    rows = []
    for index, cell in enumerate(column):
        has_path = key in embedded and cell.is_valid and "path" in column.type.names
        path = cell["path"].as_py() if has_path else None if key in embedded else cell.as_py()
        if path and not (key in embedded and cell["bytes"].is_valid):
            file = local_file(base / path, path, reading)
        else:
            where = f"{source}, row {index}" + (f" ({path})" if path else "")
            file = File(path or str(index), where, f"{stamp}:{index}", partial(_bytes, cell))
        columns = {other: values[index] for other, values in cells.items()}
        listed = columns.get(find_column(columns, file_columns(reading=reading)) or "", "")
        folder = columns.get("label", "")  # the Hub's name for the folder
        rows.append(Row(file, columns, folder, name_in_table=listed))
    return rows


def _is_text(of: pa.DataType) -> bool:
    return pa.types.is_string(of) or pa.types.is_large_string(of)


def _text(value: Any, classes: Sequence[str] | None) -> str:
    if isinstance(value, list):
        return as_text([_text(item, classes) if classes else item for item in value])
    if value is None or (classes and value < 0):
        return ""
    return classes[value] if classes else str(value)


def _bytes(cell: pa.Scalar) -> bytes:
    content = cell.as_py()
    if not content or not content["bytes"]:
        raise Unreadable("is empty")
    return content["bytes"]
