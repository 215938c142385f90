"""Decoding, in parallel, those files whose content the cache does not hold yet."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from common.core.batches import chunks
from common.core.cache_folder import digest_of, locked
from common.core.console import notice
from common.core.errors import LocalError
from common.core.progress import progress
from common.core.storage import remove_partials
from common.data.cache.arrow_files import Arrays, changed_in_use
from common.data.cache.catalogue import (
    NO_TABLE,
    TABLE_BYTES,
    Additions,
    Catalogue,
    adding,
    new_entry,
)
from common.data.cache.decoded import Decode, Decoded, content_digest
from common.data.cache.texts import Texts
from common.data.files.listing import File, Unreadable, local_file

FILES_AT_ONCE = 64
MOST_SMALL_TABLES = 32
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
        self._entries, self.places = entries, places
        self.digests = Texts.of([f"{digest:016x}" for digest in entries["digest"].tolist()])
        numbers = set(entries["table"].tolist()) - {NO_TABLE}
        self._tables = {number: catalogue.table(number) for number in numbers}
        self._folder = catalogue.path(0).parent
        self._files, self._decode = files, decode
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
        self._others = {at: file for at, file in enumerate(files) if not file.is_on_disk}

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        return self._others.get(index) or local_file(self._folder / self._paths[index], "")


def cached_files(files: Sequence[File], decode: Decode, settings: str, most_bytes: float) -> Found:
    """Find the files in the cache, and decode the others. A failure is never cached.

    Once `most_bytes` of them are stored, further files on disk are only checked.
    """
    preparation = _Preparation(files, decode, Catalogue(settings), most_bytes)
    if preparation.find_missing():
        owner = int(digest_of(preparation.stamps.tobytes())[:8], 16)
        stem = preparation.catalogue.path(owner << 32).stem[:-8]
        with locked(lock := preparation.catalogue.path(0).with_name(stem)):
            preparation.catalogue.reload()  # another command may have been at it while we waited
            remove_partials(lock.parent, stem)
            with adding(preparation.catalogue, owner) as additions:
                preparation.add(preparation.find_missing(), additions)
            with adding(preparation.catalogue, owner) as additions:
                preparation.join_small_tables(additions)
    places = np.flatnonzero(preparation.is_usable)
    if not len(places):
        return None, preparation.problems
    entries, kept = preparation.entries[places], _FileList(files)
    if unstored := int((entries["table"] == NO_TABLE).sum()):
        notice(
            f"{unstored:,} of {len(entries):,} files are beyond --cache-gb {most_bytes / 1e9:g}, "
            "so they are decoded each time that they are used."
        )
    remake = partial(cached_files, kept, decode, settings, most_bytes)
    found = CachedFiles(entries, places, preparation.catalogue, kept, decode, remake)
    return found, preparation.problems


class _Preparation:
    def __init__(
        self, files: Sequence[File], decode: Decode, catalogue: Catalogue, most_bytes: float
    ) -> None:
        self.files, self.decode, self.catalogue = files, decode, catalogue
        self.most_bytes, self.room = most_bytes, most_bytes
        self.stamps = _stamps(files)
        self.problems: dict[str, str] = {}

    def find_missing(self) -> list[int]:
        """Look the files up by their stamps, and return the places of those that need work."""
        self.entries, self.is_usable = self.catalogue.find("stamp", self.stamps)
        self.has_stamp = self.is_usable.copy()
        is_stored = self.is_usable & (self.entries["table"] != NO_TABLE)
        self.room = self.most_bytes - int(self.entries["bytes"][is_stored].sum())
        for at in np.flatnonzero(self.is_usable & ~is_stored).tolist():
            self.is_usable[at] = not self._is_to_store(at, self.entries[at])
        return np.flatnonzero(~self.is_usable).tolist()

    def _is_to_store(self, at: int, entry: np.ndarray) -> bool:
        return int(entry["bytes"]) <= self.room or not self.files[at].is_on_disk

    def add(self, missing: list[int], additions: Additions) -> None:
        """Work in threads: the hash, the decoders and the FFT release the interpreter's lock."""
        with (
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
            progress("Decoding", len(missing)) as show,
        ):
            for run in chunks(len(missing), FILES_AT_ONCE):
                places = missing[run.start : run.stop]
                for at, result in zip(places, list(pool.map(self._examine, places)), strict=True):
                    if isinstance(result, str):
                        self.problems[self.files[at].where] = result
                        continue
                    entry, array = result
                    additions.add(entry, array if self._is_to_store(at, entry) else None)
                    if entry["table"] != NO_TABLE:
                        self.room -= int(entry["bytes"])
                    self.entries[at], self.is_usable[at] = entry, True
                show(run.stop, "files")

    def _examine(self, at: int) -> tuple[np.ndarray, np.ndarray | None] | str:
        """Return a file's entry and, if its content is new, its array. Or say what is wrong."""
        file, stamp = self.files[at], int(self.stamps[at])
        try:
            content = file.read()
            digest = int(content_digest(content), 16)
            (known,), (is_known,) = self.catalogue.find("digest", np.array([digest], np.uint64))
            has_room = self.has_stamp[at] or FILES_AT_ONCE * int(known["bytes"]) <= self.room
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
        if len(small) <= MOST_SMALL_TABLES:
            return
        for at in np.flatnonzero(self.is_usable).tolist():
            entry = np.array(self.entries[at])
            if int(entry["table"]) in small and (
                table := self.catalogue.table(int(entry["table"]))
            ):
                additions.add(entry, table[int(entry["row"])])
                self.entries[at] = entry


def _stamps(files: Sequence[File]) -> np.ndarray:
    """Return a number for each file. Off the disk, a stamp tells only one file's versions apart."""
    seen, digests = Counter[tuple[str, str, str]](), bytearray()
    for file in files:
        text = file.stamp
        if not file.is_on_disk:
            seen[key := (file.stamp, file.where, file.name)] += 1
            text = repr([key, seen[key]])
        digests += blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")
