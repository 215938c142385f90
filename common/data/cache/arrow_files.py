"""The cache's tables: arrays in a memory-mapped Arrow file that ends in a checksum."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from common.core.batches import chunks
from common.core.cache_folder import CACHE_REMEDY
from common.core.errors import LocalError
from common.core.storage import replacing
from common.data.cache.decoded import Decoded, Texts

CHECKSUM_BYTES = 8

Append = Callable[[Sequence[np.ndarray], Sequence[str]], None]
"""Adds arrays, with their digests, to a table."""


class Arrays(Decoded):
    """The arrays of one table, as read-only views of it.

    `remake` makes them again, should the table be cut or overwritten while it is in use.
    """

    def __init__(self, path: Path, remake: Callable[[], "Arrays | None"] | None = None) -> None:
        self.path = path
        self._remake = remake
        self._file = pa.memory_map(str(path))
        self._stamp = self._current_stamp()
        table = pa.ipc.open_stream(self._file).read_all()
        self.digests = Texts(table["digest"].combine_chunks())
        self.places = np.arange(len(table))
        self._shapes = np.array(table["shape"].to_pylist())
        self._cells = table["values"]

    def __reduce__(self) -> tuple[Any, ...]:
        """Have a spawned process map the same file."""
        return Arrays, (self.path.absolute(),)

    def __getitem__(self, index: int) -> np.ndarray:
        if self.is_changed:  # reading a part that is gone would be a SIGBUS
            self._repair()
        return self._cells[index].values.to_numpy().reshape(self._shapes[index])

    def extent(self, index: int) -> tuple[int, int]:
        return int(self._shapes[index, 0]), int(self._shapes[index].prod())

    @property
    def is_changed(self) -> bool:
        return self._current_stamp() != self._stamp

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _repair(self) -> None:
        new = self._remake() if self._remake else None
        if new is None or new.digests != self.digests:
            raise changed_in_use(self.path)
        self._file = new._file
        self._stamp = new._stamp
        self._cells = new._cells


def digests_in(path: Path) -> list[str]:
    """Read a table's digests alone. It may be damaged, so they are checked before they are used."""
    with pa.memory_map(str(path)) as file:
        column = pa.ipc.open_stream(file).read_all()["digest"]
        column.validate(full=True)
        return column.to_pylist()


def changed_in_use(path: Path) -> LocalError:
    """Return the error for a table of the cache that changed while it was open."""
    return LocalError(
        f"The cache {path} was changed while in use, and the data is no longer what it was made "
        "from. Restore the data, and resume."
    )


@contextmanager
def checksummed(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that gets its checksum, and its name, once all is written."""
    with replacing(path, remedy=CACHE_REMEDY) as partial, partial.open("w+b") as file:
        yield file
        file.write(_checksum(file, file.tell()))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def writing_table(path: Path, like: np.ndarray) -> Iterator[Append]:
    """Write a table of arrays that have the type of `like`."""
    with checksummed(path) as file, pa.ipc.new_stream(file, _rows([like], [""]).schema) as writer:
        yield lambda arrays, digests: writer.write_table(_rows(arrays, digests))


def is_intact(path: Path) -> bool:
    """Whether a table of the cache exists and matches its checksum."""
    try:
        with path.open("rb") as file:
            return _checksum(file, path.stat().st_size - CHECKSUM_BYTES) == file.read()
    except OSError:
        return False


def _checksum(file: IO[bytes], size: int) -> bytes:
    """Return the checksum of a file's first `size` bytes, and leave the file just after them."""
    file.seek(0)
    value = 0
    for run in chunks(size, 1 << 22):
        value = zlib.crc32(file.read(len(run)), value)
    return b"crc:" + value.to_bytes(4, "little")


def _rows(arrays: Sequence[np.ndarray], digests: Sequence[str]) -> pa.Table:
    offsets = np.cumsum([0, *(array.size for array in arrays)])
    values = pa.LargeListArray.from_arrays(offsets, np.concatenate([a.ravel() for a in arrays]))
    shapes = pa.array([array.shape for array in arrays], pa.list_(pa.int64()))
    return pa.table({"values": values, "shape": shapes, "digest": digests})
