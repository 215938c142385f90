"""Linear maps that are solved for: the layer that holds one, and principal components."""

import torch
from torch import Tensor, nn

from common.core.devices import full_precision

# A linear map whose weights are solved for, and get no gradient.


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


def mean_and_scale(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return what standardises (rows, features). One that hardly varies does not then dominate."""
    std = features.std(0)
    return features.mean(0), 1 / (std + 0.02 * std.mean() + 1e-5)


def tamed(x: Tensor) -> Tensor:
    """Take the inverse hyperbolic sine, so that a few wild features do not decide a distance."""
    return x.sign() * (x.abs() + (x.square() + 1).sqrt()).log()


# Principal component analysis: exact for few rows, and by a randomised SVD for many.

SPARE_AXES = 16
ROUNDS = 2


def main_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return at most `count` axes of (rows, features) as columns, and the std along each.

    They come from a randomised SVD (Halko et al. 2011).
    """
    shape = len(centred), min(count + SPARE_AXES, *centred.shape)
    sketch = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(centred)
    for _ in range(ROUNDS):
        sketch = torch.linalg.qr(centred @ (centred.T @ sketch)).Q
    axes, lengths, _ = torch.linalg.svd(centred.T @ sketch, full_matrices=False)
    axes = axes * axes.gather(0, axes.abs().argmax(0)[None]).sign()  # which an SVD leaves open
    kept = max(1, min(count, int((lengths > 1e-4 * lengths[0]).sum())))
    return axes[:, :kept], lengths[:kept].clamp(min=1e-12) / len(centred) ** 0.5


def exact_main_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances of (rows, features) along its principal axes, and those axes."""
    values, vectors = torch.linalg.eigh((rows @ rows.T).double())
    kept = (values > 1e-6 * values[-1].clamp(min=1e-6)).nonzero()[:, 0].flip(0)
    axes = (vectors[:, kept] / values[kept].sqrt()).T.to(rows) @ rows
    return (values[kept] / len(rows)).to(rows), axes
