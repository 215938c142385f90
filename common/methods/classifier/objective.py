"""The classifier's training targets, their weights, and the loss on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from common.methods.classifier.dataset import Labelled
from common.methods.classifier.losses import kl_divergence, sigmoid_loss, squared_error
from common.methods.classifier.targets import LabelScheme, Mode


@dataclass(frozen=True)
class Targets:
    """What each training example should give, and how much it counts."""

    mode: Mode
    values: csr_array
    """(examples, classes)."""
    weights: Tensor
    class_weights: Tensor

    @classmethod
    def of(cls, train: Labelled, scheme: LabelScheme, class_weights: Sequence[str]) -> "Targets":
        values, dtype = scheme.sparse_targets(train), torch.get_default_dtype()
        by_class = scheme.class_weights(class_weights, values)
        weights = values @ by_class if scheme.is_exclusive else np.ones(len(train))
        tensors = (torch.from_numpy(own).to(dtype) for own in (weights, by_class))
        return cls(scheme.mode, values, *tensors)

    def batch(self, rows: list[int]) -> dict[str, Tensor]:
        return {
            "targets": torch.from_numpy(self.values[rows].toarray()).to(self.weights.dtype),
            "weights": self.weights[rows],
            "class_weights": self.class_weights,
        }

    def losses(self, logits: Tensor, batch: dict[str, Tensor], smoothing: float) -> Tensor:
        """Return each example's loss, times its weight."""
        if self.mode == "regression":
            losses = squared_error(logits, batch["targets"])
        elif self.mode == "multi":
            losses = sigmoid_loss(logits, batch["targets"], smoothing, batch["class_weights"])
        else:
            losses = kl_divergence(logits, batch["targets"], smoothing)
        return batch["weights"] * losses
