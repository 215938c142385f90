"""`--exact`: a sum of gradients whose rounding does not depend on who computed what.

Floating-point addition depends on its order. Here the order is one binary tree over the
micro-batches' numbers: ((0 + 1) + (2 + 3)) + ((4 + 5) + 6). Each process adds up the whole subtrees
that lie in its share, all exchange those, and each finishes the same tree.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from common.core.batches import shard
from common.core.profiling import phase
from common.training.gradients.summation import GradientSum, flat_gradients, set_gradients
from common.training.loading.loader import LocalBatch

Subtree = tuple[int, int, Any]
"""The number of its first leaf, its count of leaves, and their sum."""


def push(stack: list[Subtree], subtree: Subtree) -> None:
    """Append the next subtree, merging it with its left sibling for as long as that is there."""
    first, leaves, total = subtree
    while stack and stack[-1][1] == leaves and stack[-1][0] % (2 * leaves) == 0:
        first, _, left = stack.pop()
        left += total  # in place, so that the sum needs no memory
        leaves, total = 2 * leaves, left
    stack.append((first, leaves, total))


def merged(subtrees: Iterable[Subtree]) -> list[Subtree]:
    stack: list[Subtree] = []
    for subtree in subtrees:
        push(stack, subtree)
    return stack


def root(subtrees: Iterable[Subtree]) -> Any:
    """Return the whole sum, from subtrees that cover all leaves in order."""
    return reduce(lambda right, left: left + right, [total for *_, total in merged(subtrees)][::-1])


class ExactGradientSum(GradientSum):
    """A `GradientSum` that adds in the fixed order of the tree."""

    def clear(self) -> None:
        super().clear()
        self._stack: list[Subtree] = []
        self._buffers: list[Tensor] = []
        self._used = [False] * len(self.tensors)

    def add(self, number: int) -> None:
        self._used = [a or b for a, b in zip(self._used, super().used(), strict=True)]
        push(self._stack, (number, 1, flat_gradients(self.tensors)))
        super().clear()

    def used(self) -> list[bool]:
        return self._used

    def finish(self, local_batch: LocalBatch) -> None:
        """Get the memory for the exchange now, while running out of it can still be recovered."""
        if (count := self.processes.count) == 1:
            return
        self._layouts = [
            merged((number, 1, 0) for number in shard(local_batch.micro_batch_count, count, rank))
            for rank in range(count)
        ]
        rows = max(len(layout) for layout in self._layouts)
        mine: list[Tensor] = [total for *_, total in self._stack]
        mine += [flat_gradients(self.tensors) for _ in range(rows - len(mine))]  # zeros, as filler
        self._stack = []
        sent = torch.stack(mine)
        self._buffers = [sent, sent.new_empty(count, *sent.shape)]

    @phase("sync")
    def combine(self, local_batch: LocalBatch, used: Sequence[bool]) -> None:
        subtrees = self._stack if self.processes.count == 1 else self._exchange()
        self.processes.together(lambda: set_gradients(self.tensors, root(subtrees)))
        for tensor, flag in zip(self.tensors, used, strict=True):
            if not flag:
                tensor.grad = None
        self._stack, self._buffers = [], []

    def _exchange(self) -> list[Subtree]:
        sent, everyone = self._buffers
        self.processes.gather_into(everyone, sent)
        return [
            (first, leaves, everyone[rank, row])
            for rank, layout in enumerate(self._layouts)
            for row, (first, leaves, _) in enumerate(layout)
        ]
