"""Networks for one-dimensional signals, after ResNet (Wang, Yan and Oates 2017) and InceptionTime
(Ismail Fawaz et al. 2020). They shorten long series as they go, which those do not.
"""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.models.masked import MaskedNorm, NormedConv, halve_mask, pool_over_time, zero_padding

Network = Literal["residual", "inception"]

SHORTEST_MAP = 24


def halvings_for(length: float) -> int:
    """Return how often series of about this length are halved in the network."""
    return max(0, int(length // SHORTEST_MAP).bit_length() - 1)


class Standardiser(nn.Module):
    """(batch, time, channels) -> each channel and its slope, both at the training data's scale."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(2 * channels))
        self.register_buffer("spread", torch.ones(2 * channels))

    def fit(self, series: Iterable[np.ndarray]) -> None:
        """Take each channel's mean and standard deviation from these series."""
        both = torch.cat([_with_slopes(torch.from_numpy(s)[None].double())[0] for s in series])
        mean = both.nanmean(0)
        std = (both - mean).square().nanmean(0).sqrt()
        self.mean.copy_(mean.nan_to_num())
        self.spread.copy_(std.where(std > 1e-6 * mean.abs(), 1))

    def forward(self, values: Tensor) -> Tensor:
        # A channel that is missing altogether stands at its mean.
        return ((_with_slopes(values) - self.mean) / self.spread).nan_to_num()


class SeriesEncoder(nn.Module):
    """Standardised (batch, time, inputs) -> (batch, features)."""

    def __init__(self, network: Network, inputs: int, width: int, halvings: int) -> None:
        super().__init__()
        self.stem = NormedConv(inputs, width, (1, 9))
        wide = 2 * width
        block = ResidualBlock if network == "residual" else InceptionBlock
        self.blocks = nn.ModuleList([block(width, width), block(width, wide), block(wide, wide)])
        self.halvings = max(0, halvings - 2), int(halvings > 0), int(halvings > 1)
        self.features = 2 * wide

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        # A 2-D convolution on channels-last memory is faster than a 1-D one.
        x = F.silu(self.stem(zero_padding(values[:, None].permute(0, 3, 1, 2), mask), mask))
        for block, halvings in zip(self.blocks, self.halvings, strict=True):
            for _ in range(halvings):
                x = F.avg_pool2d(F.pad(x, (0, 1)) if _may_be_odd(x) else x, (1, 2))
                mask = halve_mask(mask)
            x = block(x, mask)
        return pool_over_time(x[:, :, 0].transpose(1, 2), mask)

    def layers(self) -> list[nn.Module]:
        return [self.stem, *self.blocks]


class ResidualBlock(nn.Module):
    """Convolutions over time, beside a shortcut."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.first = NormedConv(before, after, (1, 7))
        self.second = NormedConv(after, after, (1, 5))
        self.shortcut = NormedConv(before, after, (1, 1)) if before != after else None

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        branch = self.second(F.silu(self.first(x, mask)), mask)
        return F.silu(branch + (self.shortcut(x, mask) if self.shortcut else x))


class InceptionBlock(nn.Module):
    """Two modules, each of which looks through three window lengths side by side."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.first = _Inception(before, after)
        self.second = _Inception(after, after)
        self.shortcut = NormedConv(before, after, (1, 1)) if before != after else None

    forward = ResidualBlock.forward


class _Inception(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        part = after // 4
        self.bottleneck = nn.Conv2d(before, part, 1, bias=False)
        self.windows = nn.ModuleList(
            nn.Conv2d(part, part, (1, size), padding=(0, size // 2), bias=False)
            for size in (5, 11, 23)
        )
        self.direct = nn.Conv2d(before, after - 3 * part, 1, bias=False)
        self.norm = MaskedNorm(after)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        narrow = self.bottleneck(x)
        views = [self.direct(x), *(window(narrow) for window in self.windows)]
        return self.norm(torch.cat(views, dim=1), mask)


def _may_be_odd(x: Tensor) -> bool:
    """Whether time needs padding to be halved. Pooling drops it again where it was not needed."""
    return torch.onnx.is_in_onnx_export() or bool(x.shape[3] % 2)


def _with_slopes(values: Tensor) -> Tensor:
    return torch.cat([values, values - torch.cat([values[:, :1], values[:, :-1]], dim=1)], dim=2)


class InstanceScale(nn.Module):
    """What `--standardise series` does to (batch, time, channels)."""

    def forward(self, values: Tensor) -> Tensor:
        centred = values - values.mean(1, keepdim=True)
        std = centred.square().mean(1, keepdim=True).sqrt()
        return centred / torch.where(std > 0, std, 1.0)
