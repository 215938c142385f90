"""Full mAP and k-reciprocal re-ranking, against their definitions."""

import numpy as np
import pytest
import torch
from harness import plain_keys
from sklearn.metrics import average_precision_score
from torch.nn import functional as F

from common.methods.retrieval.metrics import retrieval_metrics
from common.models.neighbours import reranker

LABELS = torch.arange(300) // 20
GENERATOR = torch.Generator().manual_seed(0)
CENTRES = torch.randn(15, 24, generator=GENERATOR)
VECTORS = F.normalize(CENTRES[LABELS] + 1.1 * torch.randn(300, 24, generator=GENERATOR))


def test_mean_average_precision_is_scikit_learns():
    cosines, others = VECTORS @ VECTORS.T, ~torch.eye(300, dtype=torch.bool)
    expected = [
        average_precision_score(LABELS[own] == label, row[own])
        for label, row, own in zip(LABELS, cosines, others, strict=True)
    ]
    found = retrieval_metrics(VECTORS, plain_keys(LABELS)).metrics["mean_average_precision"]
    assert found == pytest.approx(np.mean(expected), abs=1e-5)


def test_the_scores_are_those_of_the_papers_sets():
    cosines = (VECTORS @ VECTORS.T).numpy()
    order = np.argsort(-cosines)

    def reciprocal(at, k):
        return {other for other in order[at, : k + 1] if at in order[other, : k + 1]}

    weights = np.zeros_like(cosines)
    for at in range(300):
        own = reciprocal(at, 20)
        theirs = [reciprocal(other, 10) for other in own]
        whole = list(own.union(*(one for one in theirs if 3 * len(one & own) > 2 * len(one))))
        weights[at, whole] = np.exp(cosines[at, whole]) / np.exp(cosines[at, whole]).sum()
    weights = weights[order[:, :6]].mean(1)
    pairs = weights[:30, None], weights[None, 30:]
    jaccard = np.minimum(*pairs).sum(2) / np.maximum(*pairs).sum(2)
    rescore = reranker(VECTORS[:30], VECTORS[30:], are_same=False)
    found = rescore(slice(0, 30), torch.from_numpy(cosines[:30, 30:]))
    np.testing.assert_allclose(found, 0.7 * jaccard + 0.3 * cosines[:30, 30:], atol=1e-5)


def test_it_finds_more_of_a_class():
    plain, again = (
        retrieval_metrics(VECTORS, plain_keys(LABELS), rerank=r).metrics for r in (False, True)
    )
    assert again["mean_average_precision"] > plain["mean_average_precision"] + 0.05


def test_it_takes_fewer_images_than_it_has_neighbours():
    labels = LABELS[18:22]
    assert (
        retrieval_metrics(CENTRES[labels], plain_keys(labels), rerank=True).metrics["recall_at_1"]
        == 1
    )
