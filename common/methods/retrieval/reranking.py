"""k-reciprocal re-ranking (Zhong, Zheng, Cao and Li 2017).

Two images are alike if they have the same reciprocal neighbours: those that count them among their
own nearest too. So a query also finds what only resembles its other hits.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from common.models.neighbours import Rescore, nearest

NEIGHBOURS, AVERAGED, COSINE_WEIGHT = 20, 6, 0.3
"""The paper's k1, k2 and lambda."""
PAIRS_AT_ONCE = 1 << 14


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
        for own, row in zip(shared, range(rows.start, rows.stop), strict=True):
            entries = slice(*weights.indptr[row : row + 2])
            others = of_gallery[:, weights.indices[entries]]
            mine = np.repeat(weights.data[entries], np.diff(others.indptr))
            own += np.bincount(others.indices, np.minimum(mine, others.data), len(gallery))
        return torch.from_numpy(shared / (2 - shared)).to(cosines).lerp(cosines, COSINE_WEIGHT)

    return rescore


def _first(found: np.ndarray, count: int) -> sparse.csr_array:
    """Return the table that is 1 for each image and its nearest, `count` in all."""
    columns = found[:, :count]
    starts = np.arange(len(found) + 1) * columns.shape[1]
    return sparse.csr_array((np.ones(columns.size), columns.flatten(), starts), (len(found),) * 2)


def _expanded_neighbours(found: np.ndarray) -> sparse.csr_array:
    """Add to each image's reciprocal neighbours theirs, where two thirds of those are its own."""
    tables = _first(found, NEIGHBOURS + 1), _first(found, NEIGHBOURS // 2 + 1)
    wide, narrow = (table * table.T for table in tables)
    agreement = (wide @ narrow.T) * wide @ sparse.diags_array(1 / narrow.sum(1))
    return wide + (agreement > 2 / 3 + 1e-9) @ narrow


def _weighted(neighbours: sparse.csr_array, vectors: Tensor) -> sparse.csr_array:
    """Weigh each image's neighbours by their nearness, to a sum of 1."""
    rows, columns = neighbours.nonzero()
    pairs = torch.from_numpy(np.c_[rows, columns]).split(PAIRS_AT_ONCE)
    nearness = torch.cat([vectors[own].prod(1).sum(1) - 1 for own in pairs]).exp().numpy()
    nearness /= np.bincount(rows, nearness)[rows]
    return sparse.csr_array((nearness, (rows, columns)), neighbours.shape)
