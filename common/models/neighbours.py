"""Nearest neighbours by cosine similarity, in chunks: the full table is never held."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks

SIMILARITY_BATCH_SIZE = 1 << 22

Rescore = Callable[[slice, Tensor], Tensor]
"""(rows of the queries, their cosines to the gallery) -> the scores to rank by."""


def nearest_in_chunks(
    queries: Tensor,
    gallery: Tensor,
    count: int,
    self_indices: Tensor | None = None,
    rescore: Rescore | None = None,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield (rows of `queries`, similarities, gallery indices), the nearest first.

    `own` gives each query's own place in the gallery, which is left out.
    """
    gallery = F.normalize(gallery)
    count = min(count, len(gallery) if self_indices is None else len(gallery) - 1)
    for run in chunks(len(queries), max(1, SIMILARITY_BATCH_SIZE // len(gallery))):
        rows = slice(run.start, run.stop)
        similarities = F.normalize(queries[rows]) @ gallery.T
        if rescore:
            similarities = rescore(rows, similarities)
        if self_indices is not None:
            similarities.scatter_(1, self_indices[rows, None], -torch.inf)
        best = similarities.topk(count)
        yield rows, best.values, best.indices


def nearest(
    queries: Tensor,
    gallery: Tensor,
    count: int,
    self_indices: Tensor | None = None,
    rescore: Rescore | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the similarities and gallery indices of the nearest, each (queries, count)."""
    parts = nearest_in_chunks(queries, gallery, count, self_indices, rescore)
    _, similarities, indices = zip(*parts, strict=True)
    return torch.cat(similarities), torch.cat(indices)


def augment_database(gallery: Tensor, count: int) -> Tensor:
    """Mix each vector with its `count` nearest, less with each rank (Turcot and Lowe 2009)."""
    weights = 1 - torch.arange(1, count + 1) / (count + 1)
    return _mixed(gallery, gallery, weights, torch.arange(len(gallery)))


def expand_queries(
    queries: Tensor, gallery: Tensor, count: int, self_indices: Tensor | None = None
) -> Tensor:
    """Average each query with its `count` nearest gallery vectors (Chum et al. 2007)."""
    return _mixed(queries, gallery, torch.ones(count), self_indices)


def refine(
    queries: Tensor,
    gallery: Tensor,
    centre: bool,
    dba: int,
    qe: int,
    self_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply centring, database-side augmentation and query expansion, as asked."""
    queries = F.normalize(queries)
    gallery = F.normalize(gallery)
    if centre:
        middle = gallery.mean(0)
        queries = F.normalize(queries - middle)
        gallery = F.normalize(gallery - middle)
    if dba:
        gallery = augment_database(gallery, dba)
    return expand_queries(queries, gallery, qe, self_indices) if qe else queries, gallery


def _mixed(
    vectors: Tensor, gallery: Tensor, weights: Tensor, self_indices: Tensor | None
) -> Tensor:
    result = F.normalize(vectors)
    gallery = F.normalize(gallery)
    for rows, _, indices in nearest_in_chunks(vectors, gallery, len(weights), self_indices):
        for weight, neighbours in zip(weights, indices.T, strict=False):
            result[rows] += weight * gallery[neighbours]
    return F.normalize(result)


# k-reciprocal re-ranking (Zhong, Zheng, Cao and Li 2017).
#
# Two images are alike if they have the same reciprocal neighbours: those that count them among
# their own nearest too. So a query also finds what only resembles its other hits.

NEIGHBOURS, AVERAGED, COSINE_WEIGHT = 20, 6, 0.3
"""The paper's k1, k2 and lambda."""
PAIR_BATCH_SIZE = 1 << 14


def reranker(queries: Tensor, gallery: Tensor, are_same: bool) -> Rescore:
    """Return the blend of cosine and Jaccard similarity, for vectors of unit length."""
    vectors = gallery if are_same else torch.cat([queries, gallery])
    found = nearest(vectors, vectors, NEIGHBOURS, torch.arange(len(vectors)))[1].numpy()
    found = np.c_[np.arange(len(vectors)), found]
    weights = _weighted(_expanded_neighbours(found), vectors)
    weights = _first(found, AVERAGED) @ weights / min(AVERAGED, len(vectors))
    of_gallery = weights[len(vectors) - len(gallery) :].tocsc()

    def rescore(rows: slice, cosines: Tensor) -> Tensor:
        shared = np.zeros(cosines.shape)
        for overlaps, row in zip(shared, range(rows.start, rows.stop), strict=True):
            entries = slice(*weights.indptr[row : row + 2])
            others = of_gallery[:, weights.indices[entries]]
            mine = np.repeat(weights.data[entries], np.diff(others.indptr))
            overlaps += np.bincount(others.indices, np.minimum(mine, others.data), len(gallery))
        return torch.from_numpy(shared / (2 - shared)).to(cosines).lerp(cosines, COSINE_WEIGHT)

    return rescore


def _first(found: np.ndarray, count: int) -> "scipy.sparse.csr_array":
    """Return the table that is 1 for each image and its nearest, `count` in all."""
    columns = found[:, :count]
    starts = np.arange(len(found) + 1) * columns.shape[1]
    return scipy.sparse.csr_array(
        (np.ones(columns.size), columns.flatten(), starts), (len(found),) * 2
    )


def _expanded_neighbours(found: np.ndarray) -> "scipy.sparse.csr_array":
    """Add to each image's reciprocal neighbours theirs, where two thirds of those are its own."""
    tables = _first(found, NEIGHBOURS + 1), _first(found, NEIGHBOURS // 2 + 1)
    wide, narrow = (table * table.T for table in tables)
    agreement = (wide @ narrow.T) * wide @ scipy.sparse.diags_array(1 / narrow.sum(1))
    return wide + (agreement > 2 / 3 + 1e-9) @ narrow


def _weighted(neighbours: "scipy.sparse.csr_array", vectors: Tensor) -> "scipy.sparse.csr_array":
    """Weigh each image's neighbours by their nearness, to a sum of 1."""
    rows, columns = neighbours.nonzero()
    pairs = torch.from_numpy(np.c_[rows, columns]).split(PAIR_BATCH_SIZE)
    nearness = torch.cat([vectors[pair].prod(1).sum(1) - 1 for pair in pairs]).exp().numpy()
    nearness /= np.bincount(rows, nearness)[rows]
    return scipy.sparse.csr_array((nearness, (rows, columns)), neighbours.shape)
