"""Recall@K, mean average precision, and MAP@R and R-precision (Musgrave, Belongie and Lim 2020).

A query's copies are no hits, nor are the images of its class in its own group. They are taken out
of the ranking, as Market-1501 does with those of the same camera (Zheng et al. 2015).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.devices import batch_factor, full_precision, solving_device
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report
from common.core.headline import Headline
from common.models.neighbours import SIMILARITY_BATCH_SIZE, Rescore, refine, reranker
from common.models.prediction import Inference

RANKS = (1, 2, 4, 8)
MIN_CLASSES_AS_GROUPS = 10
"""A class's queries succeed or fail together, so an interval is by classes."""
METRICS = (
    *(f"recall_at_{rank}" for rank in RANKS),
    "mean_average_precision",
    "map_at_r",
    "r_precision",
)


@dataclass(frozen=True)
class Keys:
    """A number for each image's class, its family of copies, and its group."""

    labels: Tensor
    families: Tensor
    groups: Tensor

    def __getitem__(self, index: Tensor | slice | tuple[slice, None]) -> "Keys":
        return Keys(self.labels[index], self.families[index], self.groups[index])

    def to(self, device: torch.device) -> "Keys":
        return Keys(self.labels.to(device), self.families.to(device), self.groups.to(device))


def retrieval_metrics(
    embeddings: Tensor,
    keys: Keys,
    centre: bool = False,
    dba: int = 0,
    qe: int = 0,
    rerank: bool = False,
    evaluator: Evaluator | None = None,
) -> Report:
    """Let every image search all the others."""
    queries, gallery = refine(
        embeddings, embeddings, centre, dba, qe, torch.arange(len(embeddings))
    )
    rescore = reranker(queries, gallery, are_same=True) if rerank else None
    return gallery_metrics(queries, keys, gallery, keys, rescore, evaluator)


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
    queries: Tensor,
    asked: Keys,
    gallery: Tensor,
    known: Keys,
    rescore: Rescore | None = None,
    evaluator: Evaluator | None = None,
) -> Report:
    """Let each query search the gallery. One that has nothing to find there is not scored.

    An `evaluator` shares the queries out over its processes, and ranks on its device.
    """
    relevant = right_answers(asked, known)
    if not relevant.any():
        raise UserError(
            "No query has an example of its class to find, other than its own copies and those of "
            "its own group. Give other examples of the same things."
        )
    evaluator = evaluator or Inference(torch.device("cpu"))
    device = torch.device("cpu") if rescore else solving_device(evaluator.device)
    scored = int(relevant.count_nonzero())
    queries, gallery, relevant = (x.to(device) for x in (queries, F.normalize(gallery), relevant))
    asked = asked.to(device)
    known = known.to(device)

    def score(run: range) -> tuple[list[float], list[bool]]:
        rows = slice(run.start, run.stop)
        with full_precision(device):
            similarities = F.normalize(queries[rows]) @ gallery.T
        if rescore:
            similarities = rescore(rows, similarities)
        hits = known[similarities.topk(len(gallery)).indices]
        sums, is_first_right = _metric_sums(asked[rows, None], hits, relevant[rows])
        return sums.tolist(), is_first_right.tolist()

    size = max(1, batch_factor(device) * SIMILARITY_BATCH_SIZE // len(gallery))
    sums, firsts = zip(*evaluator.each(score, chunks(len(queries), size)), strict=True)
    is_scored = (relevant > 0).cpu().numpy()
    classes = asked.labels.cpu().numpy()[is_scored]
    headline = Headline(
        "recall_at_1",
        "the share whose first hit is right",
        np.concatenate(firsts)[is_scored],
        groups=list(map(str, classes)) if len(set(classes)) >= MIN_CLASSES_AS_GROUPS else (),
        noun="queries",
        chance=float(relevant.sum()) / scored / len(gallery),
        advice="More classes, with a few examples of each, would most likely help.",
        beside={"map_at_r": "how well all the right answers are ranked"},
    )
    means = (np.sum(sums, axis=0) / scored).tolist()
    return Report(dict(zip(METRICS, means, strict=True)), headline=headline)


def _metric_sums(query: Keys, hits: Keys, relevant: Tensor) -> tuple[Tensor, Tensor]:
    """Sum `METRICS` over some queries, and say whose first hit is right.

    `hits` has the whole gallery for each, the nearest first.
    """
    right = hits.labels == query.labels
    counts = (hits.families != query.families) & ~(right & (hits.groups == query.groups))
    right &= counts
    # From here on there is one entry for each right answer, in the order of its query's hits.
    answers = right.nonzero(as_tuple=True)
    r = relevant[answers[0]].double()
    places = counts.cumsum(1)
    ranks = places[answers].double()
    nth = right.cumsum(1)[answers]
    recalls = [((nth == 1) & (ranks <= rank)).double() for rank in RANKS]
    precisions = nth / ranks / r
    terms = [*recalls, precisions, precisions * (ranks <= r), (ranks <= r) / r]
    return torch.stack(terms).sum(1), (right & (places == 1)).any(1)
