"""Approximate search for a large index, by inverted lists (Sivic and Zisserman 2003).

Faiss would do this too, but on macOS it aborts a process that has also loaded torch.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import evenly_spaced
from common.models.neighbours import nearest

WANTED_RECALL, TOP = 0.98, 10
QUERIES = 400
"""Half of them choose how many lists are searched, and the others measure the recall."""
VECTORS_FOR_A_LIST = 40
ROUNDS = 10


@dataclass(frozen=True)
class ApproximateSearch:
    """A vector is in the list of its nearest centre, and a query searches only `probes` lists."""

    centres: Tensor
    lists: Tensor
    """Each vector's list."""
    probes: int

    @classmethod
    def build(cls, vectors: Tensor) -> tuple["ApproximateSearch", float]:
        """Return the search, and the fraction of the exact best ten that it finds."""
        total = len(vectors)
        count = max(1, min(int(total**0.5), total // VECTORS_FOR_A_LIST))
        centres = _k_means(vectors[evenly_spaced(total, 2 * VECTORS_FOR_A_LIST * count)], count)
        search = cls(centres, nearest(vectors, centres, 1)[1][:, 0], 1)
        rows = torch.tensor(evenly_spaced(total, QUERIES))
        exact = nearest(vectors[rows], vectors, TOP, rows)[1]

        def recall(half: int) -> float:
            found = search.nearest(vectors[rows[half::2]], vectors, TOP + 1)[1]
            return (found[:, None] == exact[half::2, :, None]).any(2).double().mean().item()

        while search.probes < count and recall(0) < WANTED_RECALL:
            search = replace(search, probes=min(count, 2 * search.probes))
        return search, recall(1) if total > 1 else 1.0

    def nearest(self, queries: Tensor, vectors: Tensor, top: int) -> tuple[Tensor, Tensor]:
        queries, top = F.normalize(queries), min(top, len(vectors))
        probed = nearest(queries, self.centres, self.probes)[1]
        scores = queries.new_full((len(queries), top), -torch.inf)
        found = torch.full_like(scores, -1, dtype=torch.long)
        for number in probed.unique().tolist():
            asking, members = (probed == number).nonzero()[:, 0], self._members[number]
            both = torch.cat([scores[asking], queries[asking] @ vectors[members].T], dim=1)
            places = torch.cat([found[asking], members.expand(len(asking), -1)], dim=1)
            scores[asking], best = both.topk(top)
            found[asking] = places.gather(1, best)
        if (short := (found < 0).any(1)).any():  # the lists that were searched hold too few
            scores[short], found[short] = nearest(queries[short], vectors, top)
        return scores, found

    @cached_property
    def _members(self) -> tuple[Tensor, ...]:
        sizes = self.lists.bincount(minlength=len(self.centres))
        return self.lists.argsort(stable=True).split(sizes.tolist())


def _k_means(vectors: Tensor, count: int) -> Tensor:
    """Return `count` centres of unit length. One that no vector chooses stays where it is."""
    centres = vectors[evenly_spaced(len(vectors), count)]
    for _ in range(ROUNDS):
        chosen = nearest(vectors, centres, 1)[1][:, 0]
        centres = F.normalize((1e-3 * centres).index_add_(0, chosen, vectors))
    return centres
