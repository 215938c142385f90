"""A ridge head that also learns from unlabelled examples.

Its answers for them are smoothed over their nearest neighbours (Zhou et al. 2004), and become the
labels of the next solve (Iscen et al. 2019). Held-out examples decide how much that head counts.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import evenly_spaced
from common.methods.classifier.novelty import stratified_group_folds
from common.models.linear_maps import main_axes
from common.models.neighbours import nearest
from common.models.ridge import Ridge

AXES = 256
MAX_FOR_AXES = 4000
NEIGHBOURS = 10
ROUNDS = 4
HOPS = 15
PASSED_ON = 0.9
FIRST_PENALTY, PENALTY = 3e-3, 1e-4
"""As fractions of the features' whole variance."""
LABELLED_WEIGHT = 0.25
"""Beside the pool's 1, unless the labelled examples are more than that fraction of it."""
MAX_UPWEIGHT = 5
"""A class that the pool hardly has is guessed mostly by mistake."""
FOLDS = 10
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Pool:
    """Unlabelled examples along their main axes."""

    points: Tensor
    graph: "scipy.sparse.csr_array"
    """Each row averages an example's neighbours."""
    mode: str

    def head(self, points: Tensor, targets: Tensor) -> Tensor:
        """Return the weights, (axes + 1, outputs), that these labelled points lead to."""
        row_weights = torch.full([len(points)], 1 / len(points)).to(points)
        weights = _solved(points, targets, row_weights, FIRST_PENALTY)
        row_weights *= max(LABELLED_WEIGHT, len(points) / len(self.points))
        for _ in range(ROUNDS):
            guessed = self._decided(self._smoothed(self._decided(_scores(self.points, weights))))
            counts = torch.full([len(guessed)], 1 / len(guessed)).to(points)
            if self.mode not in ("multi", "regression"):  # a class counts as among the labels
                shares = guessed.mean(0).clamp(min=1e-9)
                counts *= guessed @ (targets.mean(0) / shares).clamp(max=MAX_UPWEIGHT)
            rows = torch.cat([points, self.points])
            labels = torch.cat([targets, guessed])
            weights = _solved(rows, labels, torch.cat([row_weights, counts]), PENALTY)
        return weights

    def _decided(self, scores: Tensor) -> Tensor:
        if self.mode == "regression":
            return scores
        if self.mode == "multi":
            return (scores > 0.5).to(scores)
        return F.one_hot(scores.argmax(1), scores.shape[1]).to(scores)

    def _smoothed(self, labels: Tensor) -> Tensor:
        first = spread = labels.numpy()
        for _ in range(HOPS):
            spread = PASSED_ON * (self.graph @ spread) + (1 - PASSED_ON) * first
        return torch.from_numpy(spread).to(labels)


def _scores(points: Tensor, weights: Tensor) -> Tensor:
    return points @ weights[:-1] + weights[-1]


def _solved(points: Tensor, targets: Tensor, counts: Tensor, penalty: float) -> Tensor:
    counts = counts / counts.sum()
    mean = counts @ points
    bias = counts @ targets
    weighted = (points - mean).T * counts
    system = (weighted @ (points - mean)).double()
    system.diagonal().add_(penalty * system.trace() + 1e-12)
    weights = torch.linalg.solve(system, (weighted @ (targets - bias)).double()).to(points)
    return torch.cat([weights, (bias - mean @ weights)[None]])


def _graph(points: Tensor) -> "scipy.sparse.csr_array":
    count = len(points)
    similarities, others = nearest(points, points, NEIGHBOURS, torch.arange(count))
    places = np.arange(count).repeat(others.shape[1]), others.flatten().numpy()
    strengths = similarities.clamp(min=1e-3).pow(3).flatten().numpy()
    edges = scipy.sparse.csr_array((strengths, places), shape=(count, count))
    edges = edges + edges.T
    return scipy.sparse.csr_array(edges / edges.sum(1)[:, None])


def self_trained(
    ridge: Ridge, features: Tensor, pool: Tensor, targets: Tensor, folds: np.ndarray, mode: str
) -> tuple[Ridge, float]:
    """Return the solution with the pool's part in it, and that part's share, which may be 0.

    The `features` of each view in turn, and those of the `pool`, are overwritten.
    """
    assert ridge.factors is not None
    scaled, pool = (block.sub_(ridge.mean).mul_(ridge.factors) for block in (features, pool))
    targets = targets.to(pool)
    sample = torch.cat([block[evenly_spaced(len(block), MAX_FOR_AXES)] for block in (pool, scaled)])
    axes, stds = main_axes(sample.sub_(middle := sample.mean(0)), AXES)
    unlabelled = pool @ axes
    teacher = Pool(unlabelled, _graph((unlabelled - middle @ axes) / stds.sqrt()), mode)
    views = (scaled @ axes).unflatten(0, (-1, len(targets)))

    def head(rows: Tensor) -> Tensor:
        return teacher.head(views[:, rows].flatten(0, 1), targets[rows].repeat(len(views), 1))

    parts = torch.from_numpy(stratified_group_folds(folds, targets.argmax(1).tolist(), FOLDS))
    if len(parts.unique()) < 2:
        return ridge, 0.0
    loo_scores = torch.zeros_like(targets)
    for part in parts.unique():
        loo_scores[parts == part] = _scores(views[0, parts == part], head(parts != part))
    mixes = [ridge.loo_scores.lerp(loo_scores.double(), share) for share in SHARES]
    errors = torch.stack([(mix - targets).square().sum(1) for mix in mixes])
    best = int(errors.sum(1).argmin())
    gains = errors[0] - errors[best]
    share = SHARES[best]
    if gains.mean() <= gains.std() / len(gains) ** 0.5:  # within a standard error
        return ridge, 0.0
    weights = head(parts >= 0)
    weight = ridge.weight.lerp((axes @ weights[:-1]).T * ridge.factors, share)
    bias = ridge.bias.lerp(weights[-1].double(), share)
    return replace(ridge, weight=weight, bias=bias, loo_scores=mixes[best]), share
