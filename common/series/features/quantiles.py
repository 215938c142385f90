"""Quantiles of intervals of a series, its slopes and its spectrum (QUANT; Dempster et al. 2024)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEVELS = 6
VALUES_PER_QUANTILE = 4
MOST_POINTS = 512
MOST_VALUES = 2048
"""Over all channels. With many channels, each is resampled to fewer points."""


class IntervalQuantiles(nn.Module):
    """Resamples each series to one length, so that its intervals are shares of its duration."""

    fourier: Tensor

    def __init__(self, channels: int, length: int) -> None:
        super().__init__()
        self.points = max(8, min(length, MOST_POINTS, MOST_VALUES // channels))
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
            series.gather(1, at[..., None].expand(-1, -1, series.shape[2])) for at in (left, right)
        )
        return before + share * (after - before)


def _interval_quantiles(view: Tensor) -> list[Tensor]:
    """Take the whole, halves, quarters and so on, each overlapping the next by half."""
    points, parts = int(view.shape[2]), []
    for level in range(min(LEVELS, points.bit_length())):
        size = points >> level
        starts = torch.arange(0, points - size + 1, max(1, size // 2), device=view.device)
        intervals = view[:, :, starts[:, None] + torch.arange(size, device=view.device)]
        count = 1 + (size - 1) // VALUES_PER_QUANTILE
        ranks = (
            [at * (size - 1) // (count - 1) for at in range(count)] if count > 1 else [size // 2]
        )
        quantiles = intervals.sort(3).values[..., ranks]
        centred = quantiles[..., 1::2] - intervals.mean(3, keepdim=True)
        parts.append(torch.cat([quantiles[..., ::2], centred], dim=3).flatten(1))
    return parts
