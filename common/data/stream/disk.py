"""Fetching blocks ahead of time, onto a local disk that all processes share."""

import atexit
import os
import struct
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from common.core.cache_folder import BLOCKS, CACHE_REMEDY, cache_folder, use
from common.core.errors import LockstepError
from common.core.storage import remove_partials, replacing, writing

# Fetched blocks on the local disk, which all processes share and which stays within a bound.

PLACE = struct.Struct("<QQI")
"""A block starts with one for each of its files: the offset, the size and the checksum."""
PAGE_BYTES = 4096
SHARE_KEPT = 0.875
"""A full cache is emptied to this, so that it need not be listed for every block."""


class BlockCache:
    """A folder of blocks, of which those that were wanted longest ago make room."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.folder = (cache_folder() / "stream").absolute()
        use(self.folder / BLOCKS)
        with writing(self.folder, LockstepError, CACHE_REMEDY):
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "locks" / "room"):
                self._make_room(0)

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.block"

    def read(self, key: str, number: int) -> bytes | None:
        """Return one file of a block, or None if that is not here or is damaged."""
        try:
            with self.path(key).open("rb") as file:
                file.seek(number * PLACE.size)
                offset, size, checksum = PLACE.unpack(file.read(PLACE.size))
                file.seek(offset)
                content = file.read(min(size, os.fstat(file.fileno()).st_size))
            if offset and zlib.crc32(content) == checksum:
                return content
        except FileNotFoundError:
            return None
        except (OSError, OverflowError, ValueError, struct.error):
            pass
        with suppress(OSError):
            self.path(key).unlink()
        return None

    def want(self, keys: Iterable[str]) -> list[str]:
        """Keep these blocks longest, the first of them above all. Return those that are missing."""
        missing = []
        now = time.time_ns()
        for rank, key in enumerate(keys):
            try:
                os.utime(self.path(key), ns=(now, now - 1000 * rank))
            except FileNotFoundError:
                missing.append(key)
            except OSError:  # it is another user's
                pass
        return missing

    def write(self, key: str, contents: Sequence[bytes]) -> None:
        """Store a block's files."""
        offsets = {}
        size = PLACE.size * len(contents)
        for content in contents:
            if content not in offsets:
                offsets[content] = size
                size = size + len(content)
        if _on_disk(size) > self.max_bytes:
            return
        places = [
            PLACE.pack(offsets[content], len(content), zlib.crc32(content)) for content in contents
        ]
        with writing(self.folder, LockstepError, CACHE_REMEDY):
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "locks" / "room"):
                self._make_room(_on_disk(size))
                with replacing(self.path(key), remedy=CACHE_REMEDY) as partial:
                    partial.write_bytes(b"".join([*places, *offsets]))
        self.want([key])

    def _make_room(self, size: int) -> None:
        """The total is noted before a write, so a kill or a removal can only leave it too high."""
        note = self.folder / "locks" / "total"
        total = self.max_bytes + 1
        with suppress(OSError, ValueError):
            total = int(note.read_text())
        if total + size > self.max_bytes:
            remove_partials(self.folder, "*.block")
            blocks = []
            for path in self.folder.glob("*.block"):
                with suppress(FileNotFoundError):
                    blocks.append((path.stat(), path))
            blocks.sort(key=lambda block: block[0].st_mtime_ns, reverse=True)
            total = sum(_on_disk(status.st_size) for status, _ in blocks)
            while blocks and total + size > SHARE_KEPT * self.max_bytes:
                status, path = blocks.pop()
                with suppress(PermissionError):  # on Windows, while it is being read
                    path.unlink(missing_ok=True)
                    total -= _on_disk(status.st_size)
        note.write_text(str(total + size))

    @contextmanager
    def fetching(self, key: str, seconds: float) -> Iterator[bool]:
        """Wait so long for another process that fetches the same, and yield whether none does."""
        lock = FileLock(self.folder / "locks" / key[:2])
        with suppress(Timeout):
            lock.acquire(seconds, poll_interval=0.005)
        try:
            yield lock.is_locked
        finally:
            lock.release()


def _on_disk(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


# Threads that fetch what will be needed soon.

MAX_THREADS = 8
SECONDS_TO_FINISH = 5.0

Job = Callable[[], object]


class _Prefetcher:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: deque[Job] = deque()
        self._threads = 0
        self._change = threading.Condition()

    def replace(self, jobs: Iterable[Job], threads: int) -> None:
        with self._change:
            self._jobs = deque(jobs)
            for _ in range(min(threads, MAX_THREADS, len(self._jobs)) - self._threads):
                self._threads += 1
                threading.Thread(target=self._work, name="prefetch", daemon=True).start()

    def finish(self) -> None:
        """Let the threads end: neither a fork nor an exit is safe in the middle of their work."""
        with self._change:
            self._jobs.clear()
            self._change.wait_for(lambda: not self._threads, SECONDS_TO_FINISH)

    def _work(self) -> None:
        try:
            while True:
                try:
                    job = self._jobs.popleft()
                except IndexError:
                    return
                with suppress(LockstepError, OSError):  # the step that needs it will report that
                    job()
        finally:
            with self._change:
                self._threads -= 1
                self._change.notify_all()


_prefetcher = _Prefetcher()
prefetch = _prefetcher.replace
"""(jobs, threads): start on these jobs, in place of those that are still waiting."""
stop_prefetching = _prefetcher.finish

atexit.register(_prefetcher.finish)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prefetcher.finish, after_in_child=_prefetcher.reset)
