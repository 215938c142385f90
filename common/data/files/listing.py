"""The files of a folder or an archive, in an order that does not depend on the disk."""

import os
import re
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from stat import S_ISDIR, S_ISREG
from typing import BinaryIO

from common.core.errors import UserError
from common.data.files.archives import (
    ZIP_ERRORS,
    check_unpacked_size,
    gunzipped,
    is_archive_name,
    refuse_other_archive,
    tar_members,
)
from common.data.files.other_formats import format_of_content
from common.data.reading import Reading

NO_RESULTS: Mapping[Path, str] = {}
LITTER = "hidden or system files"
OUR_OUTPUT = "run folders and Lockstep's own pictures"


@dataclass(frozen=True)
class File:
    """A file in a folder, an archive or a dataset's column, which is read on demand."""

    name: str
    """The path relative to the data, with forward slashes."""
    where: str
    """How a message names it."""
    stamp: str
    """Changes whenever the content may have."""
    read: Callable[[], bytes]
    is_on_disk: bool = False
    """Whether `where` is the path of a plain file."""

    def __getstate__(self) -> dict[str, object]:
        """Leave an open archive behind. A spawned helper reads the cache, and not the files."""
        return vars(self) if self.is_on_disk else vars(self) | {"read": _left_behind}

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    def content(self) -> bytes:
        """Read the file, and raise a `UserError` at once if it cannot be read."""
        try:
            return self.read()
        except Unreadable as error:
            raise UserError(f"{self.where} {error}.") from None


def _left_behind() -> bytes:
    raise Unreadable("lies in an archive that only the training process has open")


def normalise_path(name: str) -> str:
    """Give a path one spelling, whichever system wrote it."""
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).as_posix()


def list_files(path: Path, reading: Reading) -> list[File]:
    """List a folder's or an archive's files, without hidden ones and the litter of systems."""
    return reading.once(("files", path), lambda: _list_files(path, reading))


def _list_files(path: Path, reading: Reading) -> list[File]:
    if path.is_dir():
        files = list(_walk(path, path, frozenset(), reading))
    elif path.suffix.lower() == ".zip":
        files = list(zip_members(path, str(path), reading))
    elif is_archive_name(path.name):
        files = list(_tar_files(path, reading))
    else:
        refuse_other_archive(str(path))
        files = [local_file(path, path.name, reading.results)]
    return sorted(map(opened_if_gzipped, files), key=lambda file: normalise_path(file.name))


def opened_if_gzipped(file: File) -> File:
    """Present `labels.csv.gz` as `labels.csv`."""
    if not file.name.lower().endswith(".gz") or is_archive_name(file.name):
        return file
    read = partial(_read, partial(gunzipped, file.read, file.where))
    return File(file.name[:-3], file.where, file.stamp, read)


def _tar_files(path: Path, reading: Reading) -> Iterator[File]:
    for name, stamp, read in tar_members(path, local_file(path, path.name, reading.results).stamp):
        if any(map(is_litter, name.split("/"))):
            reading.report.ignored[f"{path}/{name}"] = LITTER
        else:
            yield File(name, f"{path}/{name}", stamp, partial(_read, read))


def local_file(path: Path, name: str, results: Mapping[Path, str] = NO_RESULTS) -> File:
    """Return a file on disk. One of a reading's `results` refuses to be read."""
    is_plain = True
    try:
        stat = path.stat()
    except OSError as error:
        stamp = f"unreadable: {error.errno}"  # reported only if the file turns out to be wanted
    else:
        real = path.resolve()
        if flag := results.get(real):
            # No cache has this stamp, so any use of the file reads it, and is refused.
            return File(name, str(path), "a result", partial(_refuse_result, flag, path))
        stamp = f"{real}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        is_plain = S_ISREG(stat.st_mode) or S_ISDIR(stat.st_mode)
    return File(
        name, str(path), stamp, partial(_read, path.read_bytes if is_plain else _refuse), is_plain
    )


def _refuse_result(flag: str, path: Path) -> bytes:
    raise UserError(f"{flag} {path} would replace the data. Choose another name.")


def _refuse() -> bytes:
    raise Unreadable("is a pipe or a device, which may never end")


def _read(read: Callable[[], bytes]) -> bytes:
    try:
        return read()
    except (OSError, *ZIP_ERRORS) as error:
        raise Unreadable(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None


class Unreadable(Exception):
    """Why a file is of no use, in words that follow its name."""


def diagnose(start: bytes, wanted: str) -> str:
    """Say why a file that begins with these bytes is not `wanted`, such as audio."""
    if other := format_of_content(start):
        return other.explained
    if start.startswith(b"version https://git-lfs"):
        return f"is not {wanted} (it is a Git LFS pointer; `git lfs pull` fetches the file)"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return f"is not {wanted} (it holds HTML)"
    return f"is not {wanted}" if start else f"is not {wanted} (it is empty)"


def is_litter(name: str) -> bool:
    """Whether a name is that of a hidden or a system file, such as `Thumbs.db`."""
    system = ("__macosx", "thumbs.db", "desktop.ini")
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in system


def _holds_a_run(names: Collection[str]) -> bool:
    return "run.json" in names and ("config.yaml" in names or ".lock" in names)


def _is_our_output(path: PurePath) -> bool:
    """Whether `inspect`, `compare` or W&B wrote this, where they write by default."""
    if path.parent.name == "runs":
        return path.name == "compare.png" or path.name.endswith("-batch.png")
    return path.parent.name == "wandb" and bool(
        re.match(r"(offline-)?run-\d|latest-run", path.name)
    )


def _walk(folder: Path, root: Path, above: frozenset[Path], reading: Reading) -> Iterator[File]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that we are inside
        reading.report.ignored[str(folder)] = "links that lead in a circle"
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    if _holds_a_run({entry.name for entry in entries}):
        if folder == root:
            raise UserError(f"{folder} is a run folder, and not data. Give the data's folder.")
        reading.report.ignored[str(folder)] = OUR_OUTPUT
        return
    for entry in entries:
        path = Path(entry.path)
        if is_litter(entry.name):
            reading.report.ignored[str(path)] = LITTER
        elif _is_our_output(path):
            reading.report.ignored[str(path)] = OUR_OUTPUT
        elif path.is_dir():
            yield from _walk(path, root, above | {real}, reading)
        else:
            yield local_file(path, path.relative_to(root).as_posix(), reading.results)


def zip_members(source: Path | BinaryIO, path: str, reading: Reading) -> Iterator[File]:
    """List a zip, which messages call `path`."""
    try:
        archive = zipfile.ZipFile(source)  # it stays open for as long as its files are held
    except (OSError, *ZIP_ERRORS) as error:
        raise UserError(f"{path} is not a whole zip file ({error}). Copy it again.") from None
    size = source.stat().st_size if isinstance(source, Path) else source.seek(0, os.SEEK_END)
    check_unpacked_size(archive, size, path)
    names = {_name_of(member) for member in archive.infolist()}
    runs = tuple(
        name.removesuffix("run.json")
        for name in names
        if name.endswith("/run.json") and name.removesuffix("run.json") + "config.yaml" in names
    )
    reading.report.ignored |= {f"{path}/{run}": OUR_OUTPUT for run in runs}
    for member in archive.infolist():
        if (name := _name_of(member)).endswith("/") or name.startswith(runs):
            continue
        if any(map(is_litter, name.split("/"))):
            reading.report.ignored[f"{path}/{name}"] = LITTER
        else:
            read = partial(_read, partial(_unpack, archive, member))
            yield File(name, f"{path}/{name}", f"{member.file_size}:{member.CRC}", read)


def _name_of(member: zipfile.ZipInfo) -> str:
    """Return a member's name. Many archivers write UTF-8 without the flag that says so."""
    name = member.filename
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)  # without a size, it inflates whatever is there
