"""Deciding what form of data `--data` names, and listing what it holds."""

import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from common.core.batches import chunks
from common.core.cache_folder import CACHE_REMEDY, cache_folder, digest_of, locked
from common.core.errors import UserError, first_few, suggest
from common.core.progress import progress
from common.core.storage import expand_home, replacing, write_json
from common.core.urls import is_url
from common.data.cells import is_number
from common.data.files.archives import is_archive_name, refuse_other_archive
from common.data.files.listing import File, list_files, local_file
from common.data.files.other_formats import format_of_content, format_of_suffix
from common.data.layout.file_tables import ROWS_SAMPLED, FileIndex, NoFiles, find_tables
from common.data.reading import Reading
from common.data.rows import Kind, Source
from common.data.sources import hub
from common.data.stream.formats import is_parquet, is_tar
from common.data.stream.index import open_shards, refuse_unfinished
from common.data.stream.store import BYTES_IN_A_REQUEST, Store, Stored
from common.data.tables.formats import TABLE_SUFFIXES, TEXT_SUFFIXES, Table, read_any_table

# A local copy of what a URL holds, for data that is not streamed.

FILE_BATCH_SIZE = 16
FILES_BETWEEN_NOTES = 4096


def download(url: str, reading: Reading) -> Path:
    """Fetch the files that are new or changed, and return their folder, or the one file."""
    store = Store(url, reading.patience_seconds)
    if not (files := store.files()):
        raise UserError(f"{url} does not exist, or holds nothing. Check the URL.")
    folder = cache_folder() / f"download-{digest_of(store.url)}"
    copies = folder / "files"
    note = folder / "versions.json"
    if any(not (copies / f.name).resolve().is_relative_to(copies.resolve()) for f in files):
        raise UserError(f"{url} holds a file whose name leads out of its folder. Rename it.")
    wanted = {file.name: f"{file.size} {file.version}" for file in files}
    with locked(folder):
        had = {}
        with suppress(OSError, ValueError):
            had = json.loads(note.read_bytes())
        had = {name: stamp for name, stamp in had.items() if stamp == wanted.get(name)}
        for file in files:
            if not file.version:  # so its size alone would have to show a change
                had.pop(file.name, None)
        for path in copies.rglob("*"):
            if path.is_file() and path.relative_to(copies).as_posix() not in had:
                path.unlink()
        missing = [file for file in files if not (copies / file.name).is_file()]
        if (size := sum(file.size for file in missing)) > shutil.disk_usage(cache_folder()).free:
            raise UserError(
                f"{url} has {size / 1e9:,.1f} GB, which the cache has no room for. Read shards "
                "with --stream, or name another folder in LOCKSTEP_CACHE."
            )
        with (
            ThreadPoolExecutor(FILE_BATCH_SIZE) as pool,
            progress("Fetching", len(missing)) as show,
        ):
            for run in chunks(len(missing), FILES_BETWEEN_NOTES):
                some = missing[run.start : run.stop]
                copied = pool.map(lambda file: _copy(store, file, copies / file.name), some)
                for done, name in enumerate(copied, run.start + 1):
                    had[name] = wanted[name]
                    show(done, "files")
                write_json(note, had)
    return copies / files[0].name if files[0].path == store.root else copies


def _copy(store: Store, file: Stored, path: Path) -> str:
    with replacing(path, remedy=CACHE_REMEDY) as partial, partial.open("wb") as copy:
        copy.writelines(store.pieces(file))
        if file.size > BYTES_IN_A_REQUEST:
            store.check_unchanged(file)
    return file.name


# Deciding what form of data `--data` names, and listing what it holds.

T = TypeVar("T")

FOLDERS_UP = 2
"""How far above a table its files may lie, if its cells are plainly names of files."""


def open_source(name: str, kind: Kind, reading: Reading) -> Source:
    """Decide what form of data `name` is, and open it. Nothing else makes that decision."""
    key = "source", name, kind.name, tuple(kind.suffixes)
    return reading.once(key, lambda: _open(name, kind, reading))


def _open(name: str, kind: Kind, reading: Reading) -> Source:
    def once(read: Callable[..., T], *arguments: Any) -> T:
        """Share a data set's rows with the look that tells its modality."""
        return reading.once((read, name, kind.name), lambda: read(*arguments))

    if reading.options.stream and (is_url(name) or _may_be_shards(expand_home(name))):
        files, rows = once(open_shards, name, kind, reading)
        return Source(name, Path(name, "shards"), files, rows, suffixes=kind.suffixes)
    path = _local_path(name, reading)
    if not path.exists():
        if reading.options.stream and _may_be_hub_id(name):
            raise UserError(
                f"{missing_path_message(name)} To stream from the Hub, give hf://datasets/{name}."
            )
        if not (kind.is_on_hub and _may_be_hub_id(name)):
            raise UserError(missing_path_message(name))
        found = once(hub.read_hub, name, kind, missing_path_message(name), reading)
        if not isinstance(found, Path):
            return Source(name, path, dataset=found)
        path = found
    elif reading.options.data_config and (path / reading.options.data_config).is_dir():
        reading.report.used.add("data_config")  # a clone of a Hub data set
        path /= reading.options.data_config
    if kind.is_on_hub and hub.is_saved_dataset(path):
        return Source(name, path, dataset=once(hub.read_saved, path, kind, reading))

    files = list_files(path, reading)
    refuse_unfinished([file.name for file in files], name)
    if not _has_examples(files, kind):
        files = _with_archives_opened(files, reading)
    _refuse_other_formats(files, kind)
    if _has_examples(files, kind):
        return Source(name, path, files, suffixes=kind.suffixes)
    if not kind.is_on_hub:
        return _without_examples(name, path, files, kind)
    parquet = [file for file in files if file.suffix == ".parquet" and file.is_on_disk]
    is_one_table = (
        path.is_file() and not is_archive_name(path.name) and files[0].suffix in TABLE_SUFFIXES
    )
    if parquet and (not is_one_table or hub.holds_files(path)):
        return Source(name, path, files, once(hub.read_parquet, parquet, kind, name, reading))
    if is_one_table:
        return _around_table(name, path, files[0], kind, reading)
    return _without_examples(name, path, files, kind)


def _refuse_other_formats(files: Sequence[File], kind: Kind) -> None:
    """Refuse data in DICOM or the like. Any tables beside it only name or describe its files."""
    examples = [file for file in files if file.suffix in (*kind.suffixes, ".parquet")]
    others = [(file, found) for file in files if (found := format_of_suffix(file.suffix))]
    if not (others or examples):  # a scanner's files often have no suffix
        bare = [file for file in files if not file.suffix[1:].isalpha()][:FILE_BATCH_SIZE]
        others = [(file, found) for file in bare if (found := format_of_content(file.content()))]
    if len(others) <= len(examples):
        return
    stems = [PurePosixPath(file.name).stem.encode(errors="replace") for file, _ in others[:3]]

    def is_about_them(file: File) -> bool:
        if PurePosixPath(file.name).stem.lower() in ("readme", "license", "labels", "metadata"):
            return True
        is_text = file.suffix in TEXT_SUFFIXES
        return is_text and all(len(stem) > 3 and stem in file.content() for stem in stems)

    if all(map(is_about_them, examples)):
        raise UserError(f"{others[0][0].where} {others[0][1].explained}.")


def _may_be_shards(path: Path) -> bool:
    """Whether a path is for `--stream`. Other data beside a stream, such as a test set, is not."""
    if not path.is_dir():
        return is_tar(path.name) or is_parquet(path.name)
    return any(is_tar(file.name) or is_parquet(file.name) for file in path.rglob("*.*"))


def _without_examples(name: str, path: Path, files: list[File], kind: Kind) -> Source:
    for file in files:
        refuse_other_archive(file.where)
    return Source(name, path, files, suffixes=kind.suffixes)


def _has_examples(files: Sequence[File], kind: Kind) -> bool:
    """Whether there are loose files of the kind, other than a picture or two beside shards."""
    loose = sum(file.suffix in kind.suffixes for file in files)
    return loose > 2 or (loose > 0 and not any(is_archive_name(file.name) for file in files))


def _with_archives_opened(files: Sequence[File], reading: Reading) -> list[File]:
    """Put each archive's members in its place. Beside loose examples, archives are only copies."""
    opened = []
    for file in files:
        if file.is_on_disk and is_archive_name(file.name):
            members = list_files(Path(file.where), reading)
            opened += [replace(member, name=f"{file.name}/{member.name}") for member in members]
        else:
            opened.append(file)
    return opened


def _around_table(name: str, path: Path, file: File, kind: Kind, reading: Reading) -> Source:
    """Find the files that a table names: by its own paths, else in or above its folder."""
    folder = path.absolute().parent
    index = FileIndex([], kind.suffixes)
    table = read_any_table(file, reading.options, index.is_file_name)
    cells = (filter(index.has_suffix, table.values(column)) for column in table.columns)
    columns = [
        names
        for column_cells in cells
        if (names := {cell.replace("\\", "/") for cell in column_cells})
    ]
    found = [column for column in columns if all(os.path.isfile(folder / n) for n in column)]  # noqa: PTH113
    if found:  # a table of pairs has several
        files = [local_file(folder / n, n, reading.results) for n in sorted(set().union(*found))]
        return Source(name, folder, files, table=file, suffixes=kind.suffixes)
    has_names = bool(columns)
    if not has_names and _holds_measurements(table):
        raise UserError(f"{name} holds series, and names no {kind.name} files.")
    for root in [folder, *folder.parents][: 1 + FOLDERS_UP * has_names]:
        if root != folder and (len(root.parts) < 3 or root == Path.home()):
            break
        near = reading.once(
            ("near", root), partial(list_files, root, Reading(results=reading.results))
        )
        files = [other for other in near if other.suffix in kind.suffixes]
        placed = replace(file, name=(folder / file.name).relative_to(root).as_posix())
        index = FileIndex(files, kind.suffixes)
        with suppress(NoFiles):
            if find_tables([placed], index, reading, is_named=True):
                return Source(name, root, files, table=placed, suffixes=kind.suffixes)
    if has_names:
        raise NoFiles(
            f"{name} names no {kind.name} file in or near its folder. Give --data the folder of "
            "the files, and --table the table."
        )
    if file.suffix == ".parquet":
        raise UserError(
            f"{name} has no column of {kind.name} files, nor of the names of any near it, only "
            f"{first_few(table.columns, 10)}. Store them as datasets.{kind.name.title()}()."
        )
    raise UserError(
        f"{name} is not {kind.name} data, nor a table that names such files near it. Give --data "
        "the folder of the files."
    )


def _holds_measurements(table: Table) -> bool:
    """Whether several columns have many different numbers, other than the weights of classes."""
    sample = table.rows[:ROWS_SAMPLED]
    columns = ({row.get(c, "") for row in sample} for c in table.columns if c[:2] != "p_")
    many = min(10, len(sample) // 2)
    return sum(len(cells) > max(2, many) and all(map(is_number, cells)) for cells in columns) > 4


def _may_be_hub_id(source: str) -> bool:
    source = source.partition("@")[0]
    path = Path(source)
    is_file_name = re.fullmatch(r"\.[A-Za-z]\w{1,6}", path.suffix)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not (
        path.parent.exists() or is_file_name
    )


def _local_path(source: str, reading: Reading) -> Path:
    if not is_url(source):
        return expand_home(source)
    return reading.once(("download", source), lambda: download(source, reading))


def existing_path(source: str, reading: Reading) -> Path:
    """Return the path that a flag names, or that of a URL's local copy."""
    path = _local_path(source, reading)
    if not path.exists():
        raise UserError(missing_path_message(source))
    return path


def missing_path_message(source: str) -> str:
    """Say that a path does not exist, and suggest a near one that does."""
    path = expand_home(source)
    near = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    return f"{source} does not exist.{suggest(path.name, near) or ' Check the path.'}"
