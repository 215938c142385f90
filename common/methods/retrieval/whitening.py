"""A closed-form embedding: whitening within classes, then the main directions that remain.

What varies among pictures of one thing, such as pose and light, is shrunk. Classes never seen vary
in the same ways, so they gain too (Mikolajczyk and Matas 2007; Radenovic, Tolias and Chum 2019).
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.models.pca import exact_main_axes

FIRST_SCALE = 12


def mean_and_scale(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return what standardises (rows, features). One that hardly varies does not then dominate."""
    std = features.std(0)
    return features.mean(0), 1 / (std + 0.02 * std.mean() + 1e-5)


def within_class_whitening(
    x: Tensor, labels: Tensor, shrinkage: float
) -> Callable[[Tensor], Tensor]:
    """Return the symmetric map that shrinks the directions in which `x` varies within a class.

    A direction is shrunk if that variance is large beside `shrinkage` times the mean one.
    """
    members = F.one_hot(labels.unique(return_inverse=True)[1]).to(x)
    residuals = x - members @ (members.T @ x / members.sum(0)[:, None])
    variances, axes = exact_main_axes(residuals)
    floor = shrinkage * residuals.square().mean().clamp(min=1e-6)
    shrunk = (1 + variances / floor).rsqrt() - 1
    return lambda rows: rows + (rows @ axes.T * shrunk) @ axes


def principal_axes(x: Tensor, count: int) -> Tensor:
    """Return (count, features). Where the rows give too few, random ones sketch what they miss."""
    directions = exact_main_axes(x)[1][:count]
    if spare := count - len(directions):
        generator = torch.Generator().manual_seed(0)
        sketch = torch.randn(spare, x.shape[1], generator=generator, dtype=torch.float32).to(x)
        sketch -= sketch @ directions.T @ directions
        directions = torch.cat([directions, sketch / max(spare, len(directions)) ** 0.5])
    return directions


@torch.no_grad()
def start_at_class_means(head: nn.Linear, embeddings: Tensor, labels: Tensor) -> None:
    """Start a classification head as the cosine to each class's mean, times `FIRST_SCALE`."""
    standardised = F.batch_norm(embeddings.cpu(), None, None, training=True)
    sums = torch.zeros(head.weight.shape).index_add_(0, labels.cpu(), standardised)
    head.weight.copy_(F.normalize(sums) * FIRST_SCALE / head.in_features**0.5)
