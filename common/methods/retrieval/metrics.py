"""Recall@K, mean average precision, and MAP@R and R-precision (Musgrave, Belongie and Lim 2020).

A query's copies are no hits, nor are the images of its class in its own group. They are taken out
of the ranking, as Market-1501 does with those of the same camera (Zheng et al. 2015).
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from common.core.errors import UserError
from common.models.neighbours import Rescore, nearest_in_chunks, refine, reranker

RANKS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Keys:
    """A number for each image's class, its family of copies, and its group."""

    labels: Tensor
    families: Tensor
    groups: Tensor

    def __getitem__(self, index: Tensor | slice | tuple[slice, None]) -> "Keys":
        return Keys(self.labels[index], self.families[index], self.groups[index])


def retrieval_metrics(
    embeddings: Tensor,
    keys: Keys,
    centre: bool = False,
    dba: int = 0,
    qe: int = 0,
    rerank: bool = False,
) -> dict[str, float]:
    """Let every image search all the others."""
    queries, gallery = refine(
        embeddings, embeddings, centre, dba, qe, torch.arange(len(embeddings))
    )
    rescore = reranker(queries, gallery, are_same=True) if rerank else None
    return gallery_metrics(queries, keys, gallery, keys, rescore)


def right_answers(asked: Keys, known: Keys) -> Tensor:
    """Count each query's images in the gallery that a hit may be: its R."""
    return (
        _matches(asked, known, "labels")
        - _matches(asked, known, "labels", "families")
        - _matches(asked, known, "labels", "groups")
        + _matches(asked, known, "labels", "families", "groups")
    )


def _matches(asked: Keys, known: Keys, *names: str) -> Tensor:
    """Count for each query the gallery's images that agree with it in these keys."""
    both = [torch.cat([getattr(asked, name), getattr(known, name)]) for name in names]
    numbers = torch.stack(both, dim=1).unique(dim=0, return_inverse=True)[1]
    of_queries, others = numbers.split([len(asked.labels), len(known.labels)])
    return others.bincount(minlength=len(numbers))[of_queries]


def gallery_metrics(
    queries: Tensor, asked: Keys, gallery: Tensor, known: Keys, rescore: Rescore | None = None
) -> dict[str, float]:
    """Let each query search the gallery. One that has nothing to find there is not scored."""
    relevant = right_answers(asked, known)
    if not relevant.any():
        raise UserError(
            "No query has an example of its class to find, other than its own copies and those of "
            "its own group. Give other examples of the same things."
        )
    sums: dict[str, float] = defaultdict(float)
    for rows, _, found in nearest_in_chunks(queries, gallery, len(gallery), rescore=rescore):
        query = asked[rows, None]
        hits = known[found]
        right = hits.labels == query.labels
        counts = (hits.families != query.families) & ~(right & (hits.groups == query.groups))
        right &= counts
        # From here on there is one entry for each right answer, in the order of its query's hits.
        r = relevant[rows, None].expand_as(right)[right].double()
        ranks = counts.cumsum(1)[right].double()
        nth = right.cumsum(1)[right]
        for rank in RANKS:
            sums[f"recall_at_{rank}"] += ((nth == 1) & (ranks <= rank)).sum().item()
        sums["mean_average_precision"] += (nth / ranks / r).sum().item()
        sums["map_at_r"] += (nth / ranks / r)[ranks <= r].sum().item()
        sums["r_precision"] += (1 / r)[ranks <= r].sum().item()
    return {name: total / int(relevant.count_nonzero()) for name, total in sums.items()}
