"""The pairs of a batch, and fast sums over them, for the metric losses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.core.devices import is_free_to_read


def gram(x: Tensor) -> Tensor:
    return _Gram.apply(x)


class Positives:
    """The pairs of one class: as a list where that is short and free to make, else as a mask."""

    def __init__(self, labels: Tensor) -> None:
        self.mask, negative = masks(labels)
        self.negative = negative.view(torch.uint8)
        self.listed: tuple[Tensor, ...] = ()
        if is_free_to_read(labels):
            places = np.flatnonzero(self.mask.numpy())  # many times faster than torch's
            if len(places) <= 4 * len(labels):
                self.listed = tuple(map(torch.from_numpy, np.divmod(places, len(labels))))

    def of(self, table: Tensor) -> Tensor:
        """Pick each pair's entry of a (batch, batch) table, or its anchor's of a column."""
        if not self.listed:
            return table
        return table[self.listed] if table.shape[1] > 1 else table[self.listed[0], 0]

    def rivals(self, x: Tensor, shift: float) -> tuple[Tensor, Tensor]:
        """Return each pair's sum over negatives n of exp(a.n - shift) exp(p.n - shift), and a.p.

        Neither depends on a pair's direction, so of a list only one direction is returned.
        """
        if not self.listed:
            products = gram(x)
            return gram((products - shift).exp() * self.negative), products
        forward = self.listed[0] < self.listed[1]
        anchors, partners = (side[forward] for side in self.listed)
        a, p = x.index_select(0, anchors), x.index_select(0, partners)
        terms = ((a + p) @ x.T).sub_(2 * shift).exp_() * self.negative.index_select(0, anchors)
        return terms.sum(1), (a * p).sum(1)

    def mean(self, values: Tensor) -> Tensor:
        return values.sum() / max(len(values), 1) if self.listed else masked_mean(values, self.mask)


class _Gram(torch.autograd.Function):
    """x @ x.T, whose gradient takes one matrix product where autograd takes two."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return x @ x.T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return (gradient + gradient.T) @ context.saved_tensors[0]


def masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (batch, batch) masks of the positive pairs and of the negative ones."""
    same = labels[:, None] == labels
    different = ~same
    return same.fill_diagonal_(False), different


def masked_mean(values: Tensor, chosen: Tensor) -> Tensor:
    return values.where(chosen, 0).sum() / chosen.sum().clamp(min=1)
