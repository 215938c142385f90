"""Which examples a step takes, and how they are divided among micro-batches and processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from common.core.randomness import generator

if TYPE_CHECKING:
    from torch import Tensor

TensorDict = dict[str, "Tensor"]


@dataclass(frozen=True)
class Examples:
    """The examples of one micro-batch, as `Task.load` receives them."""

    indices: Sequence[int]
    """Which examples of the training data these are."""
    positions: range
    """Where they stand in the step's whole batch."""
    step: int
    seed: int
    may_defer: bool = False
    """A GPU will get the micro-batch, so a `Deferred` may stand in it for a tensor."""

    def generators(self, stream: str = "augmentation") -> list[np.random.Generator]:
        """Return a generator for each example, whose draws no micro-batch size changes."""
        return [generator(self.seed, stream, self.step, i) for i in self.positions]


def shuffled_batch(size: int, batch_size: int, seed: int, step: int) -> list[int]:
    """Return the step's slice of an endless row of epochs, each a new permutation.

    A batch may straddle two epochs, so every batch is full and no example is ever dropped.
    """
    start = (step - 1) * batch_size
    stop = step * batch_size
    batch: list[int] = []
    while start < stop:
        epoch, offset = divmod(start, size)
        part = _permutation(size, seed, epoch)[offset : offset + stop - start]
        batch += part.tolist()
        start += len(part)
    return batch


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, "order", epoch).permutation(size)


def chunks(count: int, size: int) -> list[range]:
    """Split `range(count)` into consecutive ranges of `size`. The last may be shorter."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def batches_by_size(sizes: Sequence[int], limit: int, max_values: int) -> list[list[int]]:
    """Group indices into batches that need little padding and hold at most `max_values`."""
    batches: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        count = len(batches[-1]) if batches else limit
        if count == limit or (count + 1) * sizes[index] > max_values:
            batches.append([])
        batches[-1].append(index)
    return batches


def evenly_spaced(count: int, limit: int = 10) -> list[int]:
    """Return at most `most` indices, evenly spaced over `range(count)`."""
    taken = min(count, limit)
    return [turn * count // taken for turn in range(taken)]


def shard(count: int, processes: int, rank: int) -> range:
    """Return this process's part of `range(count)`. Parts differ by at most one, or are empty."""
    each, extra = divmod(count, processes)
    start = rank * each + min(rank, extra)
    size = each + 1 if rank < extra else each
    return range(start, start + size)


def class_batch(
    members: Sequence[np.ndarray], batch_size: int, per_class: int, seed: int, step: int
) -> list[int]:
    """Draw a batch of P classes with K examples each. `members` lists each class's examples.

    With too few classes, all take part and share the batch. A class with too few examples gives
    each once before it gives any twice.
    """
    rng = generator(seed, "classes", step)
    count = min(len(members), max(2, batch_size // per_class))
    batch: list[int] = []
    for turn, chosen in enumerate(rng.choice(len(members), count, replace=False)):
        candidates = members[chosen]
        wanted = len(shard(batch_size, count, turn))
        batch += np.resize(
            rng.choice(candidates, min(wanted, len(candidates)), replace=False), wanted
        ).tolist()
    return batch


def similar_length_batch(
    lengths: Sequence[int], batch_size: int, pool: int, seed: int, step: int
) -> list[int]:
    """Return a batch that needs little padding.

    The shuffled batches of `pool` steps are sorted by length together, and dealt out again.
    """
    turn, place = divmod(step - 1, pool)
    pooled = shuffled_batch(len(lengths), pool * batch_size, seed, turn + 1)
    pooled.sort(key=lengths.__getitem__)
    start = batch_size * int(generator(seed, "lengths", turn).permutation(pool)[place])
    return pooled[start : start + batch_size]
