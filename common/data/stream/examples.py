"""Streamed files as decoded arrays, and choosing examples that lie in few blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from common.core.batches import evenly_spaced
from common.core.console import say
from common.core.errors import UserError
from common.data.cache.decoded import Decode, Decoded, Texts
from common.data.files.listing import File, Unreadable
from common.data.stream.shards import Shards

DECODED_HELD = 32
MIN_BLOCKS_SAMPLED = 8


@dataclass(frozen=True, slots=True)
class StreamedContent:
    """A streamed file's `read`."""

    shards: Shards
    number: int

    def __call__(self) -> bytes:
        return self.shards.content(self.number)


class StreamedFiles(Decoded):
    """Files in shards, which are fetched and decoded when they are asked for."""

    def __init__(self, shards: Shards, numbers: np.ndarray, decode: Decode, skips: bool) -> None:
        self.shards = shards
        self.numbers = numbers
        self.decode = decode
        self.skips = skips
        digests = list(shards.digests)
        self.digests = Texts.of([digests[number] for number in numbers.tolist()])
        self.places = np.arange(len(numbers))
        self._held: dict[int, np.ndarray] = {}
        self._is_usable: dict[int, bool] = {}

    def __getitem__(self, index: int) -> np.ndarray:
        if (array := self._held.get(index)) is not None:
            return array
        number = int(self.numbers[index])
        try:
            array = self.decode(self.shards.content(number))
        except Unreadable as error:
            raise BadFile(f"{self.shards.where(number)} {error}. {BadFile.REMEDY}") from None
        self._held = dict(list(self._held.items())[1 - DECODED_HELD :]) | {index: array}
        return array

    def is_usable(self, index: int) -> bool:
        """With `--skip-bad-files`, try a file. Without it, a bad one fails when it is used."""
        if self.skips and index not in self._is_usable:
            try:
                self._is_usable[index] = self[index] is not None
            except BadFile as error:
                self._is_usable[index] = False
                say(f"Warning: skipping a file. {str(error).removesuffix(BadFile.REMEDY)}")
        return self._is_usable.get(index, True)

    def extent(self, index: int) -> tuple[int, int]:
        """Give all files of a block the same, so that sorting by size keeps them together."""
        lengths, frame_size, per_byte = self._sampled
        length = lengths[0] if len(set(lengths)) == 1 else round(per_byte * self._bytes(index))
        return max(1, length), max(1, length) * frame_size

    def _bytes(self, index: int) -> float:
        block = self.shards.blocks[self.shards.block_of[self.numbers[index]]]
        return block.size / len(block.files)

    @cached_property
    def _sampled(self) -> tuple[list[int], int, float]:
        some = StreamedExamples(self, self.places).sample(DECODED_HELD)
        lengths = [len(self[index]) for index in some]
        first = self[some[0]]
        return lengths, first.size // len(first), sum(lengths) / sum(map(self._bytes, some))


class BadFile(UserError):
    """A streamed file cannot be decoded."""

    REMEDY = "Pass --skip-bad-files to go on without such files."


@dataclass(frozen=True, eq=False)
class StreamedExamples:
    """For each example of a data set, the streamed file that it comes from."""

    files: StreamedFiles
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, examples: Any) -> "StreamedExamples":
        """Return the examples at these indices."""
        return StreamedExamples(self.files, self.indices[examples])

    @cached_property
    def blocks(self) -> np.ndarray:
        return self.files.shards.block_of[self.files.numbers[self.indices]]

    def is_usable(self, example: int) -> bool:
        """Whether an example can be decoded, or `--skip-bad-files` is not given."""
        return self.files.is_usable(int(self.indices[example]))

    def fetch_ahead(self, examples: Any) -> None:
        """Start to fetch the blocks of examples that will be needed soon."""
        self.files.shards.fetch_ahead(self.files.numbers[self.indices[examples]])

    def sample(self, limit: int) -> list[int]:
        """Return examples from all over the data, at the cost of few downloads."""
        some = _sample(self.files.shards, self.files.numbers[self.indices], limit)
        return [example for example in some if self.is_usable(example)]


def spread_blocks(shards: Shards, blocks: np.ndarray, count: int, turn: float = 0.0) -> np.ndarray:
    """Return `count` evenly spaced ones of `blocks`. `turn` shifts them by part of a space."""

    def spaced(values: np.ndarray, limit: int) -> np.ndarray:
        limit = min(limit, len(values))
        return values[((np.arange(limit) + turn) * len(values) / limit).astype(int)]

    blocks = np.unique(blocks)
    downloads = np.unique(shards.download_of_block[blocks])
    needed = -(-count * len(downloads) // len(blocks))
    chosen = spaced(downloads, max(needed, min(count, shards.default_window)))
    return spaced(blocks[np.isin(shards.download_of_block[blocks], chosen)], count)


def _sample(shards: Shards, numbers: np.ndarray, limit: int) -> list[int]:
    blocks = shards.block_of[numbers]
    needed = -(-limit * len(np.unique(blocks)) // len(numbers))
    count = min(max(needed, MIN_BLOCKS_SAMPLED), 2 * shards.default_window)
    near = np.flatnonzero(np.isin(blocks, spread_blocks(shards, blocks, count)))
    near = near[numbers[near].argsort(kind="stable")][evenly_spaced(len(near), limit)]
    shards.fetch_ahead(numbers[near])
    return near.tolist()


def _numbers(files: Sequence[File]) -> tuple[Shards, np.ndarray] | None:
    if not (files and isinstance(first := files[0].read, StreamedContent)):
        return None
    reads: list[Any] = [file.read for file in files]
    return first.shards, np.array([read.number for read in reads])


def streamed_files(files: Sequence[File], decode: Decode, skips: bool) -> StreamedFiles | None:
    """Return these files as decoded arrays if they are streamed, and else None."""
    found = _numbers(files)
    return StreamedFiles(*found, decode, skips) if found else None


def streamed(arrays: object, indices: Any) -> StreamedExamples | None:
    """Return where these of the arrays lie, if they are streamed."""
    if not isinstance(arrays, StreamedFiles):
        return None
    return StreamedExamples(arrays, np.fromiter(indices, np.int64))


def sample_files(files: Sequence[File], limit: int) -> list[File]:
    """Return evenly spaced files or, of streamed ones, some that take few downloads."""
    found = _numbers(files)
    return [
        files[i] for i in (_sample(*found, limit) if found else evenly_spaced(len(files), limit))
    ]


def sample_indices(examples: StreamedExamples | None, count: int, limit: int) -> list[int]:
    """Return up to `limit` evenly spaced indices or, of a stream, some in few downloads."""
    return examples.sample(limit) if examples else evenly_spaced(count, limit)
