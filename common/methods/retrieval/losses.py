"""Losses that compare every embedding of a batch with every other. Each returns one mean.

`z` is (batch, size) and `labels` is (batch,). None needs more memory than batch x batch, and each
is 0 where the batch has no pair to learn from.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.devices import is_free_to_read

# The pairs of a batch, and fast sums over them, for the metric losses.


def gram(x: Tensor) -> Tensor:
    """Return `x @ x.T`, with a faster gradient."""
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
        a = x.index_select(0, anchors)
        p = x.index_select(0, partners)
        terms = ((a + p) @ x.T).sub_(2 * shift).exp_() * self.negative.index_select(0, anchors)
        return terms.sum(1), (a * p).sum(1)

    def mean(self, values: Tensor) -> Tensor:
        """Average the values of the positive pairs."""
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
    """Return the mean of the chosen values, or 0 if there are none."""
    return values.where(chosen, 0).sum() / chosen.sum().clamp(min=1)


# Losses that compare every embedding of a batch with every other. Each returns one mean.

FAR = 1e30
"""Stands in for infinity, whose gradients are NaN."""


def npair(z: Tensor, labels: Tensor) -> Tensor:
    """log(1 + sum over negatives n of exp(a.n - a.p)), for each pair (a, p) (Sohn 2016)."""
    pairs = Positives(labels)
    products = gram(_precise(z))
    rivals = (products + (pairs.negative.to(products.dtype) - 1).mul_(FAR)).logsumexp(
        1, keepdim=True
    )
    return pairs.mean(F.softplus(pairs.of(rivals) - pairs.of(products)))


def l2_penalty(z: Tensor) -> Tensor:
    """Return |a|^2 + |p|^2 for an average pair, the only limit on N-pair's embeddings."""
    return 2 * _precise(z).square().sum(1).mean()


def angular(z: Tensor, labels: Tensor, degrees: float = 45.0) -> Tensor:
    """log(1 + sum over n of exp(4 t (a + p).n - 2 (1 + t) a.p)), t = tan^2 (Wang et al. 2017)."""
    pairs = Positives(labels)
    t = math.tan(math.radians(degrees)) ** 2
    z = _precise(z)
    scaled = z * ((4 * t) ** 0.5 / z.norm(dim=1, keepdim=True).clamp(min=1e-12))
    # Products are now 4 t times cosines. Taking out their limit is the shift of a log-sum-exp.
    sums, pair_products = pairs.rivals(scaled, shift=4 * t)
    rivals = sums.clamp(min=1 / FAR).log() + 8 * t
    return pairs.mean(F.softplus(rivals - (1 + t) / (2 * t) * pair_products))


def triplet(z: Tensor, labels: Tensor, margin: float = 0.2) -> Tensor:
    """d(a, p) - d(a, n) + margin, over the triplets where that is above 0 (Hermans et al. 2017)."""
    positive, negative = masks(labels)
    distances = _distances(z)
    # With each anchor's negatives in order, those that violate a pair's margin are the first few.
    ordered = distances.masked_fill(~negative, FAR).sort(1).values
    reach = distances + margin
    violators = torch.searchsorted(ordered.detach(), reach.detach()) * positive
    sums = F.pad(ordered.cumsum(1), (1, 0)).gather(1, violators)
    return (violators * reach - sums).sum() / violators.sum().clamp(min=1)


def contrastive(z: Tensor, labels: Tensor, margin: float = 0.8) -> Tensor:
    """The mean distance of positives, plus how far negatives inside the margin have come in.

    After Hadsell et al. (2006), with plain distances and each kind of pair averaged by itself.
    """
    positive, negative = masks(labels)
    distances = _distances(z)
    return masked_mean(distances, positive) + masked_mean(
        margin - distances, negative & (distances < margin)
    )


def multi_similarity(
    z: Tensor,
    labels: Tensor,
    margin: float = 0.1,
    alpha: float = 2.0,
    beta: float = 50.0,
    base: float = 0.5,
) -> Tensor:
    """Soft maxima over the pairs within `margin` of the other kind's hardest (Wang et al. 2019)."""
    positive, negative = masks(labels)
    cosines = _cosines(z)
    hardest_positive = cosines.masked_fill(~positive, FAR).amin(1, keepdim=True)
    hardest_negative = cosines.masked_fill(~negative, -FAR).amax(1, keepdim=True)

    def soft_maximum(values: Tensor, mined: Tensor, sharpness: float) -> Tensor:
        return F.softplus((sharpness * values).masked_fill(~mined, -FAR).logsumexp(1)) / sharpness

    pull = soft_maximum(base - cosines, positive & (cosines - margin < hardest_negative), alpha)
    push = soft_maximum(cosines - base, negative & (cosines + margin > hardest_positive), beta)
    return (pull + push).mean()


def _precise(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def _cosines(z: Tensor) -> Tensor:
    return gram(F.normalize(_precise(z)))


def _distances(z: Tensor) -> Tensor:
    """Return distances between unit vectors. The floor keeps the root's slope finite at 0."""
    return (2 - 2 * _cosines(z)).clamp(min=1e-6).sqrt()
