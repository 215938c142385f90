"""The cache's folder: where it lies, holding its entries, and pruning them."""

import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME

from common.core.errors import UserError
from common.core.storage import expand_home, writing

# Where the cache lies, and holding its entries against other commands and against pruning.

CACHE_REMEDY = "That is the cache: make room there, or name another folder in LOCKSTEP_CACHE."
LEASES = "in-use"
"""The folder in which each live process lists the entries that it uses, and holds a lock."""

_leases: dict[tuple[int, Path], tuple[FileLock, set[str]]] = {}
_leasing = threading.Lock()


def cache_folder() -> Path:
    """Return the folder of the cache, which `LOCKSTEP_CACHE` may name."""
    default = Path(os.environ.get("HF_DATASETS_CACHE") or f"{HF_HOME}/datasets", "lockstep")
    return expand_home(os.environ.get("LOCKSTEP_CACHE") or default)


def digest_of(*values: object) -> str:
    """Return a short digest of plain values, for a data fingerprint."""
    return sha256(repr(values).encode()).hexdigest()[:16]


def digest_of_set(digests: Iterable[str]) -> str:
    """Return one digest of a data set's examples, whatever their order."""
    return sha256(" ".join(sorted(set(digests))).encode(errors="replace")).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a file of the cache against other commands."""
    with writing(path.parent, UserError, CACHE_REMEDY):
        use(path).parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def entry_name(path: Path) -> str:
    """Return the name that an entry shares with its lock and its unfinished copies."""
    return path.name.lstrip(".").partition(".")[0]


def use(path: Path) -> Path:
    """Keep an entry from being pruned while this process lives. Call it before reading there."""
    folder = cache_folder() / LEASES
    name = entry_name(path)
    with suppress(OSError), _leasing:  # nobody prunes a cache that cannot be written
        if (key := (os.getpid(), folder)) not in _leases or not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            with _pruning_lock():
                lock = FileLock(folder / f"{secrets.token_hex(8)}.lock", thread_local=False)
                lock.acquire()
            _leases[key] = lock, set()
        lock, names = _leases[key]
        if name not in names:
            with _pruning_lock(), Path(lock.lock_file).with_suffix(".txt").open("a") as file:
                file.write(f"{name}\n")
            names.add(name)
            now = time.time_ns()
            os.utime(path, ns=(now, now if path.is_dir() else path.stat().st_mtime_ns))
    return path


def last_used(path: Path) -> float:
    """Return when `use` was last called. Listing a folder moves its time of access."""
    status = path.stat()
    return status.st_mtime if path.is_dir() else max(status.st_atime, status.st_mtime)


@contextmanager
def entries_in_use() -> Iterator[set[str]]:
    """Yield the entries that live processes use. No process takes up another meanwhile."""
    folder = cache_folder() / LEASES
    names = set[str]()
    with writing(folder, UserError, CACHE_REMEDY):
        folder.mkdir(parents=True, exist_ok=True)
        with _pruning_lock():
            for lease in folder.glob("*.txt"):
                try:
                    with FileLock(lease.with_suffix(".lock"), timeout=0):
                        lease.unlink()
                    lease.with_suffix(".lock").unlink(missing_ok=True)
                except (Timeout, PermissionError):  # or it is another user's
                    names |= set(lease.read_text().split())
            yield names


def _pruning_lock() -> FileLock:
    return FileLock(cache_folder() / LEASES / "pruning.lock")


# What the cache holds, and removing what no live command uses.

KINDS = {
    r"[0-9a-f]{16}-[0-9a-f]+\.(arrow|list|lock)": "decoded files",
    r"[0-9a-f]{32}\.(arrow|lock)": "decoded by an earlier Lockstep",
    r"features/[0-9a-f]{32}\.(arrow|lock)": "features and series",
    r"features/copies-[0-9a-f]{16}\.npy": "families of copies",
    r"stream/[0-9a-f]{16}\.block": "blocks of shards",
    r"stream/index-[0-9a-f]{16}\.(arrow|lock)": "indexes of shards",
    r"download-[0-9a-f]{16}(\.lock)?": "downloads",
    r"parquet-[0-9a-f]{24}|[0-9a-f]{16}\.(tar|json|lock)": "unpacked archives and Parquet",
    r"model-[0-9a-f]{16}(\.lock)?": "W&B models",
}
"""Anything else is not ours: LOCKSTEP_CACHE may name a folder that holds other things."""
UNFINISHED = re.compile(r"(^|/)\.(.+)\.[0-9a-f]{8}\.partial$")
BLOCKS = "blocks"
"""The entry that stands for all blocks of shards, which streaming runs share."""


@dataclass(frozen=True)
class CacheEntry:
    """A file or folder of the cache."""

    path: Path
    kind: str
    size: int
    last_used: float

    @property
    def name(self) -> str:
        return BLOCKS if ".block" in self.path.name else entry_name(self.path)

    def remove(self) -> None:
        """Delete it from the disk."""
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)


def entries() -> Iterator[CacheEntry]:
    """List what the cache holds."""
    folder = cache_folder()
    for path in (*folder.glob("*"), *folder.glob("features/*"), *folder.glob("stream/*")):
        name = UNFINISHED.sub(r"\1\2", path.relative_to(folder).as_posix())
        if kind := next((kind for form, kind in KINDS.items() if re.fullmatch(form, name)), None):
            with suppress(FileNotFoundError):
                size = sum(
                    entry.lstat().st_size for entry in (path, *path.rglob("*")) if entry.is_file()
                )
                yield CacheEntry(path, kind, size, last_used(path))
