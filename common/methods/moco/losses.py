"""MoCo's loss, and a measure of collapse."""

import torch
from torch import Tensor


def info_nce_logits(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """Return logits (batch, 1 + queue), with each query's own key in column 0 (He et al. 2020)."""
    return torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1) / temperature


def dispersion(z: Tensor) -> Tensor:
    """Measure how far unit vectors lie from their mean: 1 all over the sphere, 0 on one point."""
    return (z - z.mean(0)).square().sum(1).mean().sqrt()
