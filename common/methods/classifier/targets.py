"""What each example should give, be that classes or numbers, and how much it counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import to_number
from common.data.examples import Example, ExampleSet
from common.data.tables.labels import Unlabelled
from common.data.tables.spellings import NO_LABEL, NO_NUMBER
from common.methods.classifier.labels import LabelKind, LabelScheme
from common.methods.classifier.normal_labels import Normal

# Numbers as targets, which the network learns at a mean of 0 and a std of 1.

VALUE = "value"
"""The name of the target where there is only one."""


@dataclass(frozen=True)
class Regression(LabelScheme):
    """`classes` names the numbers. The network learns each at a mean of 0 and a spread of 1."""

    mean: Sequence[float] = ()
    std: Sequence[float] = ()

    @classmethod
    def of(cls, train: ExampleSet) -> "Regression":
        labels = [example.label for example in train if example.label]
        if not labels:
            raise UserError("The training data has no numbers to learn. Give --label-column.")
        is_single = all(list(label.values()) == [1] for label in labels)
        names = [VALUE] if is_single else list(dict.fromkeys(n for label in labels for n in label))
        unscaled = cls(names, "regression")
        values = unscaled.truth(train)
        if np.isnan(values).any(axis=1).all():
            raise UserError(f"No training example has all of {first_few(names)}. Name fewer.")
        mean = np.nanmean(values, axis=0)
        std = np.nanstd(values, axis=0)
        ranges = [
            f"{name} from {np.nanmin(column):.4g} to {np.nanmax(column):.4g}"
            for name, column in zip(names, values.T, strict=True)
        ]
        notice(
            f"labels: found numbers ({first_few(ranges)}). Learning them by squared error "
            "(--labels regression). If they are classes, give --labels hard."
        )
        return cls(names, "regression", mean.tolist(), np.where(std > 0, std, 1).tolist())

    def _numbers(self, example: Example) -> list[float]:
        if list(self.classes) != [VALUE]:
            return [example.label.get(name, np.nan) for name in self.classes]
        if len(example.label) > 1:
            raise UserError(
                f"{example.title} has several labels where one number belongs. Correct it."
            )
        text = next(iter(example.label), "")
        if text.lower() in NO_NUMBER or NO_LABEL.fullmatch(text):
            return [np.nan]
        value = to_number(text, f"The label of {example.title}")
        if np.isinf(value):
            raise UserError(f"The label of {example.title} is infinite. Correct it.")
        return [value]

    def truth(self, examples: ExampleSet, extra: Sequence[str] = ()) -> np.ndarray:
        return np.array([self._numbers(example) for example in examples], float)

    def targets(self, examples: ExampleSet) -> np.ndarray:
        return (self.truth(examples) - self.mean) / self.std

    def sparse_targets(self, examples: ExampleSet) -> "scipy.sparse.csr_array":
        return scipy.sparse.csr_array(self.targets(examples))

    def usable(self, examples: ExampleSet, what: str) -> ExampleSet:
        is_whole = ~np.isnan(self.truth(examples)).any(axis=1)
        if not is_whole.any():
            raise Unlabelled(f"None of {what} has its numbers. Give --label-column.")
        if bare := [examples[i].title for i in np.flatnonzero(~is_whole)]:
            notice(f"Left out {len(bare):,} of {what} that lack a number: {first_few(bare)}.")
        return examples.take(np.flatnonzero(is_whole).tolist())

    def spelled(self, examples: ExampleSet) -> ExampleSet:
        return examples

    def unseen(self, examples: ExampleSet) -> list[str]:
        return []

    def strata(self, examples: ExampleSet) -> list[int]:
        """Return each example's decile of the first number."""
        ranks = self.truth(examples)[:, 0].argsort(kind="stable").argsort()
        return (ranks * 10 // len(examples)).tolist()

    def class_weights(
        self,
        asked: Sequence[str],
        targets: "np.ndarray | scipy.sparse.csr_array",
        known: np.ndarray | None = None,
    ) -> np.ndarray:
        if asked:
            raise UserError("--class-weights needs classes, and the labels are numbers.")
        return np.ones(len(self.classes))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the predicted numbers, in the user's units."""
        return logits * logits.new_tensor(self.std) + logits.new_tensor(self.mean)

    def named(self, row: np.ndarray, extra: Sequence[str] = ()) -> str:
        return ";".join(f"{value:.4g}" for value in row)


def scheme_of(assets: Mapping[str, Any]) -> LabelScheme:
    """Return the scheme that `assets_of` has stored."""
    if assets["labels"] == "normal":
        return Normal([], "normal", assets["normal_labels"])
    if assets["labels"] == "regression":
        return Regression(assets["classes"], "regression", assets["mean"], assets["std"])
    return LabelScheme(assets["classes"], assets["labels"], favour=assets.get("favour", ()))


def assets_of(scheme: LabelScheme) -> dict[str, Any]:
    """Return what an export keeps of the labels, for `scheme_of`."""
    assets: dict[str, Any] = {"classes": scheme.classes, "labels": scheme.mode}
    if isinstance(scheme, Normal):
        assets["normal_labels"] = scheme.normal_labels
    if isinstance(scheme, Regression):
        assets |= {"mean": scheme.mean, "std": scheme.std}
    return assets | {"favour": scheme.favour} if scheme.favour else assets


# What each training example should give, and how much it counts.


@dataclass(frozen=True)
class Targets:
    """The training examples' targets and weights."""

    mode: LabelKind
    values: "scipy.sparse.csr_array"
    """(examples, classes)."""
    weights: Tensor
    class_weights: Tensor
    known: np.ndarray | None
    """(examples, classes), where some cells of several labels are not filled in."""
    votes: "scipy.sparse.csr_array"
    """How many people chose each class. A single label is one vote."""

    @classmethod
    def of(cls, train: ExampleSet, scheme: LabelScheme, class_weights: Sequence[str]) -> "Targets":
        """Make the targets of the training examples."""
        values = scheme.sparse_targets(train)
        dtype = torch.get_default_dtype()
        known = scheme.known(train)
        by_class = scheme.class_weights(class_weights, values, known)
        weights = values @ by_class if scheme.is_exclusive else np.ones(len(train))
        tensors = (torch.from_numpy(array).to(dtype) for array in (weights, by_class))
        votes = scheme.sparse_weights(train) if scheme.are_votes else values
        return cls(scheme.mode, values, next(tensors), next(tensors), known, votes)

    def votes_at(self, rows: list[int]) -> Tensor:
        """Return how many people chose each class, for these examples."""
        return torch.from_numpy(self.votes[rows].toarray()).to(self.weights.dtype)

    def known_at(self, rows: list[int]) -> Tensor | None:
        """Return which of these examples' targets are filled in, or None if all are."""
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
