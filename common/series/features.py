"""Features of series that are computed once and never trained: all banks, side by side."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import full_precision
from common.core.keys import key
from common.models.masked import pad_batch
from common.series.encoders import Standardiser
from common.series.filter_banks import Bank, BankShape, HydraBank, RocketBank, ShapeletBank

# Quantiles of intervals of a series, its slopes and its spectrum (QUANT; Dempster et al. 2024).

LEVELS = 6
VALUES_PER_QUANTILE = 4
MAX_POINTS = 512
MAX_VALUES = 2048
"""Over all channels. With many channels, each is resampled to fewer points."""


class IntervalQuantiles(nn.Module):
    """Resamples each series to one length, so that its intervals are shares of its duration."""

    fourier: Tensor

    def __init__(self, channels: int, length: int) -> None:
        super().__init__()
        self.points = max(8, min(length, MAX_POINTS, MAX_VALUES // channels))
        turns = torch.arange(self.points)[:, None] * torch.arange(self.points // 2 + 1)
        angles = 2 * math.pi * (turns % self.points).double() / self.points
        basis = torch.stack([angles.cos(), angles.sin()]).to(torch.get_default_dtype())
        self.register_buffer("fourier", basis, persistent=False)

    def forward(self, series: Tensor, lengths: Tensor) -> Tensor:
        """(batch, time, channels) -> (batch, features)."""
        x = self._resampled(series, lengths).transpose(1, 2)  # (batch, channels, points)
        slopes = x[..., 1:] - x[..., :-1]
        views = (
            x,
            F.avg_pool1d(slopes, 5, 1),
            slopes[..., 1:] - slopes[..., :-1],
            ((x @ self.fourier[0]).square() + (x @ self.fourier[1]).square()).sqrt(),
        )
        return torch.cat([part for view in views for part in _interval_quantiles(view)], dim=1)

    def _resampled(self, series: Tensor, lengths: Tensor) -> Tensor:
        steps = torch.arange(self.points, device=series.device) * (lengths[:, None] - 1)
        left = steps // (self.points - 1)
        share = ((steps - left * (self.points - 1)).to(series.dtype) / (self.points - 1))[..., None]
        right = torch.minimum(left + 1, lengths[:, None] - 1)
        before, after = (
            series.gather(1, i[..., None].expand(-1, -1, series.shape[2])) for i in (left, right)
        )
        return before + share * (after - before)


def _interval_quantiles(view: Tensor) -> list[Tensor]:
    """Take the whole, halves, quarters and so on, each overlapping the next by half."""
    points = int(view.shape[2])
    parts = []
    for level in range(min(LEVELS, points.bit_length())):
        size = points >> level
        starts = torch.arange(0, points - size + 1, max(1, size // 2), device=view.device)
        intervals = view[:, :, starts[:, None] + torch.arange(size, device=view.device)]
        count = 1 + (size - 1) // VALUES_PER_QUANTILE
        ranks = [i * (size - 1) // (count - 1) for i in range(count)] if count > 1 else [size // 2]
        quantiles = intervals.sort(3).values[..., ranks]
        centred = quantiles[..., 1::2] - intervals.mean(3, keepdim=True)
        parts.append(torch.cat([quantiles[..., ::2], centred], dim=3).flatten(1))
    return parts


# Features of series that are computed once and never trained: all banks, side by side.

VIEWS = ("signal", "slopes")
MAX_PLACES = 3000
"""A longer series is looked at in strides."""
EXAMPLES_FOR_A_BANK = 32
CHANNEL_COUNTS = (1, 2, 1, 4)
"""How many channels the banks of one dilation after another take together."""


class FixedFeatures(nn.Module):
    """(batch, time, channels) -> groups of features, each (batch, features).

    With `only_rocket` there are only the cheapest two poolings of random kernels.
    """

    def __init__(self, channels: int, length: int, only_rocket: bool) -> None:
        super().__init__()
        self.channels = channels
        self.length = length
        self.standardise = Standardiser(channels)
        self.banks = nn.ModuleDict({view: self._make_banks(only_rocket) for view in VIEWS})
        self.quantiles = None if only_rocket else IntervalQuantiles(channels, length)

    def _make_banks(self, only_rocket: bool) -> nn.ModuleList:
        if only_rocket:
            return nn.ModuleList(self._kind(partial(RocketBank, with_runs=False), 9, 8, 160))
        return nn.ModuleList(
            [
                *self._kind(partial(RocketBank, with_runs=True), 9, 12, 320),
                *self._kind(HydraBank, 9, 7, 256),
                *self._kind(partial(ShapeletBank, normalises=True), 11, 10, 384),
                *self._kind(partial(ShapeletBank, normalises=False), 11, 4, 256),
            ]
        )

    def _kind(
        self, make: Callable[[BankShape], Bank], taps: int, banks: int, count: int
    ) -> list[Bank]:
        """Make banks whose dilations grow geometrically until they span the usual series."""
        if self.channels > 1:
            banks = 2 * banks
            count = -(-count // (2 * EXAMPLES_FOR_A_BANK)) * EXAMPLES_FOR_A_BANK
        widest = max(1.0, (self.length - 1) / (taps - 1))
        stride = -(-self.length // MAX_PLACES)
        made = []
        for number in range(banks):
            channels = min(self.channels, CHANNEL_COUNTS[number % len(CHANNEL_COUNTS)])
            dilation = int(widest ** (number / (banks - 0.5)))
            made.append(make(BankShape(count, channels, dilation, stride)))
        return made

    def draw(self, examples: Sequence[np.ndarray], seed: int) -> None:
        """Take the scale from the examples, and draw every bank from a few of them."""
        self.standardise.fit(examples)
        generator = torch.Generator().manual_seed(key(seed, "fixed features"))
        views, lengths = self._views(**pad_batch(examples))
        for name, view in views.items():
            unused: list[int] = []
            for bank in self.banks[name].children():
                assert isinstance(bank, Bank)
                if len(unused) < bank.shape.channels:  # every channel gets its turn
                    unused = torch.randperm(self.channels, generator=generator).tolist()
                bank.channels.copy_(torch.tensor([unused.pop() for _ in bank.channels]))
                order = torch.randperm(len(examples), generator=generator)
                rows = order.repeat(EXAMPLES_FOR_A_BANK)[:EXAMPLES_FOR_A_BANK]
                bank.draw(view[rows], lengths[rows], generator)

    def _views(
        self, values: Tensor, mask: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        if mask is None:
            mask = torch.ones_like(values[..., 0], dtype=torch.bool)
        both = self.standardise(values) * mask[..., None]
        return dict(zip(VIEWS, both.split(self.channels, dim=2), strict=True)), mask.sum(1)

    def group_sizes(self) -> dict[str, int]:
        """Return how many features each of `groups` has."""
        groups = self.groups(self.standardise.mean.new_zeros(1, self.length, self.channels))
        return {name: group.shape[1] for name, group in groups.items()}

    def layers(self) -> list[nn.Module]:
        return []

    def groups(self, values: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Return named groups of (batch, features), for a linear probe."""
        # Distances are small differences of large products, which fewer digits would lose.
        with full_precision(values.device):
            views, lengths = self._views(values, mask)
            parts = defaultdict(list)
            for name, view in views.items():
                for bank in self.banks[name].children():
                    for pooling, features in bank(view, lengths).items():
                        parts[f"{name}/{pooling}"].append(features)
            if self.quantiles is not None:
                parts["quantiles"].append(self.quantiles(views["signal"], lengths))
        return {name: torch.cat(part, dim=1) for name, part in parts.items()}
