"""The losses, batches and metrics of retrieval, against plain loops and a peer library."""

import math
from collections import Counter
from itertools import permutations
from statistics import fmean

import numpy as np
import pytest
import torch
from harness import plain_keys
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning import distances, miners
from pytorch_metric_learning import losses as peer
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from torch.nn import functional as F

from common.core.batches import class_batch
from common.methods.retrieval import losses
from common.methods.retrieval.metrics import retrieval_metrics
from common.models import neighbours

LABELS = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2, 3])
ALL = [losses.npair, losses.angular, losses.triplet, losses.contrastive, losses.multi_similarity]
PAIRS = [(a, p) for a, p in permutations(range(len(LABELS)), 2) if LABELS[a] == LABELS[p]]


def vectors(count=10, size=4):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(count)).double()


def others(anchor):
    return [n for n, label in enumerate(LABELS) if label != LABELS[anchor]]


def soft(values):
    return math.log(1 + sum(map(math.exp, values)))


def test_npair_is_its_formula():
    z = vectors()
    looped = fmean(soft(z[a] @ z[n] - z[a] @ z[p] for n in others(a)) for a, p in PAIRS)
    assert losses.npair(z, LABELS).item() == pytest.approx(looped)
    assert losses.l2_penalty(z).item() == pytest.approx(2 * fmean(float(v @ v) for v in z))


@pytest.mark.parametrize("degrees", [36, 45, 60])
def test_angular_is_its_formula(degrees):
    u, t = F.normalize(vectors()), math.tan(math.radians(degrees)) ** 2
    looped = fmean(
        soft(4 * t * (u[a] + u[p]) @ u[n] - 2 * (1 + t) * u[a] @ u[p] for n in others(a))
        for a, p in PAIRS
    )
    assert losses.angular(vectors(), LABELS, degrees).item() == pytest.approx(looped)


def test_triplet_and_contrastive_are_their_formulas():
    d = torch.cdist(*[F.normalize(vectors())] * 2).tolist()
    hinges = [d[a][p] - d[a][n] + 0.2 for a, p in PAIRS for n in others(a)]
    looped = fmean(hinge for hinge in hinges if hinge > 0)
    assert losses.triplet(vectors(), LABELS).item() == pytest.approx(looped)
    inside = [0.8 - d[a][n] for a in range(10) for n in others(a) if d[a][n] < 0.8]
    looped = fmean(d[a][p] for a, p in PAIRS) + fmean(inside)
    assert losses.contrastive(vectors(), LABELS).item() == pytest.approx(looped)


def test_multi_similarity_is_its_formula():
    u, total = F.normalize(vectors()), 0
    for a in range(9):  # the last has no positive
        near, far = [u[a] @ u[p] for b, p in PAIRS if b == a], [u[a] @ u[n] for n in others(a)]
        total += soft(-2 * (s - 0.5) for s in near if s - 0.1 < max(far)) / 2
        total += soft(50 * (s - 0.5) for s in far if s + 0.1 > min(near)) / 50
    assert losses.multi_similarity(vectors(), LABELS).item() == pytest.approx(total / 10)


@pytest.mark.parametrize(
    ("ours", "theirs", "miner"),
    [
        (
            losses.npair,
            peer.NTXentLoss(
                1.0, distance=distances.DotProductSimilarity(normalize_embeddings=False)
            ),
            None,
        ),
        (losses.triplet, peer.TripletMarginLoss(0.2), None),
        (losses.contrastive, peer.ContrastiveLoss(0, 0.8), None),
        (losses.multi_similarity, peer.MultiSimilarityLoss(), miners.MultiSimilarityMiner()),
    ],
)
def test_values_and_gradients_agree_with_pytorch_metric_learning(ours, theirs, miner):
    z = vectors().requires_grad_()
    both = ours(z, LABELS), theirs(z, LABELS, miner and miner(z, LABELS))
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z)[0] for loss in both))


def test_angular_agrees_with_pytorch_metric_learning_on_unit_vectors():
    u = F.normalize(vectors())
    theirs = peer.AngularLoss(45)(u, LABELS)
    assert losses.angular(u, LABELS).item() == pytest.approx(theirs.item(), rel=1e-5)


@pytest.mark.parametrize("loss", ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("z", [1e4 * vectors(), torch.ones(10, 4), torch.zeros(10, 4)])
@pytest.mark.parametrize("labels", [LABELS, torch.zeros(10), torch.arange(10)])
def test_losses_and_gradients_stay_finite(loss, dtype, z, labels):
    z = z.to(dtype, copy=True).requires_grad_()
    value = loss(z, labels)
    assert value.isfinite()
    assert torch.autograd.grad(value, z)[0].isfinite().all()


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(4, 24), st.integers(2, 5))
def test_class_batches_are_full_even_and_repeatable(sizes, batch_size, per_class):
    members = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    batch = class_batch(members, batch_size, per_class, 0, 3)
    assert batch == class_batch(members, batch_size, per_class, 0, 3)
    owners = np.repeat(range(len(sizes)), sizes)
    shares = Counter(owners[batch])
    assert len(batch) == batch_size
    assert len(shares) == min(len(sizes), max(2, batch_size // per_class))
    assert max(shares.values()) - min(shares.values()) <= 1
    assert len(set(batch)) == sum(min(share, sizes[owner]) for owner, share in shares.items())


def test_metrics_agree_with_pytorch_metric_learning_in_any_chunks(monkeypatch):
    labels = torch.cat([torch.arange(150) % 17, torch.tensor([17])])  # one is alone in its class
    z = (vectors(151, 6) + vectors(18, 6)[labels]).float()
    names = "precision_at_1", "mean_average_precision_at_r", "r_precision"
    search = CustomKNN(distances.CosineSimilarity())
    theirs = AccuracyCalculator(names, k="max_bin_count", knn_func=search).get_accuracy(z, labels)
    monkeypatch.setattr(neighbours, "SIMILARITY_BATCH_SIZE", 1000)
    ours = retrieval_metrics(z, plain_keys(labels)).metrics
    found = ours["recall_at_1"], ours["map_at_r"], ours["r_precision"]
    assert found == pytest.approx([theirs[name] for name in names])
    order = (F.normalize(z) @ F.normalize(z).T).argsort(descending=True)[:150, 1:]
    for rank in (2, 4, 8):
        hits = [labels[query] in labels[row[:rank]] for query, row in enumerate(order)]
        assert ours[f"recall_at_{rank}"] == pytest.approx(fmean(hits))


def test_centring_augmentation_and_expansion_are_their_formulas(monkeypatch):
    monkeypatch.setattr(neighbours, "SIMILARITY_BATCH_SIZE", 50)
    queries, gallery = F.normalize(vectors(5).float()), F.normalize(vectors(20).float())
    ours = neighbours.refine(queries, gallery, centre=True, dba=3, qe=2)
    queries, gallery = (F.normalize(z - gallery.mean(0)) for z in (queries, gallery))
    nearest = [gallery[(gallery @ z).argsort(descending=True)[:4]] for z in gallery]
    gallery = F.normalize(torch.stack([torch.tensor([4.0, 3, 2, 1]) @ rows for rows in nearest]))
    expanded = [z + gallery[(gallery @ z).topk(2).indices].sum(0) for z in queries]
    torch.testing.assert_close(ours, (F.normalize(torch.stack(expanded)), gallery))
