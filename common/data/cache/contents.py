"""What the cache holds, and removing what no live command uses."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from common.core.cache_folder import cache_folder, entry_name, last_used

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
    path: Path
    kind: str
    size: int
    last_used: float

    @property
    def name(self) -> str:
        return BLOCKS if ".block" in self.path.name else entry_name(self.path)

    def remove(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)


def entries() -> Iterator[CacheEntry]:
    folder = cache_folder()
    for path in (*folder.glob("*"), *folder.glob("features/*"), *folder.glob("stream/*")):
        name = UNFINISHED.sub(r"\1\2", path.relative_to(folder).as_posix())
        if kind := next((kind for form, kind in KINDS.items() if re.fullmatch(form, name)), None):
            with suppress(FileNotFoundError):
                size = sum(own.lstat().st_size for own in (path, *path.rglob("*")) if own.is_file())
                yield CacheEntry(path, kind, size, last_used(path))
