"""What each training example should give, and how much it counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from common.data.examples import Labelled
from common.methods.classifier.data.labels import LabelKind, LabelScheme


@dataclass(frozen=True)
class Targets:
    mode: LabelKind
    values: csr_array
    """(examples, classes)."""
    weights: Tensor
    class_weights: Tensor
    known: np.ndarray | None
    """(examples, classes), where some cells of several labels are not filled in."""
    votes: csr_array
    """How many people chose each class. A single label is one vote."""

    @classmethod
    def of(cls, train: Labelled, scheme: LabelScheme, class_weights: Sequence[str]) -> "Targets":
        values, dtype = scheme.sparse_targets(train), torch.get_default_dtype()
        known = scheme.known(train)
        by_class = scheme.class_weights(class_weights, values, known)
        weights = values @ by_class if scheme.is_exclusive else np.ones(len(train))
        tensors = (torch.from_numpy(own).to(dtype) for own in (weights, by_class))
        votes = scheme.sparse_weights(train) if scheme.are_votes else values
        return cls(scheme.mode, values, next(tensors), next(tensors), known, votes)

    def votes_at(self, rows: list[int]) -> Tensor:
        return torch.from_numpy(self.votes[rows].toarray()).to(self.weights.dtype)

    def known_at(self, rows: list[int]) -> Tensor | None:
        return None if self.known is None else torch.from_numpy(self.known[rows])

    def batch(self, rows: list[int], smoothing: float = 0.0) -> dict[str, Tensor]:
        """Return the targets, with `smoothing` of each spread evenly, and their weights."""
        targets = torch.from_numpy(self.values[rows].toarray()).to(self.weights.dtype)
        if self.mode != "regression":
            outcomes = 2 if self.mode == "multi" else targets.shape[1]
            targets = (1 - smoothing) * targets + smoothing / outcomes
        weights = {"weights": self.weights[rows], "class_weights": self.class_weights}
        if self.mode == "multi":
            is_known = np.ones(targets.shape) if self.known is None else self.known[rows]
            weights["known"] = torch.from_numpy(is_known).to(targets.dtype)
        return {"targets": targets, **weights}
