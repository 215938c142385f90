"""A captioner's losses, as sums over the real tokens of a batch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import TensorDict
from common.methods.captioning.vocabulary import IGNORED


def token_losses(logits: Tensor, targets: Tensor, smoothing: float) -> TensorDict:
    """Return the cross-entropy, smoothed towards a uniform target (Szegedy et al. 2016)."""
    logits = logits.flatten(0, -2)
    targets = targets.flatten()
    log_probs = _log_probs(logits)
    cross_entropy = F.nll_loss(log_probs, targets, ignore_index=IGNORED, reduction="sum")
    uniform = -log_probs.mean(1).where(targets != IGNORED, 0).sum()
    return {
        "loss": (1 - smoothing) * cross_entropy + smoothing * uniform,
        "cross_entropy": cross_entropy,
        "uniform_cross_entropy": uniform,
        "token_accuracy": (logits.argmax(1) == targets).sum(),
    }


def keyword_loss(logits: Tensor, targets: Tensor, end: int, smoothing: float) -> Tensor:
    """Return the cross-entropy of one prediction for a clip against all its words."""
    log_probs = _log_probs(logits)
    is_word = (targets != IGNORED) & (targets != end)
    of_target = log_probs.gather(1, targets.clamp(min=0))
    return (
        -((1 - smoothing) * of_target + smoothing * log_probs.mean(1, keepdim=True))
        .where(is_word, 0)
        .sum()
    )


def _log_probs(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(1)
