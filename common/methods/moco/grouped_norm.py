"""BatchNorm over several groups of a batch in one pass, which a GPU needs to stay busy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm


class GroupedNorm(_BatchNorm):
    """Gives a BatchNorm the results and the statistics of `groups` passes, one after the other.

    It lays the groups side by side, as if they were more channels (Hoffer et al. 2017).
    """

    groups = 1

    def forward(self: Any, x: Tensor) -> Tensor:
        groups, channels = self.groups, x.shape[1]
        if groups == 1 or not self.training:
            return super().forward(x)
        last = x.movedim(1, -1).unflatten(0, (groups, -1))  # (groups, batch, ..., channels)
        wide = last.movedim(0, -2).flatten(-2).movedim(-1, 1)
        gain, bias = (
            own if own is None else own.repeat(groups) for own in (self.weight, self.bias)
        )
        mean, variance = self.running_mean.new_zeros(2, groups * channels)
        normed = F.batch_norm(wide, mean, variance, gain, bias, True, 1.0, self.eps)
        kept, shares = (1 - self.momentum) ** groups, self._shares(mean)
        with torch.no_grad():
            self.running_mean.addmv_(mean.view(groups, channels).T, shares, beta=kept)
            self.running_var.addmv_(variance.view(groups, channels).T, shares, beta=kept)
        apart = normed.movedim(1, -1).unflatten(-1, (groups, channels)).movedim(-2, 0)
        return apart.flatten(0, 1).movedim(-1, 1)

    def _shares(self: Any, like: Tensor) -> Tensor:
        """Return how much of each group's statistics is left in the running ones at the end."""
        if (key := (self.groups, like.device)) not in vars(self).setdefault("_known_shares", {}):
            ages = torch.arange(self.groups - 1, -1, -1, device=like.device, dtype=like.dtype)
            self._known_shares[key] = self.momentum * (1 - self.momentum) ** ages
        return self._known_shares[key]


class GroupedNorm1d(GroupedNorm, nn.BatchNorm1d):
    """For (batch, channels)."""


class GroupedNorm2d(GroupedNorm, nn.BatchNorm2d):
    """For (batch, channels, height, width)."""


def allow_groups(model: nn.Module) -> bool:
    """Let the plain BatchNorms take groups. Return whether the model has no other kind."""
    norms = [part for part in model.modules() if isinstance(part, _BatchNorm)]
    for norm in norms:
        if type(norm) is nn.BatchNorm2d and norm.momentum and norm.track_running_stats:
            norm.__class__ = GroupedNorm2d
    return all(isinstance(norm, GroupedNorm) for norm in norms)


@contextmanager
def in_groups(model: nn.Module, groups: int) -> Iterator[None]:
    norms = [part for part in model.modules() if isinstance(part, GroupedNorm)]
    for norm in norms:
        norm.groups = groups
    try:
        yield
    finally:
        for norm in norms:
            norm.groups = 1
