"""Recall@K, and MAP@R and R-precision (Musgrave, Belongie and Lim 2020)."""

from collections import defaultdict

import torch
from torch import Tensor

from common.vision.neighbours import nearest_in_chunks, refine

RANKS = (1, 2, 4, 8)


def retrieval_metrics(
    embeddings: Tensor, labels: Tensor, centre: bool = False, dba: int = 0, qe: int = 0
) -> dict[str, float]:
    """Let every image search all the others. One that is alone in its class only distracts."""
    relevant = torch.bincount(labels)[labels] - 1  # R
    asking = relevant.nonzero().flatten()
    queries, gallery = refine(embeddings[asking], embeddings, centre, dba, qe, asking)
    return _ranking_metrics(queries, labels[asking], gallery, labels, relevant[asking], asking)


def gallery_metrics(
    queries: Tensor, query_labels: Tensor, gallery: Tensor, labels: Tensor
) -> dict[str, float]:
    """Let each query search a separate gallery, which must hold its class."""
    relevant = torch.bincount(labels)[query_labels]
    return _ranking_metrics(queries, query_labels, gallery, labels, relevant, None)


def _ranking_metrics(
    queries: Tensor,
    query_labels: Tensor,
    gallery: Tensor,
    labels: Tensor,
    relevant: Tensor,
    own: Tensor | None,
) -> dict[str, float]:
    depth = max(*RANKS, int(relevant.max()))
    sums: dict[str, float] = defaultdict(float)
    for rows, _, found in nearest_in_chunks(queries, gallery, depth, own):
        right, r = labels[found] == query_labels[rows, None], relevant[rows].double()
        for rank in RANKS:
            sums[f"recall_at_{rank}"] += right[:, :rank].any(1).sum().item()
        ranks = torch.arange(1, right.shape[1] + 1, dtype=torch.float64)
        right &= ranks <= r[:, None]
        sums["map_at_r"] += ((right.cumsum(1) / ranks * right).sum(1) / r).sum().item()
        sums["r_precision"] += (right.sum(1) / r).sum().item()
    return {name: total / len(queries) for name, total in sums.items()}
