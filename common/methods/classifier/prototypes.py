"""Prototypes of normal examples' features, and how far an input is from them.

A whole example is compared after partial whitening. A picture is also compared patch by patch,
since a defect is small (Roth et al. 2022; Damm et al. 2025). Those methods keep the training
patches. Here they are clustered, and a prototype is kept only if it is a mean of several examples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.core.batches import evenly_spaced
from common.core.devices import full_precision
from common.models.linear_maps import main_axes, tamed

MIN_MEMBERS = 3
EXAMPLES_FOR_A_PROTOTYPE = 4
MAX_PROTOTYPES = 256
PATCH_PROTOTYPES = 512
COARSER = 8
"""A coarse model has so many times fewer prototypes, and so none to spare for a few faults."""
PATCHES_CLUSTERED = 16_384
WORST_PATCHES = 0.01
"""A picture's score is the mean distance of this fraction of its patches."""
K_MEANS_ROUNDS = 8
AXES = 64
STD_FLOOR = 0.15
"""A feature's spread is raised by this fraction of its group's, so that a constant one is tame."""
WHITENED_TO = 0.01
"""An axis is whitened down to this fraction of the variance that the main axes leave."""
ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class FeatureLayout:
    """A row of features: groups that sum up the whole example, and then any patches."""

    groups: Sequence[int]
    patches: int
    patch_size: int
    prototypes: int
    """Of whole examples."""

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return (batch, features) of the whole, and (batch, patches, patch_size)."""
        size = sum(self.groups)
        return features[:, :size], features[:, size:].unflatten(1, (self.patches, self.patch_size))


def prototypes_for(examples: int) -> int:
    """Return how many prototypes of whole examples so many get."""
    return max(1, min(MAX_PROTOTYPES, examples // EXAMPLES_FOR_A_PROTOTYPE))


class Prototypes(nn.Module):
    """A row of features -> its log distances: the whole example's, and any worst patches'."""

    mean: Tensor
    scale: Tensor
    axes: Tensor
    centres: Tensor
    patch_centres: Tensor

    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()
        self.layout = layout
        size = sum(layout.groups)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.zeros(size))
        self.register_buffer("axes", torch.zeros(AXES, size))
        self.register_buffer("centres", torch.zeros(layout.prototypes, size))
        if layout.patches:
            self.register_buffer("patch_centres", torch.zeros(PATCH_PROTOTYPES, layout.patch_size))

    def forward(self, features: Tensor) -> Tensor:
        """(batch, features) -> (batch, 1), or for pictures (batch, 2)."""
        with full_precision(features.device):
            distances = [_nearest(self.embed(features), self.centres)]
        if self.layout.patches:
            worst = math.ceil(WORST_PATCHES * self.layout.patches)
            distances.append(self.patch_distances(features).topk(worst).values.mean(1))
        return torch.stack(distances, dim=1).log()

    def patch_distances(self, features: Tensor) -> Tensor:
        """Return each patch's squared distance to its nearest prototype, (batch, patches)."""
        with full_precision(features.device):
            return _nearest(self.layout.split(features)[1].to(self.mean.dtype), self.patch_centres)

    def in_parts(self, features: Tensor, rows: Tensor) -> Tensor:
        """Like calling it on these rows, in little memory."""
        return torch.cat([self(features[some]) for some in rows.split(ROWS_AT_ONCE)])

    def embed(self, features: Tensor) -> Tensor:
        """Return the whole example in the space of its prototypes."""
        whole = features[:, : sum(self.layout.groups)].to(self.mean.dtype)
        with full_precision(features.device):
            return self._whitened(self._standardised(whole))

    def _standardised(self, whole: Tensor) -> Tensor:
        return tamed((whole - self.mean) * self.scale)

    def _whitened(self, x: Tensor) -> Tensor:
        return x - x @ self.axes.T @ self.axes

    def learn(self, features: Tensor, rows: Tensor, is_coarse: bool = False) -> None:
        """Take the prototypes from these rows of the features."""
        whole = features[rows, : sum(self.layout.groups)].to(self.mean.dtype)
        self.mean.copy_(whole.mean(0))
        stds = whole.std(0, correction=0).split(list(self.layout.groups))
        self.scale.copy_(1 / torch.cat([std + STD_FLOOR * std.mean() + 1e-5 for std in stds]))
        x = self._standardised(whole)
        self._learn_axes(x - x.mean(0), is_coarse)
        fewer = COARSER if is_coarse else 1
        count = math.ceil(min(len(self.centres), prototypes_for(len(x))) / fewer)
        _fill(self.centres, shared_centres(self._whitened(x), rows, count))
        if patches := self.layout.patches:
            total = len(rows) * patches
            order = torch.randperm(total, generator=torch.Generator().manual_seed(0))
            drawn = order[: PATCHES_CLUSTERED // fewer].to(rows.device)
            owners = rows[drawn // patches]
            points = self.layout.split(features)[1][owners, drawn % patches].to(self.mean.dtype)
            _fill(self.patch_centres, shared_centres(points, owners, PATCH_PROTOTYPES // fewer))

    def _learn_axes(self, centred: Tensor, is_coarse: bool) -> None:
        """Shrink the directions in which normal examples vary most."""
        self.axes.zero_()
        count = min(AXES, len(centred) // 2, centred.shape[1] // 2)
        if is_coarse or not count:  # a few faults would get an axis of their own
            return
        axes, stds = main_axes(centred, count)
        rest = (centred.square().sum(1).mean() - stds.square().sum()).clamp(min=1e-6)
        removed = 1 - (1 + stds.square() / (WHITENED_TO * rest)).rsqrt()
        self.axes[: len(stds)] = (axes * removed.sqrt()).T


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    to_centres = centres.square().sum(1) - 2 * points @ centres.T
    return (points.square().sum(-1) + to_centres.amin(-1)).clamp(min=1e-4)


def _fill(buffer: Tensor, centres: Tensor) -> None:
    """Repeat the centres, which changes no distance, until the buffer is full."""
    buffer.copy_(centres[torch.arange(len(buffer), device=centres.device) % len(centres)])


def shared_centres(points: Tensor, owners: Tensor, count: int) -> Tensor:
    """Return at most `count` centres by k-means, each the mean of points of several `owners`."""
    centres = points[evenly_spaced(len(points), count)]
    for _ in range(K_MEANS_ROUNDS):
        chosen = (centres.square().sum(1) - 2 * points @ centres.T).argmin(1)
        pairs = torch.stack([chosen, owners]).unique(dim=1)
        is_shared = pairs[0].bincount(minlength=len(centres)) >= MIN_MEMBERS
        if not is_shared.any():
            return points.mean(0, keepdim=True)
        sums = torch.zeros_like(centres).index_add_(0, chosen, points)
        centres = sums[is_shared] / chosen.bincount(minlength=len(centres))[is_shared, None]
    return centres
