"""Approximate search for a large index, by Faiss's inverted lists (Douze et al. 2024)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import evenly_spaced
from common.core.errors import missing_extra
from common.vision.neighbours import nearest

WANTED_RECALL, TOP = 0.98, 10
QUERIES = 400
"""Half of them choose how many lists are searched, and the others measure the recall."""
VECTORS_FOR_A_LIST = 40
CANDIDATES = 4
"""So many times the hits are fetched by their 8-bit codes, and then ranked exactly."""


def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise missing_extra("Approximate search", "faiss-cpu", "search") from None
    return faiss


@dataclass(frozen=True)
class ApproximateSearch:
    lists: Any

    @classmethod
    def restored(cls, serialised: np.ndarray) -> "ApproximateSearch":
        return cls(_faiss().deserialize_index(serialised))

    def serialised(self) -> np.ndarray:
        return _faiss().serialize_index(self.lists)

    @classmethod
    def build(cls, vectors: Tensor) -> tuple["ApproximateSearch", float]:
        """Return the search, and the share of the exact best ten that it finds."""
        faiss, total = _faiss(), len(vectors)
        count = max(1, min(int(total**0.5), total // VECTORS_FOR_A_LIST))
        lists = faiss.index_factory(vectors.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT)
        lists.cp.min_points_per_centroid = 1
        lists.train(vectors[evenly_spaced(total, 2 * VECTORS_FOR_A_LIST * count)].numpy())
        lists.add(vectors.numpy())
        search, rows = cls(lists), torch.tensor(evenly_spaced(total, QUERIES))
        exact = nearest(vectors[rows], vectors, TOP, rows)[1]

        def recall(half: int) -> float:
            found = search.nearest(vectors[rows[half::2]], vectors, TOP + 1)[1]
            return (found[:, None] == exact[half::2, :, None]).any(2).double().mean().item()

        while lists.nprobe < count and recall(0) < WANTED_RECALL:
            lists.nprobe = min(count, 2 * lists.nprobe)
        return search, recall(1) if total > 1 else 1.0

    def nearest(self, queries: Tensor, vectors: Tensor, top: int) -> tuple[Tensor, Tensor]:
        queries, top = F.normalize(queries), min(top, len(vectors))
        candidates = torch.from_numpy(self.lists.search(queries.numpy(), CANDIDATES * top)[1])
        scores = torch.stack(
            [vectors[own] @ query for own, query in zip(candidates, queries, strict=True)]
        )
        best = scores.masked_fill(candidates < 0, -torch.inf).topk(top)
        scores, found = best.values, candidates.gather(1, best.indices)
        if (short := (found < 0).any(1)).any():  # the lists that were searched hold too few
            scores[short], found[short] = nearest(queries[short], vectors, top)
        return scores, found
