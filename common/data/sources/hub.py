"""Data that is already in Hugging Face's forms: Parquet, a saved dataset, or a Hub id."""

import errno
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from posixpath import commonpath
from typing import Any

import huggingface_hub
import pyarrow as pa
from huggingface_hub import constants

from common.core.cache_folder import CACHE_REMEDY, cache_folder, use
from common.core.errors import UserError, first_few, first_line
from common.core.progress import has_terminal
from common.data.cells import Header, column_key, find_column
from common.data.files.archives import is_archive_name
from common.data.files.listing import File, Unreadable, list_files, local_file
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS, SPLITS, Kind, Row, Splits, file_columns, split_in_path
from common.data.splits.names import split_of_word
from common.data.tables.arrow import check_parquet_size, class_names, is_text, text_columns

ACCESS = "Accept its terms on its page, and log in with `hf auth login`."


def is_saved_dataset(path: Path) -> bool:
    """Whether a folder is what a Hugging Face dataset's `save_to_disk` writes."""
    has_splits = (path / "dataset_dict.json").is_file()
    return has_splits or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def read_saved(path: Path, kind: Kind, reading: Reading) -> Splits:
    """Read the splits of a saved Hugging Face dataset."""
    import datasets

    failure = f"{path} is not a whole saved dataset. Save it again."
    loaded = _load(lambda: datasets.load_from_disk(str(path)), failure)
    return _splits(loaded, kind, str(path), path, _stamp(list_files(path, reading)), reading)


def read_parquet(files: Sequence[File], kind: Kind, source: str, reading: Reading) -> Splits:
    """Read Parquet files, and sort them into splits by the words in their paths, like the Hub."""
    import datasets

    groups: dict[str, list[str]] = {}
    for file in files:
        groups.setdefault(split_in_path(file.name) or "train", []).append(file.where)
    stamp = _stamp(files)
    for file in files:
        check_parquet_size(file.where, file.where, ", or read it with --stream")
    folder = use(cache_folder() / f"parquet-{stamp}")
    builder = partial(datasets.Dataset.from_parquet, cache_dir=str(folder))
    failure = f"{source} cannot be read as Parquet. Write it again."
    loaded = {name: _load(partial(builder, paths), failure) for name, paths in groups.items()}
    return _splits(loaded, kind, source, Path(files[0].where).parent, stamp, reading)


def read_hub(name: str, kind: Kind, missing: str, reading: Reading) -> Splits | Path:
    """Load `ID` or `ID@REVISION`. Loose files and archives come back as a folder.

    `datasets` would drop some loose files, and would want torchcodec for zipped audio.
    """
    import datasets

    repository, _, revision = name.partition("@")
    choice: dict[str, Any] = {"revision": revision or None}
    try:  # one quick question, since a mistyped path looks like a Hub id and retries take a minute
        info = huggingface_hub.dataset_info(repository, timeout=10, **choice)
    except Exception as error:
        try:
            return _downloaded_before(name, kind, reading)
        except Exception:
            raise _not_found(name, missing, error) from None
    failure = f"The Hub data set {name} cannot be loaded."
    if info.gated:
        failure = f"{name} is gated, or cannot be loaded. {ACCESS}"
    names = [file.rfilename for file in info.siblings or []]
    card: Any = info.card_data or {}
    configs = {str(c.get("config_name")): c for c in card.get("configs") or []}
    config = reading.options.data_config
    if config and config not in configs and not any(n.startswith(f"{config}/") for n in names):
        there = f"It has {first_few(list(configs), 20)}." if configs else "It has none."
        raise UserError(f"--data-config cannot be {config}: {name} has none so named. {there}")
    has_default = any(c.get("default") or key == "default" for key, c in configs.items())
    if not config and len(configs) > 1 and not has_default:
        lines = "".join(reading.advice("--data-config", key) for key in list(configs)[:20])
        raise UserError(f"{name} has {len(configs)} configurations. Choose one:{lines}")
    reading.report.used.add("data_config")
    if not _are_loose(names, kind):
        loaded = _load(lambda: datasets.load_dataset(repository, config, **choice), failure)
        return _splits(loaded, kind, name, Path(), "", reading)
    inside = _folder_of(config, configs.get(config or "", {}), names)
    wanted = [f"{inside}/*"] if inside else None
    download = partial(
        huggingface_hub.snapshot_download, repository, repo_type="dataset", allow_patterns=wanted
    )
    return Path(_load(partial(download, **choice), failure), inside)


def _not_found(name: str, missing: str, error: Exception) -> UserError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return UserError(f"{name} is a gated data set. {ACCESS}")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"The Hub data set {name} has no such revision. Check what follows the @.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return UserError(
            f"{missing} The Hub has no such data set either, or it is private: then log in with "
            "`hf auth login`."
        )
    return UserError(f"{missing} Nor could it be loaded as a Hub dataset. ({first_line(error)})")


def _folder_of(config: str | None, about: Mapping[str, Any], names: Sequence[str]) -> str:
    """Return the folder that holds a configuration's loose files."""
    if not config:
        return ""
    files = about.get("data_files") or []
    entries = [files] if isinstance(files, str) else files
    paths = [entry["path"] if isinstance(entry, dict) else entry for entry in entries]
    patterns = [p for path in paths for p in ([path] if isinstance(path, str) else path)]
    folders = [re.split(r"[*?\[]", pattern)[0].rpartition("/")[0] for pattern in patterns]
    inside = about.get("data_dir") or (commonpath(folders) if folders else config)
    if (
        not inside
        or ".." in inside
        or not any(name.startswith(f"{inside.rstrip('/')}/") for name in names)
    ):
        raise UserError(
            f"The files of --data-config {config} have no folder of their own. Download them with "
            "`hf download`, and give that folder."
        )
    return inside.rstrip("/")


def _are_loose(names: Sequence[str], kind: Kind) -> bool:
    paths = [Path(name.lower()) for name in names]
    has_shards = any(
        path.suffix in (".parquet", ".arrow") and path.stem != "metadata" for path in paths
    )
    has_files = any(path.suffix in kind.suffixes or is_archive_name(path.name) for path in paths)
    return has_files and not has_shards


def _downloaded_before(name: str, kind: Kind, reading: Reading) -> Splits | Path:
    import datasets

    repository, _, revision = name.partition("@")
    config = reading.options.data_config
    choice: dict[str, Any] = {"revision": revision or None}
    reading.report.used.add("data_config")
    with suppress(OSError):
        folder = Path(
            huggingface_hub.snapshot_download(
                repository, repo_type="dataset", local_files_only=True, **choice
            ),
            config or "",
        )
        if _are_loose([file.name for file in list_files(folder, Reading())], kind):
            return folder
    was_offline = constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    try:
        return _splits(
            datasets.load_dataset(repository, config, **choice), kind, name, Path(), "", reading
        )
    finally:
        constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE = was_offline


def _load(load: Callable[[], Any], failure: str) -> Any:
    import datasets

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
    loaded: Any, kind: Kind, source: str, base: Path, stamp: str, reading: Reading
) -> Splits:
    splits: Splits = {}
    for name, dataset in (loaded if isinstance(loaded, dict) else {"train": loaded}).items():
        word = re.split(r"[^a-z]", name.lower())[0]
        split = SPLITS.get(word) or split_of_word(word) or name
        if rows := _rows(dataset, kind, source, base, f"{stamp}:{dataset._fingerprint}", reading):
            splits.setdefault(split, []).extend(rows)
    if not splits:
        raise UserError(f"{source} has no rows.")
    return splits


def _rows(
    dataset: Any, kind: Kind, source: str, base: Path, stamp: str, reading: Reading
) -> list[Row]:
    """Read through Arrow, which leaves the files encoded: `datasets` would want torchcodec."""
    table = dataset.data.table
    names: dict[str, str] = {Header(name): name for name in table.column_names}
    embedded = [
        key
        for key, name in names.items()
        if pa.types.is_struct(of := table.schema.field(name).type) and "bytes" in of.names
    ]
    key = find_column(embedded, file_columns(reading, (kind.name, *embedded))) or find_column(
        names, file_columns(reading, (kind.name, *FILE_COLUMNS))
    )
    if key and key == column_key(reading.options.file_column or ""):
        reading.report.used.add("file_column")
    column = table[names[key]] if key else None
    if column is None or not (key in embedded or is_text(column.type)):
        raise UserError(
            f"{source} has no column of {kind.name} files or their paths, only "
            f"{first_few(table.column_names, 10)}. Store them as datasets.{kind.name.title()}()."
        )

    cells = text_columns(table, class_names(dataset.features.arrow_schema))

    rows = []
    for index, cell in enumerate(column):
        has_path = key in embedded and cell.is_valid and "path" in column.type.names
        path = cell["path"].as_py() if has_path else None if key in embedded else cell.as_py()
        if path and not (key in embedded and cell["bytes"].is_valid):
            file = local_file(base / path, path, reading.results)
        else:
            where = f"{source}, row {index}" + (f" ({path})" if path else "")
            file = File(path or str(index), where, f"{stamp}:{index}", partial(_bytes, cell))
        columns = {other: values[index] for other, values in cells.items()}
        listed = columns.get(find_column(columns, file_columns(reading)) or "", "")
        folder = columns.get("label", "")  # the Hub's name for the folder
        rows.append(Row(file, columns, folder, name_in_table=listed))
    return rows


def holds_files(path: Path) -> bool:
    """Whether a Parquet file holds files' bytes, and not just their names. A broken one may."""
    from pyarrow import parquet

    try:
        kinds = parquet.read_schema(path).types
    except (pa.ArrowException, OSError):
        return True
    return any(pa.types.is_struct(kind) and "bytes" in kind.names for kind in kinds)


def _bytes(cell: pa.Scalar) -> bytes:
    content = cell.as_py()
    if not content or not content["bytes"]:
        raise Unreadable("is empty")
    return content["bytes"]
