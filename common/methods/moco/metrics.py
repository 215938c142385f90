"""How well classes can be read from features that were learned without them."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from common.models.neighbours import nearest

VOTERS = 20
NEIGHBOURHOOD = 0.05
"""As a fraction of the images: about the size of a class."""


def knn_accuracy(
    known: Tensor, known_labels: Sequence[str], features: Tensor, labels: Sequence[str]
) -> float:
    """Score a vote of the 20 nearest by cosine. A tie goes to the class of the nearest."""
    right = 0
    for label, voters in zip(labels, nearest(features, known, VOTERS)[1].tolist(), strict=True):
        votes: dict[str, int] = defaultdict(int)
        for voter in voters:
            votes[known_labels[voter]] += 1
        right += max(votes, key=votes.__getitem__) == label
    return right / len(labels)


def linear_accuracy(
    known: Tensor, known_labels: Sequence[str], features: Tensor, labels: Sequence[str]
) -> float:
    """Score a logistic regression on standardised features."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=300))
    with warnings.catch_warnings(action="ignore"):  # of slow convergence, or of many classes
        probe.fit(known.numpy(), known_labels)
    return float(probe.score(features.numpy(), labels))


def dispersion(z: Tensor) -> Tensor:
    """Measure how far unit vectors lie from their mean: 1 all over the sphere, 0 on one point."""
    return (z - z.mean(0)).square().sum(1).mean().sqrt()


def view_agreement(first: Tensor, second: Tensor, others: Tensor) -> float:
    """Return how much of their neighbourhood among `others` two views of an image share.

    It needs no labels. A crop or a change of light should not move an image to other company.
    """
    count = max(1, round(NEIGHBOURHOOD * len(others)))
    ours, theirs = (nearest(own, others, count)[1].tolist() for own in (first, second))
    shared = sum(len(set(one) & set(other)) for one, other in zip(ours, theirs, strict=True))
    return shared / (count * len(first))
