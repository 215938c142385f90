"""A closed-form embedding: whitening within classes, then the main directions that remain.

What varies among pictures of one thing, such as pose and light, is shrunk. Classes never seen vary
in the same ways, so they gain too (Mikolajczyk and Matas 2007; Radenovic, Tolias and Chum 2019).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import full_precision

SHRINKAGE = 0.3
"""A direction is shrunk if its variance within classes is large beside this share of the mean."""
MOST_ROWS = 4000


class Whitening(nn.Module):
    """(batch, features) -> (batch, size), of about unit length."""

    mean: Tensor
    weight: Tensor

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("weight", torch.zeros(size, features))

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features.device):
            return (features.to(self.mean.dtype) - self.mean) @ self.weight.T

    def fit(self, features: Tensor, labels: Tensor) -> None:
        mean, std = features.mean(0), features.std(0)
        scale = 1 / (std + 0.02 * std.mean() + 1e-5)
        x = (features - mean) * scale
        members = F.one_hot(labels.unique(return_inverse=True)[1]).to(x)
        residuals = x - members @ (members.T @ x / members.sum(0)[:, None])
        variances, axes = _main_axes(residuals)
        floor = SHRINKAGE * residuals.square().mean().clamp(min=1e-6)
        shrunk = (1 + variances / floor).rsqrt() - 1

        def whiten(rows: Tensor) -> Tensor:
            return rows + (rows @ axes.T * shrunk) @ axes

        directions = _main_axes(whiten(x))[1][: len(self.weight)]
        if spare := len(self.weight) - len(directions):  # few images: sketch all that they miss
            generator = torch.Generator().manual_seed(0)
            sketch = torch.randn(spare, len(mean), generator=generator, dtype=torch.float32).to(x)
            sketch -= sketch @ directions.T @ directions
            directions = torch.cat([directions, sketch / max(spare, len(directions)) ** 0.5])
        weight = whiten(directions)
        self.mean.copy_(mean)
        self.weight.copy_(weight * scale / (x @ weight.T).norm(dim=1).mean().clamp(min=1e-6))


def _main_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances of (rows, features) along its principal axes, and those axes."""
    values, vectors = torch.linalg.eigh((rows @ rows.T).double())
    kept = (values > 1e-6 * values[-1].clamp(min=1e-6)).nonzero()[:, 0].flip(0)
    axes = (vectors[:, kept] / values[kept].sqrt()).T.to(rows) @ rows
    return (values[kept] / len(rows)).to(rows), axes
