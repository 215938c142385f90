"""Decoding, in parallel, the files that the cache's catalogue does not list yet."""

import os
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from common.core.batches import chunks
from common.core.cache_folder import cache_folder, digest_of, locked, use
from common.core.console import notice, say
from common.core.environment import own_share_first, rank_and_count
from common.core.errors import LocalError
from common.core.progress import progress
from common.core.storage import remove_partials
from common.data.cache.arrow_files import (
    CHECKSUM_BYTES,
    Append,
    Arrays,
    changed_in_use,
    checksummed,
    is_intact,
    writing_table,
)
from common.data.cache.decoded import Decode, Decoded, Texts, content_digest
from common.data.files.listing import File, Unreadable, local_file

# Which files the cache has decoded with one set of settings, and in which table each lies.
#
# A file is found by its stamp, which needs no reading, or else by its content. Each preparation
# adds tables and lists of entries, and changes none that exist.

ENTRY = np.dtype(
    [(name, "<u8") for name in ("stamp", "digest", "table", "row", "length", "size", "bytes")]
)
NO_TABLE = 0
"""The `table` of a file that can be decoded, but whose array is not stored."""
TABLE_BYTES = 1 << 30
ARRAY_BATCH_SIZE = 64


class Catalogue:
    """The cache's list of the files that were decoded with one set of settings."""

    def __init__(self, settings: str) -> None:
        self._folder = cache_folder()
        self._prefix = digest_of(settings)
        self._tables: dict[int, Arrays | None] = {}
        self._opening = threading.Lock()
        self.reload()

    def reload(self) -> None:
        """Read the lists again, with what other commands have added."""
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
    """Return the catalogue's entry for an array that is not yet in a table."""
    return np.array((stamp, digest, NO_TABLE, 0, len(array), array.size, array.nbytes), ENTRY)


class Additions:
    """Adds to a catalogue. A table is listed as soon as it is full, so a kill loses only one."""

    def __init__(self, catalogue: Catalogue, writer_id: int, stack: ExitStack) -> None:
        self._catalogue = catalogue
        self._owner = writer_id
        self._stack = stack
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
            entry["table"] = self._table
            entry["row"] = self._rows
            self._rows = self._rows + 1
            self._bytes = self._bytes + array.nbytes
            self._waiting.append((array, f"{int(entry['digest']):016x}"))
        self._entries.append(entry)
        if self._bytes >= TABLE_BYTES:
            self.finish()
        elif len(self._waiting) == ARRAY_BATCH_SIZE:
            self._write_waiting()

    def _write_waiting(self) -> None:
        if self._append and self._waiting:
            self._append(*zip(*self._waiting, strict=True))
        self._waiting = []

    def finish(self) -> None:
        """Write what is still waiting, and add the new entries to the catalogue."""
        self._write_waiting()
        self._stack.close()
        if self._entries:
            self._catalogue.write_list(self._entries)
        self._entries = []
        self._append = None
        self._rows = 0
        self._bytes = 0


@contextmanager
def adding(catalogue: Catalogue, writer_id: int) -> Iterator[Additions]:
    """Add to a catalogue. The tables' names start with `owner`, a number of 32 bits."""
    with ExitStack() as stack:
        yield (additions := Additions(catalogue, writer_id, stack))
        additions.finish()


# Decoding, in parallel, those files whose content the cache does not hold yet.

FILE_BATCH_SIZE = 64
MAX_SMALL_TABLES = 32
"""Each open table takes a file descriptor, so more than these are joined."""

Found = tuple[Decoded | None, dict[str, str]]
"""The files that could be decoded, if any, and what is wrong with each of the others."""


class CachedFiles(Decoded):
    """Files as read-only views of the cache. Those beyond its limit are decoded when asked for."""

    def __init__(
        self,
        entries: np.ndarray,
        places: np.ndarray,
        catalogue: Catalogue,
        files: Sequence[File],
        decode: Decode,
        remake: Callable[[], Found],
    ) -> None:
        self._entries = entries
        self.places = places
        self.digests = Texts.of([f"{digest:016x}" for digest in entries["digest"].tolist()])
        numbers = set(entries["table"].tolist()) - {NO_TABLE}
        self._tables = {number: catalogue.table(number) for number in numbers}
        self._folder = catalogue.path(0).parent
        self._files = files
        self._decode = decode
        self._remake: Callable[[], Found] | None = remake

    def __getstate__(self) -> dict[str, Any]:
        """Give a spawned process the files only if it has some to decode."""
        is_stored = (self._entries["table"] != NO_TABLE).all()
        return (
            vars(self) | {"_remake": None} | ({"_files": (), "_decode": None} if is_stored else {})
        )

    def __getitem__(self, index: int) -> np.ndarray:
        entry = self._entries[index]
        table: Arrays | None = self._tables.get(int(entry["table"]))
        if table is None:
            return self._decoded_now(index)
        if table.is_changed:
            new = self._remake()[0] if self._remake else None
            if new is None or new.digests != self.digests:
                raise changed_in_use(self._folder)
            vars(self).update(vars(new))
            return self[index]
        return table[int(entry["row"])]

    def extent(self, index: int) -> tuple[int, int]:
        entry = self._entries[index]
        return int(entry["length"]), int(entry["size"])

    def _decoded_now(self, index: int) -> np.ndarray:
        file = self._files[int(self.places[index])]
        if content_digest(content := file.content()) != self.digests[index]:
            raise LocalError(f"{file.where} has changed since the start. Restore it, and resume.")
        return self._decode(content)


class _FileList(Sequence[File]):
    """Files in little memory: of one on disk, only the path is held."""

    def __init__(self, files: Sequence[File]) -> None:
        self._folder = Path.cwd()
        self._paths = Texts.of([file.where if file.is_on_disk else "" for file in files])
        self._others = {i: file for i, file in enumerate(files) if not file.is_on_disk}

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        return self._others.get(index) or local_file(self._folder / self._paths[index], "")


def cached_files(files: Sequence[File], decode: Decode, settings: str, max_bytes: float) -> Found:
    """Find the files in the cache, and decode the others. A failure is never cached.

    Once `max_bytes` of them are stored, further files on disk are only checked.
    """
    preparation = _Preparation(files, decode, Catalogue(settings), max_bytes)
    count = rank_and_count()[1]
    if count > 1 and len(preparation.find_missing()) > count * FILE_BATCH_SIZE:
        for share in own_share_first(range(count)):
            with preparation.holding(share, count) as writer_id:
                missing = [index for index in preparation.find_missing() if index % count == share]
                preparation.room /= count  # the others fill the cache at the same time
                with adding(preparation.catalogue, writer_id) as additions:
                    preparation.add(missing, additions)
        preparation.problems.clear()  # they are found again below, in the same order by all
    if preparation.find_missing():
        with preparation.holding() as writer_id:
            with adding(preparation.catalogue, writer_id) as additions:
                preparation.add(preparation.find_missing(), additions)
            with adding(preparation.catalogue, writer_id) as additions:
                preparation.join_small_tables(additions)
    places = np.flatnonzero(preparation.is_usable)
    if not len(places):
        return None, preparation.problems
    entries = preparation.entries[places]
    kept = _FileList(files)
    if unstored := int((entries["table"] == NO_TABLE).sum()):
        notice(
            f"{unstored:,} of {len(entries):,} files are beyond --cache-gb {max_bytes / 1e9:g}, "
            "so they are decoded each time that they are used."
        )
    remake = partial(cached_files, kept, decode, settings, max_bytes)
    found = CachedFiles(entries, places, preparation.catalogue, kept, decode, remake)
    return found, preparation.problems


class _Preparation:
    def __init__(
        self, files: Sequence[File], decode: Decode, catalogue: Catalogue, max_bytes: float
    ) -> None:
        self.files = files
        self.decode = decode
        self.catalogue = catalogue
        self.max_bytes = max_bytes
        self.room = max_bytes
        self.stamps = _stamps(files)
        self.problems: dict[str, str] = {}

    @contextmanager
    def holding(self, *share: int) -> Iterator[int]:
        """Keep other processes from decoding these files, or this share. Yield the writer's id."""
        writer_id = int(digest_of(self.stamps.tobytes(), *share)[:8], 16)
        stem = self.catalogue.path(writer_id << 32).stem[:-8]
        with locked(lock := self.catalogue.path(0).with_name(stem)):
            self.catalogue.reload()  # another process may have been at it while we waited
            remove_partials(lock.parent, stem)
            yield writer_id

    def find_missing(self) -> list[int]:
        """Look the files up by their stamps, and return the places of those that need work."""
        self.entries, self.is_usable = self.catalogue.find("stamp", self.stamps)
        self.has_stamp = self.is_usable.copy()
        is_stored = self.is_usable & (self.entries["table"] != NO_TABLE)
        self.room = self.max_bytes - int(self.entries["bytes"][is_stored].sum())
        for index in np.flatnonzero(self.is_usable & ~is_stored).tolist():
            self.is_usable[index] = not self._is_to_store(index, self.entries[index])
        return np.flatnonzero(~self.is_usable).tolist()

    def _is_to_store(self, index: int, entry: np.ndarray) -> bool:
        return int(entry["bytes"]) <= self.room or not self.files[index].is_on_disk

    def add(self, missing: list[int], additions: Additions) -> None:
        """Work in threads: the hash, the decoders and the FFT release the interpreter's lock."""
        with (
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
            progress("Decoding", len(missing)) as show,
        ):
            for run in chunks(len(missing), FILE_BATCH_SIZE):
                places = missing[run.start : run.stop]
                for index, result in zip(
                    places, list(pool.map(self._examine, places)), strict=True
                ):
                    if isinstance(result, str):
                        self.problems[self.files[index].where] = result
                        continue
                    entry, array = result
                    additions.add(entry, array if self._is_to_store(index, entry) else None)
                    if entry["table"] != NO_TABLE:
                        self.room -= int(entry["bytes"])
                    self.entries[index] = entry
                    self.is_usable[index] = True
                show(run.stop, "files")

    def _examine(self, index: int) -> tuple[np.ndarray, np.ndarray | None] | str:
        """Return a file's entry and, if its content is new, its array. Or say what is wrong."""
        file = self.files[index]
        stamp = int(self.stamps[index])
        try:
            content = file.read()
            digest = int(content_digest(content), 16)
            (known,), (is_known,) = self.catalogue.find("digest", np.array([digest], np.uint64))
            has_room = self.has_stamp[index] or FILE_BATCH_SIZE * int(known["bytes"]) <= self.room
            if is_known and (known["table"] != NO_TABLE or (file.is_on_disk and not has_room)):
                entry = np.array(known)
                entry["stamp"] = stamp
                return entry, None
            array = self.decode(content)
            return new_entry(stamp, digest, array), array
        except Unreadable as error:
            return f"{file.where} {error}"

    def join_small_tables(self, additions: Additions) -> None:
        numbers = set(self.entries["table"][self.is_usable].tolist()) - {NO_TABLE}
        small = {n for n in numbers if self.catalogue.path(n).stat().st_size < TABLE_BYTES // 4}
        if len(small) <= MAX_SMALL_TABLES:
            return
        for index in np.flatnonzero(self.is_usable).tolist():
            entry = np.array(self.entries[index])
            if int(entry["table"]) in small and (
                table := self.catalogue.table(int(entry["table"]))
            ):
                additions.add(entry, table[int(entry["row"])])
                self.entries[index] = entry


def _stamps(files: Sequence[File]) -> np.ndarray:
    """Return a number for each file. Off the disk, a stamp tells only one file's versions apart."""
    seen = Counter[tuple[str, str, str]]()
    digests = bytearray()
    for file in files:
        text = file.stamp
        if not file.is_on_disk:
            seen[key := (file.stamp, file.where, file.name)] += 1
            text = repr([key, seen[key]])
        digests += blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")
