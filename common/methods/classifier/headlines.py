"""The classifier's headline for each kind of label, and how far its confidence can be trusted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from common.core.evaluation import Report
from common.core.headline import Headline
from common.data.examples import ExampleSet

UNBALANCED = 0.7
"""Where one class has this share, accuracy says little, and each class counts alike."""
TARGETS = (95, 99)
CORRECTED = {"corrected_accuracy": "against the corrected labels"}


def _of(examples: ExampleSet, metric: str, meaning: str, scores: np.ndarray) -> Headline:
    groups = [example.group for example in examples]
    names = [example.cache_key for example in examples]
    return Headline(metric, meaning, scores, groups, names)


def of_classes(
    examples: ExampleSet, names: Sequence[str], is_true: np.ndarray, is_predicted: np.ndarray
) -> Headline:
    """Return the accuracy of one class for each example. The arrays are class numbers."""
    is_right = is_true == is_predicted
    sizes = np.bincount(is_true)
    beside = {
        "accuracy": "",
        "balanced_accuracy": "the mean of the classes' own accuracies",
        "calibration_error": "how far its confidence is from its accuracy",
        **CORRECTED,
    }
    headline = replace(
        _of(examples, "accuracy", "the accuracy", is_right),
        chance=float(sizes.max() / len(examples)),
        chance_meaning="for always answering the commonest class",
        advice=_advice(names, is_true[~is_right], is_predicted[~is_right]),
        beside=beside,
    )
    classes = np.count_nonzero(sizes)
    if classes == 1:  # which always answering it would get right
        return replace(headline, chance=1 / len(names), chance_meaning="by chance")
    if sizes.max() < UNBALANCED * len(examples):
        return headline
    recalls = np.bincount(is_true, is_right) / sizes.clip(min=1)
    weights = len(examples) / (classes * sizes[is_true])
    return replace(
        headline,
        metric="balanced_accuracy",
        meaning="the balanced accuracy",
        scores=recalls.sum() / classes + weights * (is_right - recalls[is_true]),
        max_count=int(sizes[sizes > 0].min() * classes),
        chance=1 / classes,
    )


def _advice(names: Sequence[str], missed: np.ndarray, said: np.ndarray) -> str:
    pairs = Counter(
        tuple(sorted(pair)) for pair in zip(missed.tolist(), said.tolist(), strict=True)
    )
    if not pairs:
        return "It makes no mistake there, so try it on data from another day or place."
    (first, second), count = pairs.most_common(1)[0]
    if count < 3:
        return "More examples would most likely help, and `audit` finds wrong labels."
    return (
        f"It most often confuses {names[first]} and {names[second]} ({count:,} of {len(missed):,} "
        "mistakes), so more examples of those would most likely help."
    )


def of_several_labels(
    examples: ExampleSet, is_true: np.ndarray, is_predicted: np.ndarray
) -> Headline:
    """Return the share of examples whose labels are all right. The arrays have a row for each."""
    commonest = np.unique(is_true, axis=0, return_counts=True)[1].max()
    is_right = (is_true == is_predicted).all(1)
    return replace(
        _of(examples, "accuracy", "the share with every label right", is_right),
        chance=float(commonest / len(examples)) if commonest < UNBALANCED * len(examples) else None,
        chance_meaning="for always answering the commonest labels",
        beside={
            "macro_f1": "the mean of the classes' F1",
            "mean_average_precision": "how well each class is ranked",
            **CORRECTED,
        },
    )


def of_numbers(examples: ExampleSet, truth: np.ndarray, predicted: np.ndarray) -> Headline | None:
    """Return R². Each example's score is its influence on that ratio, by the delta method."""
    deviations = np.square(truth - truth.mean(0))
    variance = deviations.mean(0)
    if not variance.all():
        return None
    errors = np.square(truth - predicted)
    unexplained = errors.mean(0) / variance
    scores = 1 - unexplained - (errors - unexplained * deviations) / variance
    return replace(
        _of(examples, "r2", "R²", scores.mean(1)),
        is_share=False,
        chance=0.0,
        chance_meaning="for always answering the mean",
        advice="More examples would most likely help, and `audit` finds wrong values.",
        beside={"mae": "the mean error, in the labels' unit", "rmse": "the root mean square error"},
    )


def of_anomalies(examples: ExampleSet, is_anomaly: np.ndarray, scores: np.ndarray) -> Headline:
    """Return the AUROC, from each example's placement (DeLong et al. 1988), or else one rate."""
    beside = {
        "detection_rate": "of the anomalies are flagged",
        "false_alarm_rate": "of the normal examples are flagged",
    }
    if is_anomaly.all():
        return _of(examples, "detection_rate", "the detection rate", scores > 0)
    if not is_anomaly.any():
        return replace(
            _of(examples, "false_alarm_rate", "the rate of false alarms", scores > 0),
            advice="Give a few faults as --test-data, to learn how many it finds.",
        )
    sides = is_anomaly, ~is_anomaly
    placements = scipy.stats.rankdata(scores)
    for side in sides:  # the share of the other side that lies below it
        placements[side] -= scipy.stats.rankdata(scores[side])
        placements[side] /= np.sum(~side)
    placements[~is_anomaly] = 1 - placements[~is_anomaly]
    auroc = placements[is_anomaly].mean()
    sizes = np.where(is_anomaly, is_anomaly.sum(), np.sum(~is_anomaly))
    return replace(
        _of(examples, "auroc", "the AUROC", auroc + (placements - auroc) * len(scores) / sizes),
        max_count=int(sizes.min()),
        chance=0.5,
        advice="More normal examples, of every kind that occurs, would most likely help.",
        beside=beside,
    )


def confidence_thresholds(confidence: np.ndarray, is_right: np.ndarray) -> Report:
    """Say from what confidence the answers are right 95 % and 99 % of the time."""
    order = np.argsort(-confidence, kind="stable")
    levels = np.floor(confidence[order] * 1e4) / 1e4  # so that the printed threshold is the one
    answered = np.arange(1, len(order) + 1)
    right = is_right[order].cumsum()
    can_cut = np.r_[levels[1:] < levels[:-1], True]
    metrics = {}
    remarks = []
    for target in TARGETS:
        least = 100 // (100 - target)  # fewer answers cannot show such a rate
        reached = np.flatnonzero(can_cut & (100 * right >= target * answered) & (answered >= least))
        if not len(reached):
            remarks.append(
                f"No confidence leaves {least} answers or more that are {target} % right."
            )
            continue
        threshold = float(levels[reached[-1]])
        left = len(order) - int(answered[reached[-1]])
        metrics[f"confidence_for_{target}"] = threshold
        metrics[f"left_for_{target}"] = left / len(order)
        remarks.append(
            f"From a confidence of {threshold:g}, {target} % of these answers are right. That "
            f"leaves {left:,} of {len(order):,} inputs ({left / len(order):.0%}) for a person."
        )
    return Report(metrics, remarks=remarks)
