"""How likely each label is wrong, by scores that never saw its example."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.data.targets import Targets
from common.methods.classifier.ridge.label_noise import LabelNoise

WRONG_NUMBERS, WIDER = 0.03, 6
"""This fraction of measurements is taken to be wrong, with errors so many times the usual ones."""


@dataclass(frozen=True)
class Suspicion:
    log_odds: np.ndarray
    """That each example's label is wrong."""
    suggested: list[str]


def suspect(scheme: LabelScheme, targets: Targets, held_out: Tensor) -> Suspicion:
    values = targets.batch(list(range(len(held_out))))["targets"].double()
    if scheme.mode == "regression":
        log_odds, believed = _of_numbers(held_out, values), scheme.probabilities(held_out)
    elif scheme.mode == "multi":
        log_odds, believed = _of_several(held_out, values, targets.known)
    else:
        given = F.one_hot(values.argmax(1), values.shape[1]).double()
        votes = targets.votes_at(list(range(len(values)))) if scheme.are_votes else given
        log_odds, believed = _of_classes(held_out, given, votes)
    return Suspicion(log_odds.numpy(), [scheme.named(row) or "[]" for row in believed.numpy()])


def _of_classes(held_out: Tensor, given: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
    logits = LabelNoise.of(held_out, votes).logits(held_out, votes)
    others = logits.masked_fill(given.bool(), -torch.inf).logsumexp(1)
    return others - (logits * given).sum(1), held_out


def _of_several(
    held_out: Tensor, values: Tensor, known: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """Judge each class as a question of yes or no. The most doubtful answer counts."""
    says_yes = (values >= 0.5).double()
    asked = torch.ones_like(values) if known is None else torch.from_numpy(known).double()
    columns = []
    for scores, yes, is_asked in zip(held_out.T, says_yes.T, asked.T, strict=True):
        given = torch.stack([1 - yes, yes], dim=1)
        log_odds, _ = _of_classes(
            torch.stack([1 - scores, scores], 1), given, given * is_asked[:, None]
        )
        columns.append(log_odds.masked_fill(is_asked == 0, -torch.inf))
    each = torch.stack(columns, dim=1)
    return each.amax(1), torch.where(each > 0, 1 - says_yes, says_yes)


def _of_numbers(held_out: Tensor, values: Tensor) -> Tensor:
    errors = (held_out - values).abs()
    usual = 1.4826 * errors.median(0).values.clamp(min=1e-6)  # as a normal's standard deviation
    squares = (errors / usual).square().amax(1)
    return np.log(WRONG_NUMBERS / (1 - WRONG_NUMBERS) / WIDER) + squares / 2 * (1 - WIDER**-2)
