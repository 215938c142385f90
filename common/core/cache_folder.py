"""Where the cache lies, and holding its entries against other commands and against pruning."""

import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME

from common.core.errors import UserError
from common.core.storage import expand_home, writing

CACHE_REMEDY = "That is the cache: make room there, or name another folder in LOCKSTEP_CACHE."
LEASES = "in-use"
"""The folder in which each live process lists the entries that it uses, and holds a lock."""

_leases: dict[tuple[int, Path], tuple[FileLock, set[str]]] = {}
_leasing = threading.Lock()


def cache_folder() -> Path:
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
    folder, name = cache_folder() / LEASES, entry_name(path)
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
    folder, names = cache_folder() / LEASES, set[str]()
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
