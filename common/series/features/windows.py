"""What the banks of fixed filters share: dilated windows of a series, and sums over them.

A series is (batch, time, channels) with zeros after its end, and `lengths` is (batch,).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import is_captured

RESPONSES_IN_CACHE = 1 << 17
"""A CPU works on about this many responses at a time, so that they stay in its cache."""
MOST_SORTED = 256


@dataclass(frozen=True)
class BankShape:
    """The sizes of a bank: `count` filters, each over `channels` channels."""

    count: int
    channels: int
    dilation: int
    stride: int


class Bank(nn.Module):
    """Filters of one dilation on a few channels. `forward` gives a tensor for each pooling."""

    taps = 9
    channels: Tensor
    weight: Tensor

    def __init__(self, shape: BankShape, extra_inputs: int) -> None:
        super().__init__()
        self.shape, self.span = shape, shape.dilation * (self.taps - 1)
        self.register_buffer("channels", torch.arange(shape.channels))
        inputs = shape.channels * self.taps + extra_inputs
        self.register_buffer("weight", torch.zeros(inputs, shape.count))

    def draw(self, series: Tensor, lengths: Tensor, generator: torch.Generator) -> None:
        """Draw the filters at random, and take their thresholds from these examples."""
        raise NotImplementedError

    def starts(self, series: Tensor) -> Tensor:
        return torch.arange(0, series.shape[1], self.shape.stride, device=series.device)

    def windows(self, series: Tensor, before: int) -> Tensor:
        """Return (batch, places, channels, taps). Each begins `before` points before its place."""
        padded = F.pad(series.index_select(2, self.channels), (0, 0, before, self.span - before))
        starts = range(0, self.span + 1, self.shape.dilation)
        taps = [padded[:, at : (at - self.span) or None : self.shape.stride] for at in starts]
        return torch.stack(taps, dim=3)

    def in_parts(self, pool: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply `pool` to (batch, places, ...) inputs, on a CPU to a few examples at a time."""
        if inputs[0].device.type != "cpu" or is_captured():
            return pool(*inputs)
        size = max(1, RESPONSES_IN_CACHE // (inputs[0].shape[1] * self.shape.count))
        parts = zip(*(tensor.split(size) for tensor in inputs), strict=True)
        return torch.cat([pool(*part) for part in parts])


def shares_of(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a (batch, places) mask into weights that average over its places."""
    weights = mask.to(dtype)
    return weights / weights.sum(1, keepdim=True).clamp(min=1)


def masked_quantiles(values: Tensor, mask: Tensor, levels: Tensor) -> Tensor:
    """Return a quantile of each row of (rows, places), among the places that `mask` keeps."""
    stride = -(-values.shape[1] // MOST_SORTED)
    values, mask = values[:, ::stride], mask[:, ::stride]
    ordered = values.masked_fill(~mask, torch.inf).sort(1).values
    return ordered.gather(1, (levels * mask.sum(1)).long()[:, None])[:, 0]
