"""Which examples of a pool are most worth labelling: each stands for a cluster of the others.

With a model, the clusters form where it is in doubt (Prabhu et al. 2021).
"""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

DOUBT_POWER = 0.25
AXES, WHITENING = 64, 0.25
"""Each main axis is divided by its variance to this power, so that no few of them rule."""


def pick(features: Tensor, count: int, doubt: np.ndarray | None, seed: int) -> list[int]:
    """Return so many different rows, the one that stands for the most first."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils.extmath import randomized_svd

    std = features.std(0, correction=0)
    x = (features - features.mean(0)) / (std + 0.02 * std.mean() + 1e-5)
    axes, lengths, _ = randomized_svd(x.numpy(), min(AXES, *x.shape), random_state=seed)
    points = F.normalize(torch.from_numpy(axes * lengths ** (1 - 2 * WHITENING)))
    weights = np.ones(len(points)) if doubt is None else doubt + 1e-6
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # of like rows
        clusters = KMeans(count, n_init=3, random_state=seed).fit(points, sample_weight=weights)
    distances = torch.cdist(torch.from_numpy(clusters.cluster_centers_).to(points), points)
    costs = distances / torch.from_numpy(weights).to(points) ** DOUBT_POWER
    picked: list[int] = []
    for cluster in np.argsort(-np.bincount(clusters.labels_, weights, count), kind="stable"):
        picked.append(int(costs[cluster].argmin()))
        costs[:, picked[-1]] = torch.inf
    return picked


def doubt_of(probabilities: np.ndarray, is_exclusive: bool) -> np.ndarray:
    """Return 1 less the margin: between the two likeliest classes, or of the least sure answer."""
    if not is_exclusive:
        return 1 - np.abs(2 * probabilities - 1).min(1)
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    return 1 - (first - second)
