"""A set of shards as blocks of files, which are fetched when they are needed or soon will be."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from common.core.batches import shard as even_part
from common.core.cache_folder import digest_of
from common.core.errors import UserError
from common.data.cache.decoded import Texts, content_digest
from common.data.files.archives import TAR_ERRORS
from common.data.stream.disk import BlockCache, prefetch
from common.data.stream.formats import is_parquet, is_plain_tar, read_members, read_row_group
from common.data.stream.store import Store, Stored, changed

BLOCKS_WANTED = 1024
SMALLEST_BLOCK_BYTES = 1 << 15
LARGEST_BLOCK_BYTES = 1 << 22
MIN_IN_A_BLOCK = 4
MIN_SHUFFLED = 8
MAX_SHUFFLED = 256
SHUFFLED_SHARE = 32
BYTES_BEFORE_FIRST_STEP = 1 << 30
SHARE_FOR_BLOCKS = 0.95
"""Of `--cache-gb`. The rest is for folders and locks."""
SHARE_AHEAD = 0.7
"""Of that, for the blocks that are being read and those that come next."""
SLOWEST_BYTES_A_SECOND = 1 << 22


def block_bytes(total_bytes: int) -> int:
    """Return the size of a block that suits so much data."""
    return int(np.clip(total_bytes // BLOCKS_WANTED, SMALLEST_BLOCK_BYTES, LARGEST_BLOCK_BYTES))


@dataclass(frozen=True)
class Download:
    """What is fetched whole: a row group, a compressed tar, or one block of a plain one."""

    shard: Stored
    part: int
    column: str
    is_verified: bool
    files: range
    size: int


@dataclass(frozen=True)
class Block:
    """Neighbouring files, which come to the disk and leave it together."""

    key: str
    download: int
    files: range
    size: int


class Shards:
    """The files of some shards, numbered in the order in which they are stored.

    How they are cut into blocks follows from the data alone, and not from the cache's size.
    """

    def __init__(
        self, store: Store, indexes: Mapping[Stored, pa.Table], cache_bytes: int, index_bytes: int
    ) -> None:
        self.store = store
        self.cache_bytes = cache_bytes
        self._index_bytes = index_bytes
        max_bytes = int(SHARE_FOR_BLOCKS * cache_bytes) - index_bytes
        table = pa.concat_tables(indexes.values())
        self.digests = Texts(table["digest"].combine_chunks())
        self.names = Texts(table["name"].combine_chunks())
        self._spans = np.stack([table["start"].to_numpy(), table["size"].to_numpy()], axis=1)
        self.downloads: list[Download] = []
        self.blocks: list[Block] = []
        block_size = block_bytes(sum(shard.size for shard in indexes))
        digests = list(self.digests)
        for download in self._downloads(indexes, block_size):
            for files in _cut(download.files, download.size, block_size):
                size = download.size * len(files) // len(download.files)
                key = digest_of(digests[files.start : files.stop])
                self.blocks.append(Block(key, len(self.downloads), files, size))
            self.downloads.append(download)
        counts = [len(block.files) for block in self.blocks]
        self.block_of = np.repeat(np.arange(len(self.blocks)), counts)
        self.download_of_block = np.array([block.download for block in self.blocks])
        self._download_bytes = max(1, int(np.mean([download.size for download in self.downloads])))
        if (largest := max(block.size for block in self.blocks)) > max_bytes / 2:
            raise UserError(
                f"--cache-gb is too small for {store.url}, which is read in blocks of up to "
                f"{largest / 1e6:.3g} MB. Give at least {self.window_gb(self.default_window):.2g}."
            )
        self.cache = BlockCache(max_bytes)
        self.window = self.default_window

    def _downloads(self, indexes: Mapping[Stored, pa.Table], block_size: int) -> Iterator[Download]:
        first = 0
        for shard, table in indexes.items():
            column, is_verified = (table[name][0].as_py() for name in ("column", "is_verified"))
            parts, counts = np.unique(table["part"].to_numpy(), return_counts=True)
            for part, count in zip(parts.tolist(), counts.tolist(), strict=True):
                whole = range(first, first + count)
                first = first + count
                runs = _cut(whole, shard.size, block_size) if is_plain_tar(shard.name) else [whole]
                for files in runs:
                    sizes = self._spans[files.start : files.stop, 1]
                    size = int(sizes[0] if is_parquet(shard.name) else sizes.sum())
                    yield Download(shard, part, column, is_verified, files, size)

    @property
    def default_window(self) -> int:
        """How many blocks are shuffled together. Each may cost a download before the first step."""
        by_share = np.clip(len(self.blocks) // SHUFFLED_SHARE, MIN_SHUFFLED, MAX_SHUFFLED)
        return min(int(by_share), max(4, BYTES_BEFORE_FIRST_STEP // self._download_bytes))

    def window_gb(self, window: int) -> float:
        """Return the cache in which so many blocks fit, with room for those that come next."""
        mean = float(np.mean([block.size for block in self.blocks]))
        needed = max(2 * window * mean, 3 * max(block.size for block in self.blocks))
        return (needed + self._index_bytes) / SHARE_FOR_BLOCKS / 1e9

    def where(self, number: int) -> str:
        """Name a file for a message, with its shard."""
        shard = self.downloads[self.blocks[self.block_of[number]].download].shard
        return f"{shard.where}/{self.names[number] or f'file {number}'}"

    def content(self, number: int) -> bytes:
        """Return a file's bytes. Its block is fetched if need be."""
        index = int(self.block_of[number])
        block = self.blocks[index]
        read = partial(self.cache.read, block.key, number - block.files.start)
        if (content := read()) is not None:
            return content
        seconds = 5 + self.downloads[block.download].size / SLOWEST_BYTES_A_SECOND
        with self.cache.fetching(digest_of(block.download), seconds):
            if (content := read()) is not None:  # another process has fetched it meanwhile
                return content
            return self._fetch(index)[number - block.files.start]

    def fetch_ahead(self, numbers: np.ndarray) -> None:
        """Keep or fetch the blocks of these files, from the first on and as far as they fit."""
        blocks, firsts = np.unique(self.block_of[numbers], return_index=True)
        wanted = {}
        room = SHARE_AHEAD * self.cache.max_bytes
        for index in blocks[firsts.argsort()].tolist():
            if (room := room - self.blocks[index].size) < 0:
                break
            wanted[self.blocks[index].key] = index
        jobs = [partial(self._prefetch, wanted[key]) for key in self.cache.want(wanted)]
        prefetch(jobs, max(1, BYTES_BEFORE_FIRST_STEP // 2 // self._download_bytes))

    def _prefetch(self, index: int) -> None:
        block = self.blocks[index]
        with self.cache.fetching(digest_of(block.download), 0) as is_ours:
            if is_ours and not self.cache.path(block.key).exists():
                self._fetch(index)

    def _fetch(self, index: int) -> list[bytes]:
        """Return a block's files. Keep it, and what fits of the blocks after it in its download."""
        download = self.downloads[self.blocks[index].download]
        contents = self._download(download)
        kept = [self.blocks[index]]
        room = self.cache.max_bytes / (3 * self.window) - kept[0].size
        for block in self.blocks[index + 1 : index + 1 + len(download.files)]:
            if block.download != kept[0].download or (room := room - block.size) < 0:
                break
            kept.append(block)
        for block in reversed(kept):
            block_contents = contents[block.files.start - download.files.start :][
                : len(block.files)
            ]
            self.cache.write(block.key, block_contents)
        return block_contents

    def _download(self, download: Download) -> list[bytes]:
        """Fetch files, and make sure that they are what the index says. A bit may flip once."""
        shard = download.shard
        files = download.files
        spans = self._spans[files.start : files.stop].tolist()
        for _ in range(2):
            try:
                if is_parquet(shard.name):
                    contents = read_row_group(
                        self.store, shard, download.part, download.column, *spans[0]
                    )
                else:
                    contents = read_members(self.store, shard, spans)
            except (pa.ArrowException, ValueError, IndexError, *TAR_ERRORS):
                continue
            if not download.is_verified:
                self.store.check_unchanged(shard)
                return contents
            if list(map(content_digest, contents)) == self.digests[files.start : files.stop]:
                return contents
        raise changed(shard)


def _cut(files: range, size: int, block_size: int) -> Sequence[range]:
    count = max(1, min(size // block_size, len(files) // MIN_IN_A_BLOCK))
    parts = (even_part(len(files), count, i) for i in range(count))
    return [files[part.start : part.stop] for part in parts]
