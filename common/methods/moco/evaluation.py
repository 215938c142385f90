"""Judging features that were learned without labels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks, evenly_spaced
from common.core.evaluation import Evaluator, Report
from common.core.randomness import generator
from common.data.examples import Labelled
from common.embedding.examples import neighbour_sheet
from common.encoding.modality import Modality
from common.methods.moco.metrics import dispersion, knn_accuracy, linear_accuracy
from common.methods.moco.model import MoCo
from common.methods.moco.views import two_views
from common.vision.augmentation import Augmentation
from common.vision.modality import ImageModality
from common.vision.sheets import Sheet, Tile

MOST_KNOWN = 10_000
MOST_PAIRS = 2048
MOST_CLASSES_FITTED = 2000
"""The linear probe holds a score for every known image and class."""

Probe = Callable[[Tensor, Sequence[str], Tensor, Sequence[str]], float]
KNN: dict[str, Probe] = {"knn_accuracy": knn_accuracy}
LINEAR: dict[str, Probe] = {"linear_accuracy": linear_accuracy}


def known_images(images: Labelled) -> Labelled:
    """Return those that the probes learn from."""
    known = images.labelled()
    return known.take(evenly_spaced(len(known), MOST_KNOWN))


def probe(
    probes: dict[str, Probe],
    modality: Modality,
    known: Labelled,
    embed: Callable[[Labelled], Tensor],
    images: Labelled,
) -> Report:
    """Classify `images` from `known` ones, where the two share classes."""
    features, metrics = embed(images), {}
    if len(images) > 1:
        metrics["feature_spread"] = dispersion(F.normalize(features)).item()
    if len(known.classes) > 1 and set(known.classes) & set(images.classes):
        vectors, asked = embed(known), torch.tensor(images.numbers >= 0)
        labels = [label for label in images.labels if label]
        if len(known.classes) > MOST_CLASSES_FITTED:
            probes = {name: own for name, own in probes.items() if name not in LINEAR}
        metrics |= {n: f(vectors, known.labels, features[asked], labels) for n, f in probes.items()}
    return Report(metrics, {"neighbours": neighbour_sheet(modality, images, features)})


def match_views(
    modality: ImageModality,
    augment: Augmentation,
    temperature: float,
    model: MoCo,
    evaluator: Evaluator,
    images: Labelled,
    later: np.ndarray | None = None,
) -> Report:
    """InfoNCE between two fixed views of each image, with the other images as negatives.

    The query encoder makes both sides, so the figure does not depend on the queue's age. The second
    view is of the frame in `later`, if those are given.
    """
    chosen = evenly_spaced(len(images), MOST_PAIRS)

    def views(indices: Sequence[int]) -> np.ndarray:
        generators = [generator(evaluator.seed, "match", index) for index in indices]
        seconds = None if later is None else later[list(indices)]
        return two_views(augment, images.stacked(indices), generators, seconds)

    def embed(run: range) -> np.ndarray:
        pixels = torch.from_numpy(views(chosen[run.start : run.stop])).to(evaluator.device)
        z = F.normalize(model.head(model.encoder(pixels.flatten(0, 1))))
        return z.unflatten(0, (-1, 2)).cpu().numpy()

    z = torch.from_numpy(np.concatenate(evaluator.map_batches(embed, chunks(len(chosen), 32))))
    logits, own = z[:, 0] @ z[:, 1].T / temperature, torch.arange(len(z))
    metrics = {
        "loss": F.cross_entropy(logits, own).item(),
        "positive_first": (logits.argmax(1) == own).double().mean().item(),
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
    return Report(
        metrics, {"views": Sheet([tiles[at : at + 9] for at in range(0, len(tiles), 9)], 3)}
    )
