"""A linear map whose weights are solved for, and get no gradient."""

import torch
from torch import Tensor, nn

from common.core.devices import full_precision


class AffineMap(nn.Module):
    """(batch, features) -> `(features - mean) @ weight.T`, plus any `bias`, in full precision."""

    mean: Tensor
    weight: Tensor
    bias: Tensor | None

    def __init__(self, features: int, outputs: int, has_bias: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("weight", torch.zeros(outputs, features))
        self.register_buffer("bias", torch.zeros(outputs) if has_bias else None)

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features.device):
            outputs = (features.to(self.mean.dtype) - self.mean) @ self.weight.T
            return outputs if self.bias is None else outputs + self.bias

    def assign(self, mean: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        """Take a solution. Outputs beyond the rows of `weight` are 0."""
        self.mean.copy_(mean)
        self.weight.zero_()
        self.weight[: len(weight)] = weight
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias)
