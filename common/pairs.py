"""The pairs of a batch, and fast sums over them, for the metric losses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.devices import is_free_to_read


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
        """Each pair's entry of a (batch, batch) table, or its anchor's of a (batch, 1) column."""
        if not self.listed:
            return table
        return table[self.listed] if table.shape[1] > 1 else table[self.listed[0], 0]

    def rivals(self, x: Tensor, shift: float) -> tuple[Tensor, Tensor]:
        """For each pair: the sum over negatives n of exp(a.n - shift) exp(p.n - shift), and a.p."""
        if self.listed:
            return _ListedRivals.apply(x, shift, self.negative, *self.listed)
        products = gram(x)
        return gram((products - shift).exp() * self.negative), products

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


class _ListedRivals(torch.autograd.Function):
    """Written out to work in place: autograd's tables cost more to allocate than to compute.

    The list must hold each pair in both directions, sorted by anchor.
    """

    @staticmethod
    def forward(
        context: Any, x: Tensor, shift: float, negative: Tensor, anchors: Tensor, partners: Tensor
    ) -> tuple[Tensor, Tensor]:
        table = x @ x.T
        own = table[anchors, partners]
        table.sub_(shift).exp_().mul_(negative)
        terms = table.index_select(0, anchors).mul_(table.index_select(0, partners))
        context.save_for_backward(x, terms, anchors, partners)
        return terms.sum(1), own

    @staticmethod
    def backward(context: Any, of_sums: Tensor, of_own: Tensor) -> tuple[Tensor | None, ...]:
        x, terms, anchors, partners = context.saved_tensors
        both = of_sums + of_sums[partners.argsort(stable=True)]  # that of (a, p) and of (p, a)
        table = x.new_zeros(len(x), len(x)).index_add_(0, anchors, both[:, None] * terms)
        table[anchors, partners] = of_own
        return (table @ x).addmm_(table.T, x), None, None, None, None


def masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, batch) each: two examples of one class, and two of different classes."""
    same = labels[:, None] == labels
    different = ~same
    return same.fill_diagonal_(False), different


def masked_mean(values: Tensor, chosen: Tensor) -> Tensor:
    return values.where(chosen, 0).sum() / chosen.sum().clamp(min=1)
