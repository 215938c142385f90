"""How good predicted probabilities are. `truth` and `predicted` are (examples, classes)."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.special import rel_entr

BINS = 15
FLOOR = 1e-12
PER_CLASS = ("class", "examples", "precision", "recall", "f1", "auroc", "average_precision")


def exclusive_metrics(
    truth: np.ndarray, predicted: np.ndarray, known: int, favoured: np.ndarray
) -> dict[str, float]:
    """Score distributions, and the labels that `favoured` gives. The model has `known` classes."""
    from sklearn import metrics

    labels, predictions = truth.argmax(1), favoured.argmax(1)
    seen = ~truth[:, known:].any(1)
    p, q = truth[seen, :known], predicted[seen, :known].clip(FLOOR)
    with warnings.catch_warnings(action="ignore"):  # of classes that one side lacks
        found = {
            "accuracy": metrics.accuracy_score(labels, predictions),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predictions),
            "macro_f1": metrics.f1_score(labels, predictions, average="macro", zero_division=0),
        }
    return found | {
        "auroc": _mean(_ranking(metrics.roc_auc_score, _top(truth), predicted)[:known]),
        "log_loss": _mean(-(p * np.log(q)).sum(1)),
        "kl": _mean(rel_entr(p, q).sum(1)),
        "brier": float(np.square(truth - predicted).sum(1).mean()),
        "calibration_error": calibration_error(
            predicted.max(1), truth[range(len(truth)), predicted.argmax(1)]
        ),
    }


def independent_metrics(
    truth: np.ndarray, predicted: np.ndarray, known: int, favoured: np.ndarray
) -> dict[str, float]:
    """Score sigmoids. A class is chosen where `favoured` reaches 0.5. NaN is an unknown cell."""
    from sklearn import metrics

    has, says = truth >= 0.5, favoured >= 0.5
    p, q = truth[:, :known], predicted[:, :known].clip(FLOOR, 1 - FLOOR)
    p, q = p[~np.isnan(p)], q[~np.isnan(p)]
    used = (has | says).any(0)
    scores = metrics.f1_score(has, says, average=None, zero_division=0)
    return {
        "accuracy": metrics.accuracy_score(has, says),
        "balanced_accuracy": _mean(
            _ranking(metrics.balanced_accuracy_score, has, says + 0 * truth)
        ),
        "macro_f1": _mean(scores[used]),
        "auroc": _mean(_ranking(metrics.roc_auc_score, has, predicted)[:known]),
        "log_loss": float(-(p * np.log(q) + (1 - p) * np.log1p(-q)).mean()),
        "brier": float(np.nanmean(np.square(truth - predicted))),
        "calibration_error": calibration_error(q, p),
    }


def mean_average_precision(has: np.ndarray, predicted: np.ndarray) -> float:
    """Average the average precision over the classes that some example has."""
    from sklearn import metrics

    return _mean(
        [metrics.average_precision_score(y, s) for y, s in _known(has, predicted) if y.any()]
    )


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """How far confidence is from accuracy, over 15 bins of equal width (Guo et al. 2017)."""
    return float(np.abs(calibration_bins(confidence, right)).sum() / len(confidence))


def calibration_bins(confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return np.bincount(bins, confidence - right, BINS)


def decisions(values: np.ndarray, independent: bool) -> np.ndarray:
    return values >= 0.5 if independent else _top(values)


def per_class(
    names: Sequence[str], has: np.ndarray, says: np.ndarray, predicted: np.ndarray
) -> Iterator[tuple[object, ...]]:
    """Yield a row of `PER_CLASS` for each class."""
    from sklearn import metrics

    *scores, counts = metrics.precision_recall_fscore_support(has, says, zero_division=0)
    for score in (metrics.roc_auc_score, metrics.average_precision_score):
        scores.append(_ranking(score, has, predicted))
    return zip(names, counts.astype(int), *scores, strict=True)


def _top(values: np.ndarray) -> np.ndarray:
    return np.arange(values.shape[1]) == values.argmax(1)[:, None]


def _ranking(score: Callable[..., float], has: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Score each class, with NaN where all examples have it or none does."""
    columns = _known(has, values)
    return np.array([score(y, s) if 0 < y.sum() < len(y) else math.nan for y, s in columns])


def _known(has: np.ndarray, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each class's truth and scores, for the examples whose score is not NaN."""
    return ((y[~np.isnan(s)], s[~np.isnan(s)]) for y, s in zip(has.T, values.T, strict=True))


def _mean(values: Sequence[float] | np.ndarray) -> float:
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else math.nan
