"""Which files the cache has decoded with one set of settings, and in which table each lies.

A file is found by its stamp, which needs no reading, or else by its content. Each preparation adds
tables and lists of entries, and changes none that exist.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from common.core.cache_folder import cache_folder, digest_of, use
from common.core.console import say
from common.data.cache.arrow_files import (
    CHECKSUM_BYTES,
    Append,
    Arrays,
    checksummed,
    is_intact,
    writing_table,
)

ENTRY = np.dtype(
    [(name, "<u8") for name in ("stamp", "digest", "table", "row", "length", "size", "bytes")]
)
NO_TABLE = 0
"""The `table` of a file that can be decoded, but whose array is not stored."""
TABLE_BYTES, ARRAYS_AT_ONCE = 1 << 30, 64


class Catalogue:
    def __init__(self, settings: str) -> None:
        self._folder, self._prefix = cache_folder(), digest_of(settings)
        self._tables: dict[int, Arrays | None] = {}
        self._opening = threading.Lock()
        self.reload()

    def reload(self) -> None:
        lists = sorted(self._folder.glob(f"{self._prefix}-*.list"))  # the newest last
        entries = np.concatenate([np.zeros(0, ENTRY), *map(_read_list, lists)])
        gone = [n for n in np.unique(entries["table"]).tolist() if n and not self.path(n).exists()]
        entries = entries[~np.isin(entries["table"], np.array(gone, np.uint64), kind="sort")]
        self._entries = entries[np.argsort(entries["table"] != NO_TABLE, kind="stable")]
        self._sorted = {}
        for key in ("stamp", "digest"):
            order = np.argsort(self._entries[key], kind="stable")
            self._sorted[key] = self._entries[key][order], order

    def find(self, key: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best entry of each stamp or digest, and whether it has a sound one."""
        keys, order = self._sorted[key]
        if not len(keys):
            return np.zeros(len(values), ENTRY), np.zeros(len(values), bool)
        entries = self._entries[order[keys.searchsorted(values, side="right") - 1]]
        is_found = entries[key] == values
        for number in np.unique(entries["table"][is_found]).tolist():
            if number != NO_TABLE and self.table(number) is None:
                is_found &= entries["table"] != number
        return entries, is_found

    def path(self, number: int) -> Path:
        return self._folder / f"{self._prefix}-{number:016x}.arrow"

    def table(self, number: int) -> Arrays | None:
        """Open a table, unless it is damaged."""
        with self._opening:
            if number not in self._tables:
                path = use(self.path(number))
                self._tables[number] = Arrays(path) if is_intact(path) else None
                if self._tables[number] is None and path.exists():
                    say(f"The cache {path} fails its checksum, so its files are decoded again.")
                    with suppress(OSError):
                        path.unlink()
            return self._tables[number]

    def write_list(self, entries: list[np.ndarray]) -> None:
        number = len(list(self._folder.glob(f"{self._prefix}-*.list")))
        path = self._folder / f"{self._prefix}-{number:08x}{secrets.token_hex(4)}.list"
        with checksummed(use(path)) as file:
            file.write(np.array(entries, ENTRY).tobytes())


def _read_list(path: Path) -> np.ndarray:
    content = path.read_bytes()[:-CHECKSUM_BYTES] if is_intact(use(path)) else b""
    return np.frombuffer(content, ENTRY)


def new_entry(stamp: int, digest: int, array: np.ndarray) -> np.ndarray:
    return np.array((stamp, digest, NO_TABLE, 0, len(array), array.size, array.nbytes), ENTRY)


class Additions:
    """Adds to a catalogue. A table is listed as soon as it is full, so a kill loses only one."""

    def __init__(self, catalogue: Catalogue, owner: int, stack: ExitStack) -> None:
        self._catalogue, self._owner, self._stack = catalogue, owner, stack
        self._entries: list[np.ndarray] = []
        self._waiting: list[tuple[np.ndarray, str]] = []
        self._append: Append | None = None
        self._table = self._rows = self._bytes = 0

    def add(self, entry: np.ndarray, array: np.ndarray | None = None) -> None:
        """List an entry, and store its array if that is given. `entry` then says where."""
        if array is not None:
            if self._append is None:
                self._table = self._owner << 32 | secrets.randbits(31) << 1 | 1
                path = use(self._catalogue.path(self._table))
                self._append = self._stack.enter_context(writing_table(path, array))
            entry["table"], entry["row"] = self._table, self._rows
            self._rows, self._bytes = self._rows + 1, self._bytes + array.nbytes
            self._waiting.append((array, f"{int(entry['digest']):016x}"))
        self._entries.append(entry)
        if self._bytes >= TABLE_BYTES:
            self.finish()
        elif len(self._waiting) == ARRAYS_AT_ONCE:
            self._write_waiting()

    def _write_waiting(self) -> None:
        if self._append and self._waiting:
            self._append(*zip(*self._waiting, strict=True))
        self._waiting = []

    def finish(self) -> None:
        self._write_waiting()
        self._stack.close()
        if self._entries:
            self._catalogue.write_list(self._entries)
        self._entries, self._append, self._rows, self._bytes = [], None, 0, 0


@contextmanager
def adding(catalogue: Catalogue, owner: int) -> Iterator[Additions]:
    """Add to a catalogue. The tables' names start with `owner`, a number of 32 bits."""
    with ExitStack() as stack:
        yield (additions := Additions(catalogue, owner, stack))
        additions.finish()
