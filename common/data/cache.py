"""Decoding files once, in parallel, into a memory-mapped Arrow table."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from common.core.batches import chunks
from common.core.console import progress, say
from common.core.errors import LocalError
from common.core.storage import remove_partials, replacing
from common.data.cache_folder import CACHE_REMEDY, cache_folder, locked
from common.data.files import File, Unreadable, local_file
from common.data.intake import or_default
from common.data.reading import Reading
from common.data.texts import Texts

Decode = Callable[[bytes], np.ndarray]

Item = TypeVar("Item")

FILES_AT_ONCE = 64
CHECKSUM_BYTES = 8


class Fingerprinted(Protocol):
    def fingerprint(self) -> str: ...


def fingerprints(train: Fingerprinted, val: Fingerprinted | None) -> dict[str, str]:
    """Return a task's fingerprint. Test data shapes no run, so it is left out and may change."""
    return {"training": train.fingerprint(), "validation": val.fingerprint() if val else "none"}


class Arrays:
    """One decoded array for each file, as read-only views of the cache.

    `remake` decodes the files again, should the table be cut or overwritten while it is in use.
    """

    def __init__(self, path: Path, remake: Callable[[], "Arrays | None"] | None = None) -> None:
        self._path, self._remake = path, remake
        self._file = pa.memory_map(str(path))
        self._stamp = self._current_stamp()
        table = pa.ipc.open_stream(self._file).read_all()
        self.digests = Texts.of(table["digest"].to_pylist())
        """Of each file's content, so the same for a copy on another machine."""
        has_places = "place" in table.column_names
        self.places = np.array(table["place"]) if has_places else np.arange(len(table))
        """Where each stands among the files that were asked for."""
        self._shapes = np.array(table["shape"].to_pylist())
        self._cells = table["values"]

    def __reduce__(self) -> tuple[Any, ...]:
        """Have a spawned process map the same file."""
        return Arrays, (self._path.absolute(),)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, index: int) -> np.ndarray:
        if self._current_stamp() != self._stamp:  # reading a part that is gone would be a SIGBUS
            self._repair()
        return self._cells[index].values.to_numpy().reshape(self._shapes[index])

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _repair(self) -> None:
        new = self._remake() if self._remake else None
        if new is None or new.digests != self.digests:
            raise LocalError(
                f"The cache {self._path} was changed while in use, and the data is no longer what "
                "it was made from. Restore the data, and resume."
            )
        self._file, self._stamp, self._cells = new._file, new._stamp, new._cells


class _FileList(Sequence[File]):
    """The files of a table, in little memory: of one on disk, only the path is held."""

    def __init__(self, files: Sequence[File]) -> None:
        self._folder = Path.cwd()
        self._paths = Texts.of([file.where if file.is_on_disk else "" for file in files])
        self._others = {at: file for at, file in enumerate(files) if not file.is_on_disk}

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        return self._others.get(index) or local_file(self._folder / self._paths[index], "")


Found = tuple[Arrays | None, dict[str, str]]
"""The files that could be decoded, if any, and what is wrong with each of the others."""


def decode_usable(
    items: Sequence[Item],
    file_of: Callable[[Item], File],
    decode: Decode,
    settings: str,
    reading: Reading | None = None,
) -> tuple[list[Item], Arrays]:
    """Decode the items' files, or find them in the cache. Return the usable items and the arrays.

    `settings` must name all that the result of `decode` depends on, its version included.
    """
    arrays, problems = _cached([file_of(item) for item in items], decode, settings)
    or_default(reading).set_aside(problems, has_others=arrays is not None)
    assert arrays is not None
    return [items[place] for place in arrays.places.tolist()], arrays


def computed_arrays(
    identity: str, digests: Sequence[str], compute: Callable[[], Sequence[np.ndarray]]
) -> Arrays:
    """Return an array for each digest from the cache, where `compute` puts them the first time.

    `identity` must name all else that they depend on.
    """
    name = sha256(repr([identity, list(digests)]).encode()).hexdigest()[:32]
    path = cache_folder() / "features" / f"{name}.arrow"
    if not _is_intact(path):
        with locked(path):
            if not _is_intact(path):  # unless another command made it while we waited
                remove_partials(path.parent, path.name)
                table = _table(list(zip(range(len(digests)), compute(), digests, strict=True)))
                with replacing(path, remedy=CACHE_REMEDY) as partial:
                    _write(partial, table.schema, [table])
    return Arrays(path, lambda: computed_arrays(identity, digests, compute))


def _cached(files: Sequence[File], decode: Decode, settings: str) -> Found:
    identity = repr([settings, [file.stamp for file in files]])
    path = cache_folder() / f"{sha256(identity.encode()).hexdigest()[:32]}.arrow"
    return _open_or_make(path, files, decode)


def _open_or_make(path: Path, files: Sequence[File], decode: Decode) -> Found:
    if found := _open(path, files, decode):
        return found
    with locked(path):
        if found := _open(path, files, decode):  # another command made it while we waited
            return found
        if path.exists() and not _is_intact(path):
            say(f"The cache {path} fails its checksum, so its files are decoded again.")
        remove_partials(path.parent, path.name)
        problems: dict[str, str] = {}
        tables = _decode_all(files, decode, problems)
        if (first := next(tables, None)) is None:
            return None, problems
        with replacing(path, remedy=CACHE_REMEDY) as partial:
            _write(partial, first.schema, chain([first], tables))
        return _repairable(path, files, decode), problems


def _repairable(path: Path, files: Sequence[File], decode: Decode) -> Arrays:
    kept = _FileList(files)
    return Arrays(path, lambda: _open_or_make(path, kept, decode)[0])


def _write(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write an Arrow stream, and after its end a checksum of it."""
    with path.open("w+b") as stream:
        with pa.ipc.new_stream(stream, schema) as writer:
            for table in tables:
                writer.write_table(table)
        stream.write(_checksum(stream, stream.tell()))
        stream.flush()
        os.fsync(stream.fileno())


def _is_intact(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return _checksum(stream, path.stat().st_size - CHECKSUM_BYTES) == stream.read()
    except OSError:
        return False


def _checksum(stream: IO[bytes], size: int) -> bytes:
    """Return the checksum of a file's first `size` bytes, and leave the file just after them."""
    stream.seek(0)
    value = 0
    for run in chunks(size, 1 << 22):
        value = zlib.crc32(stream.read(len(run)), value)
    return b"crc:" + value.to_bytes(4, "little")


def _open(path: Path, files: Sequence[File], decode: Decode) -> Found | None:
    """Open a cached table, if every file that it lacks still fails. A failure is never cached."""
    if not _is_intact(path):
        return None
    arrays = _repairable(path, files, decode)
    problems = {}
    for place in np.setdiff1d(np.arange(len(files)), arrays.places):
        if not isinstance(result := _decode(files[int(place)], decode), str):
            return None
        problems[files[place].where] = result
    return arrays, problems


def _decode(file: File, decode: Decode) -> tuple[np.ndarray, str] | str:
    """Return the array and the content's digest, or a sentence on what is wrong."""
    try:
        content = file.read()
        return decode(content), sha256(content).hexdigest()[:16]
    except Unreadable as error:
        return f"{file.where} {error}"


def _decode_all(
    files: Sequence[File], decode: Decode, problems: dict[str, str]
) -> Iterator[pa.Table]:
    """Decode the files in threads: the decoders and the FFT release the interpreter's lock."""
    with (
        ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
        progress("Decoding", len(files)) as show,
    ):
        for run in chunks(len(files), FILES_AT_ONCE):
            results = dict(
                zip(run, pool.map(lambda at: _decode(files[at], decode), run), strict=True)
            )
            problems |= {files[at].where: r for at, r in results.items() if isinstance(r, str)}
            if decoded := [(at, *r) for at, r in results.items() if not isinstance(r, str)]:
                yield _table(decoded)
            show(run.stop, "files")


def _table(decoded: list[tuple[int, np.ndarray, str]]) -> pa.Table:
    places, arrays, digests = zip(*decoded, strict=True)
    offsets = np.cumsum([0, *(array.size for array in arrays)])
    values = pa.LargeListArray.from_arrays(offsets, np.concatenate([a.ravel() for a in arrays]))
    shapes = [array.shape for array in arrays]
    return pa.table({"values": values, "shape": shapes, "digest": digests, "place": places})
