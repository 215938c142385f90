"""Choosing between two backbones, or both, by leave-one-out scores on a sample of the pictures."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from common.core.console import quietly
from common.core.devices import default_device
from common.core.evaluation import Evaluator
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet, decode_usable
from common.data.files.listing import File
from common.data.reading import Reading, ReadingFlags
from common.data.rows import Row
from common.data.splits.copies import first_alike
from common.data.tables.labels import Label
from common.encoding.freezing import name_in_words
from common.models.pretrained import require
from common.models.ridge import prior_shifts, solve_ridge
from common.vision.auto import BUDGET, SIZES, ImageStatistics, default_backbone, rival_of
from common.vision.backbones import bands_of_data, load_pretrained
from common.vision.label_preserving import is_one_of_each, labelled_sample, varying_targets
from common.vision.modality import ImageModality
from common.vision.settings import ImageSettings

RIVAL_COST = 2.7
"""In passes of the usual backbone at 224 pixels. SigLIP 2 is poor at any smaller size."""
MAX_COMPARED = 256
MIN_COMPARED = 40
LEAST_GAIN, GAIN_PER_DOUBLING = 0.02, 0.04
"""A dearer choice must cut the squared error by so much, and more the longer it takes."""
NEGLIGIBLE_COST = 0.1
GAIN_OF_FINE_TUNING = 0.08
"""What is put down to the usual backbone, where that would be fine-tuned."""
MAX_VIEWS = 2
BUDGET_WITH_VIEWS = 900
"""The passes that the rival may take, for a set to get views: about a hundred pictures."""
SETTLE_THE_BACKBONE = {"backbone", "second_backbone", "image_size", "image_width", "init_from"}

Winner = Literal["usual", "rival", "both"]


@dataclass(frozen=True)
class Backbones:
    """The outcome of a comparison."""

    settings: Mapping[str, Any]
    """What changes in the settings of the usual backbone. Empty where that stays."""
    remark: str = ""
    """A sentence on what was compared, with a space before it."""


def choose_backbones(
    config: Any,
    given: Collection[str],
    images: ImageStatistics,
    files: Sequence[File],
    labels: Sequence[Label],
    *,
    needs_text: bool = False,
    would_fine_tune: bool = False,
) -> Backbones:
    """Take the usual backbone, its rival, or both. A dearer choice has to gain clearly.

    `images.count` is how many pictures the choice will encode. With `needs_text`, the rival is kept
    for its text tower.
    """
    rival = rival_of(config)
    can_compare = config.effort != "quick" and not config.stream and any(labels)
    if not rival or not (can_compare or needs_text):
        return Backbones({})
    if SETTLE_THE_BACKBONE.intersection(given) or bands_of_data(config):
        return Backbones({})
    require(lambda: load_pretrained(rival, None))
    if not can_compare:
        return _taken("rival", rival, images, config.effort)
    rows = labelled_sample(labels, MAX_COMPARED)
    if config.effort == "best" or len(rows) < MIN_COMPARED or is_one_of_each(labels):
        why = "" if config.effort == "best" else " Too few can be left out to compare the two."
        # Unseen, the usual backbone is worth having only where it costs little beside the rival.
        takes_both = config.effort == "best" or images.size(config.effort) < SIZES[-1]
        return replace(
            _taken("both" if takes_both else "rival", rival, images, config.effort), remark=why
        )
    usual = default_backbone(config)
    size = images.size(config.effort)
    pair = config.model_copy(
        update={"backbone": usual, "second_backbone": rival, "image_size": size}
    )
    scores, targets = _left_out(pair, [files[row] for row in rows], [labels[row] for row in rows])
    if not targets.shape[1]:
        return Backbones({})
    costs = {"usual": (size / SIZES[-1]) ** 2, "rival": RIVAL_COST}
    costs["both"] = sum(costs.values())
    errors = {name: (score - targets).square().sum(1) for name, score in scores.items()}
    if would_fine_tune:
        errors["usual"] *= 1 - GAIN_OF_FINE_TUNING
    winner: Winner = "rival" if needs_text else "usual"
    for other in ("rival", "both"):
        extra_passes = images.count * (costs[other] - costs[winner])
        if _gains_clearly(errors[winner], errors[other], extra_passes):
            winner = other
    # On small pictures the usual backbone adds a tenth to the time, and as a rule gains a little.
    is_cheap = costs["usual"] < RIVAL_COST * NEGLIGIBLE_COST
    if winner == "rival" and is_cheap and not _gains_clearly(errors["both"], errors["rival"], 0):
        winner = "both"
    names = name_in_words(usual), name_in_words(rival), "both"
    found = (f"{n} {_figure(s, targets)}" for n, s in zip(names, scores.values(), strict=True))
    remark = f" Leave-one-out on {len(targets):,} of them: {', '.join(found)}."
    return replace(_taken(winner, rival, images, config.effort), remark=remark)


def _taken(winner: Winner, rival: str, images: ImageStatistics, effort: str) -> Backbones:
    """Views of the rival cost more than they bring, unless the set is very small."""
    if winner == "usual":
        return Backbones({})
    size = images.size(effort)
    cost = RIVAL_COST + (winner == "both") * (size / SIZES[-1]) ** 2
    views = min(MAX_VIEWS, max(0, int(BUDGET_WITH_VIEWS / (images.count * cost)) - 1))
    settings = {"views": images.views(size, effort) if effort == "best" else views}
    if winner == "both":
        return Backbones(settings | {"second_backbone": rival})
    return Backbones(settings | {"backbone": rival, "image_size": None})


def _gains_clearly(errors: Tensor, dearer: Tensor, extra_passes: float) -> bool:
    gains = errors - dearer
    least = LEAST_GAIN + GAIN_PER_DOUBLING * math.log2(1 + max(0, extra_passes) / BUDGET)
    standard_error = gains.std() / len(gains) ** 0.5
    return bool(gains.mean() > max(least * errors.mean(), standard_error))


def _figure(scores: Tensor, targets: Tensor) -> str:
    """Return the accuracy where each example has one class, and else R²."""
    if targets.shape[1] > 1 and (targets.count_nonzero(1) == 1).all():
        return f"{(scores.argmax(1) == targets.argmax(1)).double().mean():.0%} right"
    return f"R² {1 - (scores - targets).square().mean() / targets.var(0, correction=0).mean():.2f}"


def _left_out(
    config: ImageSettings, files: Sequence[File], labels: Sequence[Label]
) -> tuple[dict[Winner, Tensor], Tensor]:
    """Return each choice's leave-one-out scores, and the targets. Training reuses the features."""
    modality = ImageModality(config)
    reading = Reading(ReadingFlags(skip_bad_files=True))  # which training reports
    reading.report.may_measure_pixels = True
    decode, identity = modality.decoder([Row(file, {}) for file in files], reading)
    with quietly():
        pairs = list(zip(files, labels, strict=True))
        usable, arrays = decode_usable(pairs, lambda pair: pair[0], decode, identity, reading)
    examples = ExampleSet.of_arrays(arrays)
    encoder = modality.encoder
    usual, rival = (list(member.group_sizes().values()) for member in encoder.members)
    frozen = FrozenFeatures(modality.frozen_encoder(encoder), examples)
    features = frozen.gather(Evaluator(default_device(), 0))
    targets = varying_targets([label for _, label in usable])
    folds = torch.from_numpy(first_alike(examples.digests())).unique(return_inverse=True)[1]

    def solved(columns: Tensor, sizes: Sequence[int]) -> Tensor:
        ridge = solve_ridge(columns.clone(), sizes, [1.0] * len(sizes), targets, folds)
        return ridge.loo_scores + prior_shifts(targets, folds)

    if not targets.shape[1]:
        return {}, targets
    of_usual, of_rival = features.split([sum(usual), sum(rival)], dim=1)
    scores: dict[Winner, Tensor] = {
        "usual": solved(of_usual, usual),
        "rival": solved(of_rival, rival),
        "both": solved(features, usual + rival),
    }
    return scores, targets
