"""The layers that both models are made of. Tensors are (batch, frames, channels)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import convolves_faster_than_it_multiplies

# Convolution over time with fewer multiplications (Lavin and Gray 2016, arXiv:1509.09308).
#
# Five taps give four outputs from 8 products, and not 20: a tile of inputs and the taps are both
# taken to 8 points, multiplied there, and taken back. That pays on a CPU, for wide layers.

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""The eighth is infinity."""
OUTPUTS = 4
TAPS = 5
TILE = 8
MAX_TAPS = OUTPUTS + TAPS


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


OF_INPUTS = torch.from_numpy(np.linalg.inv(_powers(TILE)).T)
OF_TAPS = torch.from_numpy(_powers(TAPS))
OF_OUTPUTS = torch.from_numpy(_powers(OUTPUTS).T)


def is_faster(taps: int) -> bool:
    """On AMD's CPUs with AVX-512, matrix products are so much slower that nothing is gained."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return 3 <= taps <= MAX_TAPS and not (has_avx512 and convolves_faster_than_it_multiplies())


def tiles_of(x: Tensor, before: int, spare: int = 0) -> Tensor:
    """(batch, frames, channels) -> (points, batch, tiles, channels), from `before` frames earlier.

    The tiles give an output for each frame, and there are `spare` more.
    """
    count = -(-x.shape[1] // OUTPUTS) + spare
    padded = F.pad(x, (0, 0, before, OUTPUTS * (count + 1) - x.shape[1] - before))
    fours = padded.unflatten(1, (count + 1, OUTPUTS)).permute(2, 0, 1, 3)
    return torch.tensordot(OF_INPUTS.to(x), torch.cat([fours[:, :, :-1], fours[:, :, 1:]]), 1)


def convolve(tiles: Tensor, weight: Tensor) -> Tensor:
    """Return (batch, frames, outputs) for an (outputs, taps, channels) weight.

    More than five taps are two convolutions, a tile apart, and use up a spare tile.
    """
    if weight.shape[1] > TAPS:
        first, second = weight.split([OUTPUTS, weight.shape[1] - OUTPUTS], dim=1)
        products = _products(tiles, first)[:, :, :-1] + _products(tiles, second)[:, :, 1:]
    else:
        products = _products(tiles, weight)
    return torch.tensordot(OF_OUTPUTS.to(products), products, 1).permute(1, 2, 0, 3).flatten(1, 2)


def _products(tiles: Tensor, weight: Tensor) -> Tensor:
    at_points = torch.tensordot(OF_TAPS[:, : weight.shape[1]].to(weight), weight, ([1], [1]))
    return torch.bmm(tiles.flatten(1, 2), at_points.mT).unflatten(1, tiles.shape[1:3])


# The layers that both models are made of. Tensors are (batch, frames, channels).


class TimeConv(nn.Module):
    """A convolution over time that keeps `ceil(frames / stride)` frames."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        self.stride = stride
        initial = nn.Conv1d(inputs, outputs, kernel, bias=bias)
        self.weight = nn.Parameter(initial.weight.detach().transpose(1, 2).contiguous())
        self.bias = initial.bias
        self.convolves_on_cpu = inputs * outputs >= 2**16 and convolves_faster_than_it_multiplies()
        is_wide = min(inputs, outputs) >= 128
        self.suits_winograd = is_wide and stride == 1 and is_faster(kernel)

    def takes_tiles(self, x: Tensor) -> bool:
        """Whether to use Winograd's method, for which mixed precision has too few digits."""
        return self.suits_winograd and x.is_cpu and not torch.is_autocast_enabled("cpu")

    def of_tiles(self, tiles: Tensor, before: int, frames: int) -> Tensor:
        """Return the output for `tiles_of(x, before)`."""
        y = convolve(tiles, self.weight).narrow(1, before - self.weight.shape[1] // 2, frames)
        return y if self.bias is None else y + self.bias

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.shape[1]
        if self.takes_tiles(x):
            tiles = tiles_of(x, kernel // 2, spare=int(kernel > TAPS))
            return self.of_tiles(tiles, kernel // 2, x.shape[1])
        if kernel == self.stride == 1 and not (x.is_cpu and self.convolves_on_cpu):
            return F.linear(x, self.weight.flatten(1), self.bias)
        y = F.conv2d(
            x.unsqueeze(1).permute(0, 3, 1, 2),
            self.weight.unsqueeze(1).permute(0, 3, 1, 2),
            self.bias,
            stride=(1, self.stride),
            padding=(0, kernel // 2),
        )
        y = y.permute(0, 2, 3, 1).squeeze(1)
        return y if kernel % 2 else y[:, : -(-x.shape[1] // self.stride)]


def instance_norm(x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    """Give each channel of each example zero mean and unit variance over time.

    With `scale` and `shift`, (batch, 1, channels), it is adaptive (Huang and Belongie 2017).
    """
    normed = _InstanceNorm.apply(x.to(torch.promote_types(x.dtype, torch.float32)))
    return normed if scale is None or shift is None else torch.addcmul(shift, normed, 1 + scale)


class _InstanceNorm(torch.autograd.Function):
    """Written out, its gradient takes a third of the passes over memory that autograd's does."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = x - x.mean(1, keepdim=True)
        inverse = (y * y).mean(1, keepdim=True).add_(1e-5).rsqrt_()
        context.save_for_backward(y.mul_(inverse), inverse)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        y, inverse = context.saved_tensors
        along = (gradient * y).mean(1, keepdim=True)
        return (
            (gradient - gradient.mean(1, keepdim=True)).addcmul_(y, along, value=-1).mul_(inverse)
        )
