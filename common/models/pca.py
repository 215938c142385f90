"""Principal component analysis: exact for few rows, and by a randomised SVD for many."""

import torch
from torch import Tensor

SPARE_AXES, ROUNDS = 16, 2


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
