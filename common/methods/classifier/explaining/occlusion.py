"""Importance by occlusion (Zeiler and Fergus 2014): hide a part, and see how far the answer falls.

It asks the model only for its logits, so it works for every model, and for fixed features too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from common.core.console import quietly
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.evaluation.scoring import predict_logits
from common.methods.classifier.predictor import ClassifierPredictor

Hide = Callable[[np.ndarray, slice, slice], None]
"""Overwrites a block of an example's first two axes."""


@dataclass(frozen=True)
class Grid:
    """Cells over an example's first two axes, by their edges."""

    down: Sequence[int]
    across: Sequence[int]

    @classmethod
    def over(cls, spans: Iterable[range], cells: tuple[int, int]) -> "Grid":
        pairs = zip(spans, cells, strict=True)
        edges = (np.linspace(own.start, own.stop, 1 + min(n, len(own))).round() for own, n in pairs)
        return cls(*(own.astype(int).tolist() for own in edges))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.down) - 1, len(self.across) - 1


class Answer:
    """What a model says of one example, and how much less it says so of changed ones."""

    def __init__(self, predictor: ClassifierPredictor, item: Item) -> None:
        self.predictor, self.values, scheme = predictor, item.values, predictor.scheme
        self.logits = self._logits([self.values])
        outputs = scheme.probabilities(self.logits).numpy()[0]
        self.column = int(scheme.favoured(outputs).argmax())
        self.label = scheme.classes[self.column]
        self.title = f"{self.label} ({outputs[self.column]:.2f})"
        if scheme.mode == "regression":
            self.label = self.title = scheme.named(outputs)

    def _logits(self, examples: Sequence[np.ndarray]) -> torch.Tensor:
        own, items = self.predictor, Labelled(Item("", {}, "", [values], 0) for values in examples)
        with quietly():
            return predict_logits(own.modality, own.model, own.evaluator, items)

    def falls(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Return how far the class's log-odds fall for each, or how far the numbers move."""
        changes, scheme = self.logits - (logits := self._logits(examples)), self.predictor.scheme
        if scheme.mode == "regression":
            return changes.abs().mean(1).numpy()
        if not scheme.is_exclusive:
            return changes[:, self.column].numpy()
        others = [c for c in range(logits.shape[1]) if c != self.column]
        rise = logits[:, others].logsumexp(1) - self.logits[:, others].logsumexp(1)
        return (changes[:, self.column] + rise).numpy()

    def importance(self, grid: Grid, block: tuple[int, int], hide: Hide) -> np.ndarray:
        """Hide each block of so many cells in turn. A cell gets its share of their falls."""
        (rows, columns), (high, wide) = grid.shape, np.minimum(block, grid.shape).tolist()
        corners = list(product(range(rows - high + 1), range(columns - wide + 1)))
        examples = [self.values.copy() for _ in corners]
        for values, (row, column) in zip(examples, corners, strict=True):
            down = slice(grid.down[row], grid.down[row + high])
            hide(values, down, slice(grid.across[column], grid.across[column + wide]))
        sums, counts = np.zeros(grid.shape), np.zeros(grid.shape)
        for fall, (row, column) in zip(self.falls(examples), corners, strict=True):
            sums[row : row + high, column : column + wide] += fall
            counts[row : row + high, column : column + wide] += 1
        return (sums / counts / (high * wide)).clip(min=0)
