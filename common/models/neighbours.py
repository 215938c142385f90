"""Nearest neighbours by cosine similarity, in chunks: the full table is never held."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks

SIMILARITIES_AT_ONCE = 1 << 22

Rescore = Callable[[slice, Tensor], Tensor]
"""(rows of the queries, their cosines to the gallery) -> the scores to rank by."""


def nearest_in_chunks(
    queries: Tensor,
    gallery: Tensor,
    count: int,
    own: Tensor | None = None,
    rescore: Rescore | None = None,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield (rows of `queries`, similarities, gallery indices), the nearest first.

    `own` gives each query's own place in the gallery, which is left out.
    """
    gallery = F.normalize(gallery)
    count = min(count, len(gallery) if own is None else len(gallery) - 1)
    for run in chunks(len(queries), max(1, SIMILARITIES_AT_ONCE // len(gallery))):
        rows = slice(run.start, run.stop)
        similarities = F.normalize(queries[rows]) @ gallery.T
        if rescore:
            similarities = rescore(rows, similarities)
        if own is not None:
            similarities.scatter_(1, own[rows, None], -torch.inf)
        best = similarities.topk(count)
        yield rows, best.values, best.indices


def nearest(
    queries: Tensor,
    gallery: Tensor,
    count: int,
    own: Tensor | None = None,
    rescore: Rescore | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the similarities and gallery indices of the nearest, each (queries, count)."""
    parts = nearest_in_chunks(queries, gallery, count, own, rescore)
    _, similarities, indices = zip(*parts, strict=True)
    return torch.cat(similarities), torch.cat(indices)


def augment_database(gallery: Tensor, count: int) -> Tensor:
    """Mix each vector with its `count` nearest, less with each rank (Turcot and Lowe 2009)."""
    weights = 1 - torch.arange(1, count + 1) / (count + 1)
    return _mixed(gallery, gallery, weights, torch.arange(len(gallery)))


def expand_queries(
    queries: Tensor, gallery: Tensor, count: int, own: Tensor | None = None
) -> Tensor:
    """Average each query with its `count` nearest gallery vectors (Chum et al. 2007)."""
    return _mixed(queries, gallery, torch.ones(count), own)


def refine(
    queries: Tensor, gallery: Tensor, centre: bool, dba: int, qe: int, own: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Apply centring, database-side augmentation and query expansion, as asked."""
    queries, gallery = F.normalize(queries), F.normalize(gallery)
    if centre:
        middle = gallery.mean(0)
        queries, gallery = F.normalize(queries - middle), F.normalize(gallery - middle)
    if dba:
        gallery = augment_database(gallery, dba)
    return expand_queries(queries, gallery, qe, own) if qe else queries, gallery


def _mixed(vectors: Tensor, gallery: Tensor, weights: Tensor, own: Tensor | None) -> Tensor:
    result, gallery = F.normalize(vectors), F.normalize(gallery)
    for rows, _, indices in nearest_in_chunks(vectors, gallery, len(weights), own):
        for weight, neighbours in zip(weights, indices.T, strict=False):
            result[rows] += weight * gallery[neighbours]
    return F.normalize(result)
