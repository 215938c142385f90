"""Retrieval on a frozen backbone, whose features of each image and view are computed once."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.devices import full_precision, solving_device
from common.core.evaluation import Evaluator, Report, evaluating
from common.data.cache.features import FeatureCache, fill_caches
from common.methods.retrieval.model import Embedder
from common.methods.retrieval.search import score_embeddings
from common.methods.retrieval.whitening import MOST_ROWS
from common.vision.augmentation import Augmentation
from common.vision.data.images import Images
from common.vision.view_cache import cache_of_view

EMBEDDED_AT_ONCE = 256
FIRST_SCALE = 12


def view_cache(
    model: Embedder, images: Images, augment: Augmentation | None = None, view: int = 0
) -> FeatureCache:
    """Return the cache of the backbone's features of one view. View 0 is the plain image."""
    shape = bool(model.whitening), model.attends, model.flattens
    views = (view, augment) if view else None
    settings = repr(["retrieval", images.identity, model.encoder.assets, shape, views])
    return cache_of_view(model.encoder, model.encode, settings, images, augment, view)


def fit_whitening(
    model: Embedder,
    train: Images,
    numbers: np.ndarray,
    augment: Augmentation,
    views: int,
    head: nn.Linear | None,
    evaluator: Evaluator,
) -> None:
    """Fit the whitening to the images and their views, or of very many to some classes.

    `numbers` are the images' classes, at which any `head` is then pointed.
    """
    most = MOST_ROWS // (1 + views)
    if len(train) > most:  # a few images of each of many classes
        order = np.argsort(train.numbers, kind="stable")
        ranks = np.arange(len(train)) - np.searchsorted(train.numbers[order], train.numbers[order])
        each = max(4, most // len(train.classes))
        kept = sorted(order[ranks < each][:most].tolist())
        train, numbers = train.take(kept), numbers[kept]
    caches = [view_cache(model, train, augment, view) for view in range(1 + views)]
    with evaluating(model.to(evaluator.device)):
        fill_caches(caches, evaluator)

    def solve() -> None:
        assert model.whitening
        device = solving_device(evaluator.device)
        features = torch.cat([cache.stacked(range(len(train))) for cache in caches]).to(device)
        labels = torch.from_numpy(numbers).repeat(1 + views)
        with full_precision(device):
            model.whitening.fit(features, labels.to(device))
        if head:
            _point_at_classes(head, model.whitening(features.to(evaluator.device)).cpu(), labels)

    evaluator.once(solve)


@torch.no_grad()
def _point_at_classes(head: nn.Linear, embeddings: Tensor, labels: Tensor) -> None:
    """Start a classification head as the cosine to each class's mean, times `FIRST_SCALE`."""
    standardised = F.batch_norm(embeddings, None, None, training=True)
    sums = torch.zeros(head.weight.shape).index_add_(0, labels, standardised)
    head.weight.copy_(F.normalize(sums) * FIRST_SCALE / head.in_features**0.5)


def evaluate_from_cache(model: Embedder, evaluator: Evaluator, images: Images) -> Report:
    cache = view_cache(model, images)
    cache.fill(evaluator)
    embed = partial(model, encoded=True)
    batches = (cache.stacked(run) for run in chunks(len(images), EMBEDDED_AT_ONCE))
    embeddings = torch.cat([embed(batch.to(evaluator.device)).cpu() for batch in batches])
    return score_embeddings(images, embeddings)
