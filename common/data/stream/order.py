"""Which streamed examples a step takes, and which validate, so that few blocks are fetched."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from common.core.batches import class_batch
from common.core.console import notice
from common.core.errors import UserError
from common.core.randomness import generator
from common.data.stream.examples import StreamedExamples, spread_blocks
from common.settings.config import Config

# The order in which streamed examples are trained on: a function of the seed and the step.

BATCHES_AHEAD = 4
WINDOWS_CHECKED = 8


class StreamOrder:
    """Shuffled epochs that need only a window of blocks at a time.

    An epoch cuts the stored order into as many segments as the window has blocks, and takes from
    all of them in turn. So a batch comes from all over the data, even if that is sorted by class.
    Within a segment the downloads come in a random order, and so do the examples within a block.
    """

    def __init__(self, examples: StreamedExamples, config: Config) -> None:
        self.examples = examples
        self.batch_size = config.batch_size
        self.seed = config.seed
        shards = examples.files.shards
        block_count = len(np.unique(examples.blocks))
        self.window = shards.window = min(
            config.shuffle_blocks or shards.default_window, block_count
        )
        self._in_window = len(examples) * self.window // block_count
        self._epochs: dict[int, np.ndarray] = {}
        if (needed := shards.window_gb(self.window)) * 1e9 > 1.5 * shards.cache_bytes:
            notice(
                f"Warning: the {self.window} blocks that are shuffled together do not fit in the "
                f"cache, and will be fetched again and again. Give --cache-gb {needed:.2g}."
            )

    def __call__(self, step: int) -> list[int]:
        """Return a step's batch, and start fetching what follows."""
        return self.stretch((step - 1) * self.batch_size, self.batch_size)

    def stretch(self, start: int, count: int) -> list[int]:
        """Return `count` examples of the endless order, and start fetching what follows."""
        examples = self._ahead(start, count)[:count].tolist()
        return [self._usable(example, start + i) for i, example in enumerate(examples)]

    def at(self, start: int, count: int) -> np.ndarray:
        """Return `count` examples from this position in the endless row of epochs."""
        parts = []
        stop = start + count
        while start < stop:
            epoch, offset = divmod(start, len(self.examples))
            parts.append(self._epoch(epoch)[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def _ahead(self, start: int, count: int) -> np.ndarray:
        more = min(len(self.examples), self._in_window + BATCHES_AHEAD * self.batch_size)
        self.examples.fetch_ahead(coming := self.at(start, count + more))
        return coming

    def _usable(self, example: int, place: int) -> int:
        """Put the next example that can be used in the place of one that cannot."""
        if self.examples.is_usable(example):
            return example
        others = (int(self.at(place + i, 1)[0]) for i in range(len(self.examples)))
        return next(filter(self.examples.is_usable, others), example)

    def _epoch(self, epoch: int) -> np.ndarray:
        if epoch not in self._epochs:
            self._epochs = dict(list(self._epochs.items())[-1:]) | {epoch: self._shuffled(epoch)}
        return self._epochs[epoch]

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = generator(self.seed, "stream", epoch)
        blocks = self.examples.blocks
        count = len(self.examples)
        shards = self.examples.files.shards
        noise = rng.random(count)
        stored = np.roll(np.lexsort((noise, blocks)), rng.integers(count))
        segments = np.arange(count) * self.window // count
        turns = rng.permutation(len(shards.downloads))[shards.download_of_block[blocks[stored]]]
        by_segment = stored[np.lexsort((turns, segments))]
        ranks = np.arange(count) - segments.searchsorted(segments)
        return by_segment[np.argsort(ranks + rng.random(count))]

    def near(self, step: int) -> np.ndarray:
        """Return all examples of the blocks that are open at a step, and fetch what follows."""
        self._ahead(start := (step - 1) * self.batch_size, self.batch_size + 2 * self.window)
        return self.open_at(start)

    @cached_property
    def _by_block(self) -> tuple[np.ndarray, np.ndarray]:
        examples = self.examples.blocks.argsort(kind="stable")
        return examples, self.examples.blocks[examples]

    def open_at(self, start: int) -> np.ndarray:
        """Return the examples of the blocks that are open at this position."""
        examples, their_blocks = self._by_block
        coming = self.at(start, max(self.batch_size, 2 * self.window))
        blocks = np.unique(self.examples.blocks[coming])
        ends = their_blocks.searchsorted(blocks), their_blocks.searchsorted(blocks, "right")
        return np.concatenate([examples[a:b] for a, b in zip(*ends, strict=True)])


class StreamedClassBatches:
    """Batches of several examples from each of several classes, among the blocks that are open."""

    def __init__(self, order: StreamOrder, classes: np.ndarray, per_class: int) -> None:
        self.order = order
        self.classes = classes
        self.per_class = per_class
        starts = np.arange(WINDOWS_CHECKED) * len(classes) // WINDOWS_CHECKED
        windows = [order.open_at(int(start)) for start in starts]
        paired = [
            sum(len(member) for member in self._members(w) if len(member) > 1) for w in windows
        ]
        _, sizes = np.unique(classes, return_counts=True)
        possible = sizes[sizes > 1].sum() / len(classes)
        if sum(paired) < 0.5 * possible * sum(map(len, windows)):
            raise UserError(
                "A batch needs several images of a class, and in these shards they lie too far "
                "apart to be streamed together. Write the data with `lockstep pack`, which keeps "
                "them side by side, or raise --shuffle-blocks."
            )

    def __call__(self, step: int) -> list[int]:
        order = self.order
        near = order.near(step)
        if order.examples.files.skips:
            near = near[[order.examples.is_usable(example) for example in near.tolist()]]
        members = self._members(near)
        paired = [member for member in members if len(member) > 1]
        members = paired if len(paired) > 1 else members
        return class_batch(members, order.batch_size, self.per_class, order.seed, step)

    def _members(self, examples: np.ndarray) -> list[np.ndarray]:
        examples = examples[self.classes[examples].argsort(kind="stable")]
        return np.split(examples, np.flatnonzero(np.diff(self.classes[examples])) + 1)


def stream_order(examples: StreamedExamples | None, config: Config) -> StreamOrder | None:
    """Return the order of streamed examples, or None for data that is not streamed."""
    return StreamOrder(examples, config) if examples else None


# Validation data that lies in few blocks, so that a validation need not fetch all the data.

MAX_HELD_OUT = 10_000
MAX_BLOCKS_SHARE = 8
MIN_BLOCKS = 32
MAX_BLOCKS = 512


def in_few_blocks(
    examples: StreamedExamples,
    sides: tuple[list[int], list[int]],
    labels: Sequence[Iterable[str]],
    has_groups: bool,
    seed: int,
) -> tuple[list[int], list[int]]:
    """Turn the usual indices for training and for validation into ones that suit a stream."""
    kept, held = sides
    trained, validated = (_labels_of(side, labels) for side in sides)
    if has_groups or (validated and not trained & validated):
        return kept, _subsampled(examples, np.array(held))

    blocks = examples.blocks
    block_count = len(np.unique(blocks))
    count = round(min(len(held), MAX_HELD_OUT) * block_count / len(blocks))
    if block_count < 2:
        return sides
    turn = generator(seed, "held blocks").random()
    chosen = spread_blocks(examples.files.shards, blocks, min(max(count, 1), block_count - 1), turn)
    is_held = np.isin(blocks, chosen)
    if labels:  # a class that lies in those blocks alone must be trained on
        trained = _labels_of(np.flatnonzero(~is_held).tolist(), labels)
        for index in np.flatnonzero(is_held).tolist():
            is_held[index] = set(labels[index]) - {""} <= trained
    return np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()


def _labels_of(indices: Sequence[int], labels: Sequence[Iterable[str]]) -> set[str]:
    return {name for i in indices for name in labels[i]} - {""} if labels else set()


def _subsampled(examples: StreamedExamples, held: np.ndarray) -> list[int]:
    """Of whole classes or groups, keep what lies in the blocks that hold most of them."""
    limit = np.clip(len(np.unique(examples.blocks)) // MAX_BLOCKS_SHARE, MIN_BLOCKS, MAX_BLOCKS)
    blocks, counts = np.unique(examples.blocks[held], return_counts=True)
    richest = np.argsort(-counts, kind="stable")[:limit]
    richest = richest[: 1 + counts[richest].cumsum().searchsorted(MAX_HELD_OUT)]
    taken = held[np.isin(examples.blocks[held], blocks[richest])]
    if len(taken) < len(held):
        notice(
            f"Of the {len(held):,} examples that are held out, {len(taken):,} lie close enough "
            "together to be validated on. The others are not used."
        )
    return taken.tolist()
