"""How many labels are wrong, and which, judged by scores that never saw them.

A label is taken to be right, or with the chance `rate` to be drawn at random from all labels. A
rare label is then seldom label noise, so a rare class is not explained away. Several people's votes
are independent such labels (Dawid and Skene 1979; Raykar et al. 2010).
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.core.batches import TensorDict, evenly_spaced

SCALES = [2 ** (power / 4) for power in range(-4, 25)]
"""The inverse temperatures that are tried."""
RATES = (1e-4, 0.02, 0.04, 0.06, 0.09, 0.12, 0.16, 0.2, 0.25, 0.3, 0.4, 0.5)
MAX_ROWS = 5000
MAX_VOTED = 8
LEAST_RATE, LEAST_EVIDENCE = 0.06, 4.0
"""A model's own sure mistakes look like a few wrong labels. The evidence is in nats."""


@dataclass(frozen=True)
class LabelNoise:
    """An estimate of the label noise."""

    scale: float
    """Turns the scores into logits of the true class."""
    rate: float
    trust: Tensor
    """For each class, what a vote for it adds to its logit."""
    noise_probabilities: Tensor
    """For each class, the chance that a label is drawn at random and names it."""
    evidence: float
    """How much likelier the labels are so, than if none were wrong."""

    @classmethod
    def of(cls, scores: Tensor, votes: Tensor) -> "LabelNoise":
        """Return the likeliest noise. The held-out scores and the votes are (examples, classes)."""
        shares = (votes.sum(0) + 1).double() / (votes.sum() + votes.shape[1])
        rows = evenly_spaced(len(scores), MAX_ROWS)
        scores = scores[rows].double()
        (counts, voted) = votes[rows].topk(min(MAX_VOTED, len(shares)))
        rates = torch.tensor(RATES, dtype=torch.float64)[:, None]
        trusts = ((1 - rates) / (rates * shares)).log1p()
        odds = (trusts[:, voted] * counts).clamp(max=500).expm1()  # (rates, examples, voted)
        of_noise = ((rates * shares).log()[:, voted] * counts).sum((1, 2))

        def likelihoods(scale: float) -> Tensor:
            probabilities = (scale * scores).softmax(1).gather(1, voted)
            return of_noise + (probabilities * odds).sum(2).log1p().sum(1)

        table = torch.stack([likelihoods(scale) for scale in SCALES])
        scale, rate = divmod(int(table[:, 1:].argmax()), len(RATES) - 1)
        evidence = float(table[scale, 1 + rate] - table[:, 0].max())
        return cls(
            SCALES[scale], RATES[1 + rate], trusts[1 + rate], RATES[1 + rate] * shares, evidence
        )

    @property
    def is_evident(self) -> bool:
        return self.rate >= LEAST_RATE and self.evidence >= LEAST_EVIDENCE

    def logits(self, scores: Tensor, votes: Tensor) -> Tensor:
        """Return the logits of the true class, given both the scores and the votes."""
        return self.scale * scores.double() + self.trust * votes


def with_label_posterior(
    model: Any, logits: Tensor, batch: TensorDict, smoothing: float
) -> TensorDict:
    """Return the batch. If many labels look wrong, its targets are the true class's posterior."""
    if "votes" not in batch:
        return batch
    posterior = (logits.detach() + model.trust * batch["votes"]).softmax(1)
    smoothed = (1 - smoothing) * posterior + smoothing / len(model.trust)
    return batch | {"targets": torch.where(model.trust.any(), smoothed, batch["targets"])}
