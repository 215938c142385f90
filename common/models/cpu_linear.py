"""Linear layers as convolutions, which torch computes twice as fast on AMD's CPUs with AVX-512."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import convolves_faster_than_it_multiplies, is_free_to_read

FEWEST_TOKENS = 32
"""Of one example, so that the kernel does not depend on the batch."""


class ConvolvingLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        is_plain = is_free_to_read(x) and not torch.is_autocast_enabled("cpu")
        if not is_plain or x.dtype != torch.float32 or x.ndim != 3 or x.shape[1] < FEWEST_TOKENS:
            return super().forward(x)
        row = x.reshape(1, 1, -1, self.in_features).permute(0, 3, 1, 2)
        # A dilation changes nothing of one tap, but has torch choose oneDNN on one thread too.
        y = F.conv2d(row, self.weight[:, :, None, None], self.bias, dilation=2)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:2], self.out_features)


def suit_to_cpu(model: nn.Module) -> nn.Module:
    """Have the model's linear layers convolve, where this machine's CPU gains by that."""
    if (
        convolves_faster_than_it_multiplies()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    ):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = ConvolvingLinear
    return model
