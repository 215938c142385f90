"""The model of `--labels normal`, which scores how unusual an input is, and how it is fitted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.console import notice
from common.core.errors import first_few
from common.core.evaluation import evaluating
from common.encoding.modality import Modality
from common.methods.classifier.drift import HeldOutScores
from common.methods.classifier.model import ModelParts
from common.methods.classifier.novelty import conformal_threshold
from common.methods.classifier.prototypes import FeatureLayout, Prototypes, prototypes_for

MAX_IN_A_GROUP = 512
MAX_WHOLE_FEATURES = 8192
WHOLE_PICTURE_HANDICAP = 0.75
"""In spreads of normal scores. A picture's patches decide, unless all of it is clearly strange."""
SUSPECT_FROM = 3.0
FAULT_FROM = 4.0
"""Robust z-scores among the training examples."""
MOST_SUSPECTS = 0.15
MIN_FOR_SUSPECTS = 20
MAD_TO_STD = 1.48


class AnomalyDetector(nn.Module):
    """Gives (batch,) anomaly scores. Above 0 an input is unknown."""

    usual: Tensor
    inverse_spread: Tensor
    threshold: Tensor
    held_out: Tensor
    """Each training example's excess over the threshold, by prototypes learned without it."""

    def __init__(self, parts: ModelParts) -> None:
        super().__init__()
        self.encoder = parts.fixed_features().requires_grad_(False)
        self.layout = _layout(parts, self.encoder)
        self.prototypes = Prototypes(self.layout)
        self.held_out_scores = HeldOutScores()
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.location = nn.Parameter(torch.zeros(()))
        distances = 2 if self.layout.patches else 1
        self.register_buffer("usual", torch.zeros(distances))
        self.register_buffer("inverse_spread", torch.zeros(distances))
        self.register_buffer("threshold", torch.zeros(()))
        if parts.probe_examples:
            self.register_buffer("held_out", torch.zeros(parts.probe_examples))

    def forward(
        self, values: Tensor | None = None, *, probe_rows: Tensor | None = None, **mask: Tensor
    ) -> Tensor:
        """Score `values`, or give the held-out scores of the training examples at `probe_rows`."""
        if probe_rows is not None:
            return self.held_out[probe_rows] / self.log_scale.exp()
        return self.scores(self.features(values, **mask))

    def features(self, values: Tensor | None, **mask: Tensor) -> Tensor:
        """Return (batch, features) in the order of `layout`."""
        groups, patches = _whole_and_patches(self.encoder, values, **mask)
        return torch.cat(groups if patches is None else [*groups, patches.flatten(1)], dim=1)

    def scores(self, features: Tensor) -> Tensor:
        """Return the anomaly scores of rows of `features`."""
        return (self.joined(self.prototypes(features)) - self.threshold) / self.log_scale.exp()

    def joined(self, distances: Tensor) -> Tensor:
        """Take a soft maximum, so that either a patch or the whole is enough."""
        return ((distances - self.usual) * self.inverse_spread).logsumexp(1)

    @property
    def usual_scores(self) -> np.ndarray:
        """The sorted anomaly scores of held-out normal examples."""
        return self.held_out_scores.values / self.log_scale.exp().item()

    def calibrate(self, distances: Tensor) -> None:
        """Set the threshold by each training example's held-out distances, without clear faults."""
        median, spread = _median_and_spread(distances)
        self.usual.copy_(median)
        self.inverse_spread.copy_(1 / spread)
        if self.layout.patches:
            self.usual[0] += WHOLE_PICTURE_HANDICAP * spread[0]
        scores = self.joined(distances)
        is_normal = ~_are_outlying(scores[:, None], FAULT_FROM)
        self.threshold.copy_(conformal_threshold(scores[is_normal]))
        excess = scores - self.threshold
        self.held_out.copy_(excess.clamp(max=excess[is_normal].max()))
        self.held_out_scores.keep(excess[is_normal])
        self.location.data.copy_(excess.median())


def logistic_loss(model: AnomalyDetector, scores: Tensor) -> Tensor:
    """Return the summed negative log-likelihood of scores under a logistic distribution."""
    z = scores - model.location
    return (z + 2 * F.softplus(-z) + model.log_scale).sum()


def _whole_and_patches(
    encoder: Any, values: Tensor | None, **mask: Tensor
) -> tuple[list[Tensor], Tensor | None]:
    """Of very many features, evenly spaced ones say as much about distances."""
    if hasattr(encoder, "whole_and_patches"):
        groups, patches = encoder.whole_and_patches(values)
    else:
        groups, patches = encoder.groups(values, **mask), None
    limit = max(MAX_IN_A_GROUP, MAX_WHOLE_FEATURES // len(groups))
    return [
        group[:, :: math.ceil(int(group.shape[1]) / limit)] for group in groups.values()
    ], patches


def _layout(parts: ModelParts, encoder: Any) -> FeatureLayout:
    modality: Modality = parts.modality
    if parts.train is None:
        return FeatureLayout(**modality.assets["layout"])
    with evaluating(encoder):
        groups, patches = _whole_and_patches(encoder, **modality.batch(parts.train.take([0]), None))
    count, size = (0, 0) if patches is None else patches.shape[1:]
    sizes = [group.shape[1] for group in groups]
    return FeatureLayout(sizes, count, size, prototypes_for(parts.probe_examples))


@dataclass(frozen=True)
class NormalFeatures:
    """The training examples' features, and the folds that are held out in turn."""

    values: Tensor
    """(examples, features)."""
    names: Sequence[str]
    folds: Sequence[tuple[Tensor, Tensor]]
    """For each fold, the rows to learn from and the rows to score."""

    def held_out_distances(
        self, prototypes: Prototypes, trusted: Tensor | None = None, is_coarse: bool = False
    ) -> Tensor:
        """Return each example's distances from prototypes of the other folds' `trusted` rows."""
        found = []
        for learned, scored in self.folds:
            kept = learned if trusted is None else learned[torch.isin(learned, trusted)]
            prototypes.learn(self.values, kept if len(kept) else learned, is_coarse)
            found.append(prototypes.in_parts(self.values, scored))
        order = torch.cat([scored for _, scored in self.folds]).argsort()
        return torch.cat(found)[order]

    def without_suspects(self, prototypes: Prototypes) -> Tensor:
        """Return the rows to learn from. A few faults would get a prototype of their own."""
        is_suspect = _are_outlying(
            self.held_out_distances(prototypes, is_coarse=True), SUSPECT_FROM
        )
        if names := [self.names[row] for row in is_suspect.nonzero()[:, 0].tolist()]:
            notice(
                f"{len(names):,} of the normal examples are unlike the rest, so no prototype "
                f"learns from them. See whether they are faults: {first_few(names)}."
            )
        return (~is_suspect).nonzero()[:, 0].cpu()


def _median_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Take the spread of the upper half, where the threshold lies."""
    median, upper = values.quantile(values.new_tensor([0.5, 0.75]), dim=0)
    return median, torch.maximum(MAD_TO_STD * (upper - median), values.std(0) / 4).clamp(min=1e-3)


def _are_outlying(values: Tensor, limit: float) -> Tensor:
    """Return which rows of (examples, kinds) have a robust z-score above the limit. Few can."""
    median, spread = _median_and_spread(values)
    z = ((values - median) / spread).amax(1)
    return (z > z.quantile(1 - MOST_SUSPECTS).clamp(min=limit)) & (len(z) >= MIN_FOR_SUSPECTS)
