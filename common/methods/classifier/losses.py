"""The classifier's losses. Each returns one value for each example."""

from torch import Tensor
from torch.nn import functional as F


def kl_divergence(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """KL(target || prediction) for each example: cross-entropy, less its least possible value."""
    targets = (1 - smoothing) * targets + smoothing / targets.shape[1]
    return F.kl_div(logits.log_softmax(1), targets, reduction="none").sum(1)


def sigmoid_loss(logits: Tensor, targets: Tensor, smoothing: float, weights: Tensor) -> Tensor:
    """Each example's mean binary cross-entropy. `weights` scale the classes' positive terms."""
    targets = (1 - smoothing) * targets + smoothing / 2
    return F.binary_cross_entropy_with_logits(
        logits, targets, pos_weight=weights, reduction="none"
    ).mean(1)


def squared_error(predicted: Tensor, targets: Tensor) -> Tensor:
    """Each example's mean squared error over its targets."""
    return (predicted - targets).square().mean(1)
