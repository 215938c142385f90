"""Judging features that were learned without labels."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks, evenly_spaced
from common.core.evaluation import Evaluator, Report
from common.core.headline import Headline, scores_of_share
from common.core.randomness import generator
from common.data.examples import ExampleSet
from common.embedding.examples import neighbour_sheet
from common.encoding.modality import Modality
from common.methods.moco.model import MoCo
from common.methods.moco.views import two_views
from common.models.neighbours import nearest
from common.vision.augmentation import Augmentation
from common.vision.modality import ImageModality
from common.vision.sheets import Sheet, Tile

# How well classes can be read from features that were learned without them.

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
    first_neighbours, second_neighbours = (
        nearest(view, others, count)[1].tolist() for view in (first, second)
    )
    shared = sum(
        len(set(one) & set(other))
        for one, other in zip(first_neighbours, second_neighbours, strict=True)
    )
    return shared / (count * len(first))


# How well a simulator's true state can be read from features, by a linear map.

PENALTIES = np.logspace(-3, 4, 15)
FEW_FRAMES = 32
DRAWS_OF_FEW = 8


def explained(
    known: np.ndarray, states: np.ndarray, new: np.ndarray, truth: np.ndarray
) -> np.ndarray:
    """Return the R² of each number of the state on new frames, by a ridge on known ones."""
    from sklearn.linear_model import RidgeCV
    from sklearn.metrics import r2_score

    mean = known.mean(0)
    scale = known.std(0).mean() + 1e-9
    ridge = RidgeCV(PENALTIES, alpha_per_target=True).fit((known - mean) / scale, states)
    return r2_score(truth, ridge.predict((new - mean) / scale), multioutput="raw_values")


def varying(states: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return which numbers of the state are given for the known and the new frames, and vary."""
    return np.isfinite(truth).all(0) & np.isfinite(states).all(0) & (np.ptp(truth, axis=0) > 0)


def state_metrics(
    known: np.ndarray, states: np.ndarray, new: np.ndarray, truth: np.ndarray
) -> dict[str, float]:
    """Name the R² of the numbers that are given and vary, counted from 0.

    `state_r2` is their mean, from all known frames and from few. From many, almost any features do.
    """
    varies = varying(states, truth)
    if not varies.any():
        return {}
    if not (np.isfinite(known).all() and np.isfinite(new).all()):
        return {"state_r2": math.nan}
    known, states, truth = known.astype(float), states[:, varies], truth[:, varies]
    scores = explained(known, states, new, truth)
    stride = max(1, len(known) // FEW_FRAMES)
    draws = (slice(first, None, stride) for first in range(min(stride, DRAWS_OF_FEW)))
    from_few = np.array([explained(known[few], states[few], new, truth) for few in draws])
    pairs = zip(np.flatnonzero(varies), scores.tolist(), strict=True)
    mean = (scores.clip(min=0).mean() + from_few.clip(min=0).mean()) / 2
    return {f"state_r2_{number}": score for number, score in pairs} | {"state_r2": float(mean)}


# Judging features that were learned without labels.

MAX_KNOWN = 10_000
MAX_PAIRS = 2048
MAX_CLASSES_FITTED = 2000
"""The linear probe holds a score for every known image and class."""

Probe = Callable[[Tensor, Sequence[str], Tensor, Sequence[str]], float]
KNN: dict[str, Probe] = {"knn_accuracy": knn_accuracy}
LINEAR: dict[str, Probe] = {"linear_accuracy": linear_accuracy}


def known_images(images: ExampleSet) -> ExampleSet:
    """Return those that the probes learn from."""
    known = images.labelled()
    return known.take(evenly_spaced(len(known), MAX_KNOWN))


def probe(
    probes: dict[str, Probe],
    modality: Modality,
    known: ExampleSet,
    embed: Callable[[ExampleSet], Tensor],
    images: ExampleSet,
) -> Report:
    """Classify `images` from `known` ones, where the two share classes."""
    features = embed(images)
    metrics = {}
    headline = None
    if len(images) > 1:
        metrics["feature_spread"] = dispersion(F.normalize(features)).item()
    if len(known.classes) > 1 and set(known.classes) & set(images.classes):
        vectors = embed(known)
        asked = torch.tensor(images.numbers >= 0)
        labels = [label for label in images.labels if label]
        if len(known.classes) > MAX_CLASSES_FITTED:
            probes = {name: probe for name, probe in probes.items() if name not in LINEAR}
        metrics |= {n: f(vectors, known.labels, features[asked], labels) for n, f in probes.items()}
        if "knn_accuracy" in metrics:
            headline = Headline(
                "knn_accuracy",
                "the accuracy of a vote among the nearest neighbours",
                scores_of_share(metrics["knn_accuracy"], len(labels)),
                noun="images",
                chance=max(Counter(labels).values()) / len(labels),
                chance_meaning="for always answering the commonest class",
                beside={
                    "linear_accuracy": "of a linear probe",
                    "state_r2": "",
                    "teacher_cosine": "",
                },
            )
    samples = {"neighbours": neighbour_sheet(modality, images, features)}
    return Report(metrics, samples, headline=headline)


def match_views(
    modality: ImageModality,
    augment: Augmentation,
    temperature: float,
    model: MoCo,
    evaluator: Evaluator,
    images: ExampleSet,
    later: np.ndarray | None = None,
) -> Report:
    """InfoNCE between two fixed views of each image, with the other images as negatives.

    The query encoder makes both sides, so the figure does not depend on the queue's age. The second
    view is of the frame in `later`, if those are given.
    """
    chosen = evenly_spaced(len(images), MAX_PAIRS)

    def views(indices: Sequence[int]) -> np.ndarray:
        generators = [generator(evaluator.seed, "match", index) for index in indices]
        seconds = None if later is None else later[list(indices)]
        return two_views(augment, images.stacked(indices), generators, seconds)

    def embed(run: range) -> np.ndarray:
        pixels = torch.from_numpy(views(chosen[run.start : run.stop])).to(evaluator.device)
        z = F.normalize(model.head(model.encoder(pixels.flatten(0, 1))))
        return z.unflatten(0, (-1, 2)).cpu().numpy()

    z = torch.from_numpy(np.concatenate(evaluator.map_batches(embed, chunks(len(chosen), 32))))
    logits = z[:, 0] @ z[:, 1].T / temperature
    targets = torch.arange(len(z))
    metrics = {
        "loss": F.cross_entropy(logits, targets).item(),
        "positive_first": (logits.argmax(1) == targets).double().mean().item(),
        "spread": dispersion(z[:, 0]).item(),
    }
    if len(z) < 2:
        metrics = {}  # without a negative the loss is 0, whatever the model
    shown = evenly_spaced(len(images), 24)
    tiles = [
        Tile(pixels)
        for plain, pair in zip(
            modality.plain(images.take(shown)).numpy(), views(shown), strict=True
        )
        for pixels in (plain, *pair)
    ]
    return Report(metrics, {"views": Sheet([tiles[i : i + 9] for i in range(0, len(tiles), 9)], 3)})
