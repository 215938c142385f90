"""N-pair and angular loss at batch 256, forward and backward, against pytorch-metric-learning.

The batch is 128 classes of two. Both sides take every pair in both directions, and all other
classes' examples as its negatives.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.devices import default_device
from common.methods.retrieval import losses as metric_losses
from contests.timing import Row, alone, interleaved, now, require_same, row

PEER = "pytorch-metric-learning"

Loss = Callable[[Tensor, Tensor], Tensor]


def loss_of(name: str, is_ours: bool) -> Loss:
    from pytorch_metric_learning import distances, losses

    if is_ours:
        return getattr(metric_losses, name)
    if name == "angular":
        return losses.AngularLoss(alpha=45)
    # Its NPairsLoss keeps one direction of each pair. Of its two losses that equal N-pair over
    # both directions, this is the faster by far; NTXentLoss is the other.
    products = distances.DotProductSimilarity(normalize_embeddings=False)
    return losses.SupConLoss(temperature=1, distance=products)


def batch() -> tuple[Tensor, Tensor]:
    z = F.normalize(torch.randn(256, 128)).to(default_device()).requires_grad_()
    return z, torch.arange(256, device=default_device()) // 2


def rate(name: str, is_ours: bool) -> float:
    loss, (z, labels) = loss_of(name, is_ours), batch()
    for seconds in (0.3, 1.0):  # the first only warms up
        started, count = now(), 0
        while now() - started < seconds:
            torch.autograd.grad(loss(z, labels), z)
            count += 1
    return count / (now() - started)


def check(name: str) -> None:
    z, labels = batch()
    ours, theirs = (loss_of(name, is_ours)(z, labels).item() for is_ours in (True, False))
    require_same(f"the {name} loss", ours, theirs)


def run(repeats: int) -> list[Row]:
    rows = []
    for name, title in (("npair", "N-pair loss"), ("angular", "Angular loss")):
        alone(partial(check, name))
        sides = {"Lockstep": partial(rate, name, True), PEER: partial(rate, name, False)}
        rows.append(row(title, PEER, interleaved(sides, repeats), "batches/s", 2))
    return rows
