"""The layers that both models are made of. Tensors are (batch, frames, channels)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import convolves_faster_than_it_multiplies
from common.methods.vae import winograd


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
        self.suits_winograd = is_wide and stride == 1 and winograd.is_faster(kernel)

    def takes_tiles(self, x: Tensor) -> bool:
        """Whether to use Winograd's method, for which mixed precision has too few digits."""
        return self.suits_winograd and x.is_cpu and not torch.is_autocast_enabled("cpu")

    def of_tiles(self, tiles: Tensor, before: int, frames: int) -> Tensor:
        """Return the output for `winograd.tiles_of(x, before)`."""
        y = winograd.convolve(tiles, self.weight).narrow(
            1, before - self.weight.shape[1] // 2, frames
        )
        return y if self.bias is None else y + self.bias

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.shape[1]
        if self.takes_tiles(x):
            tiles = winograd.tiles_of(x, kernel // 2, spare=int(kernel > winograd.TAPS))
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
