"""Where the cache lies, and holding a file of it against other commands."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import datasets
from filelock import FileLock

from common.core.errors import UserError
from common.core.storage import expand_home, writing

CACHE_REMEDY = "That is the cache: make room there, or name another folder in LOCKSTEP_CACHE."


def cache_folder() -> Path:
    default = Path(datasets.config.HF_DATASETS_CACHE) / "lockstep"
    return expand_home(os.environ.get("LOCKSTEP_CACHE") or default)


def digest_of(*values: object) -> str:
    """Return a short digest of plain values, for a data fingerprint."""
    return sha256(repr(values).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a file of the cache against other commands."""
    with writing(path.parent, UserError, CACHE_REMEDY):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
