"""How good predicted probabilities are: overall, for each group, and among very many classes."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import rel_entr

from common.core.batches import chunks
from common.core.evaluation import Report
from common.core.samples import Sample, Table
from common.data.examples import Labelled
from common.methods.classifier.labels import LabelScheme

# How good predicted probabilities are. `truth` and `predicted` are (examples, classes).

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


# Each group's own figure, which shows the patient or the site that an average hides.

MOST_PRINTED = 50


def score_groups(scheme: LabelScheme, items: Labelled, predicted: np.ndarray) -> Report:
    """Return the accuracy or the mean absolute error of each group, the worst first."""
    groups = np.array([item.group for item in items])
    if len(names := sorted(set(groups.tolist()) - {""})) < 2:
        return Report({})
    if scheme.mode == "regression":
        metric, values = "mae", np.abs(predicted - scheme.truth(items)).mean(1)
    else:
        metric, values = "accuracy", _are_right(scheme, items, predicted)
    rows = [
        (name, int(np.sum(groups == name)), float(values[groups == name].mean())) for name in names
    ]
    rows.sort(key=lambda row: row[2], reverse=metric == "mae")
    metrics = {f"{metric}/{name}": value for name, _, value in rows[:MOST_PRINTED]}
    return Report(metrics, {"groups": Table(("group", "examples", metric), rows)})


def _are_right(scheme: LabelScheme, items: Labelled, predicted: np.ndarray) -> np.ndarray:
    unseen, is_multi = scheme.unseen(items), scheme.mode == "multi"
    favoured = np.pad(scheme.favoured(predicted), ((0, 0), (0, len(unseen))))
    agree = decisions(scheme.truth(items, unseen), is_multi) == decisions(favoured, is_multi)
    if (known := scheme.known(items)) is not None:
        agree[:, : len(scheme.classes)] |= ~known
    return agree.all(1)


# Evaluating where a table of all examples by all classes would not fit in memory.

MOST_CELLS, CELLS_AT_ONCE = 1 << 26, 1 << 22
MISTAKES_LISTED = 50


def is_too_large(scheme: LabelScheme, items: Labelled) -> bool:
    classes = len(scheme.classes)
    return scheme.mode != "regression" and max(len(items), classes) * classes > MOST_CELLS


def runs_of(scheme: LabelScheme, items: Labelled) -> list[range]:
    """Cut the examples into runs whose probabilities fit in little memory."""
    return chunks(len(items), max(16, CELLS_AT_ONCE // len(scheme.classes)))


class _Part(NamedTuple):
    """What the metrics need of some examples."""

    sums: dict[str, float]
    is_wrong: np.ndarray
    errors: np.ndarray
    bins: np.ndarray
    """By how much confidence exceeds accuracy, summed within each bin of confidence."""
    is_true: np.ndarray
    is_predicted: np.ndarray
    is_hit: np.ndarray
    """Like the two before it: the classes, once for each example."""


def score_in_parts(
    scheme: LabelScheme, items: Labelled, predict: Callable[[range], np.ndarray]
) -> Report:
    """Give the usual metrics, without those that rank all examples for each class."""
    unseen, known = scheme.unseen(items), len(scheme.classes)
    names, truth = [*scheme.classes, *unseen], scheme.sparse_truth(items, unseen)
    score = _independent if scheme.mode == "multi" else _exclusive
    is_known = scheme.known(items)
    parts = []
    for run in runs_of(scheme, items):
        some, predicted = slice(run.start, run.stop), np.nan_to_num(predict(run))
        predicted = predicted if is_known is None else predicted * is_known[some]
        parts.append(score(truth[some], predicted, scheme.favoured(predicted)))
        if is_known is not None:
            parts[-1].sums["counted"] = is_known[some].sum()
    sums = {name: sum(part.sums[name] for part in parts) for name in parts[0].sums}
    is_wrong, errors, *classes = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("is_wrong", "errors", "is_true", "is_predicted", "is_hit")
    )
    true, predicted, hits = (np.bincount(own, minlength=len(names)) for own in classes)
    precision, recall = hits / predicted.clip(1), hits / true.clip(1)
    f1, count, counted = 2 * hits / (true + predicted).clip(1), len(items), sums.pop("counted")
    balanced, cells = recall[true > 0], 1
    if scheme.mode == "multi":
        specificity = 1 - (predicted - hits) / (count - true).clip(1)
        balanced, cells = ((recall + specificity) / 2)[(true > 0) & (true < count)], known
    metrics = {
        "accuracy": 1 - is_wrong.mean(),
        "balanced_accuracy": balanced.mean(),
        "macro_f1": f1[true + predicted > 0].mean(),
        **{name: total / counted if counted else np.nan for name, total in sums.items()},
        "brier": errors.mean() / (len(names) if scheme.mode == "multi" else 1),
        "calibration_error": np.abs(sum(part.bins for part in parts)).sum() / (count * cells),
    }
    if unseen:
        metrics["unseen_labels"] = int((truth[:, known:].sum(1) > 0).sum())

    worst = [at for at in np.argsort(-errors, kind="stable") if is_wrong[at]][:MISTAKES_LISTED]
    mistakes = [
        (
            items[at].title,
            scheme.named(truth[at : at + 1].toarray()[0], unseen),
            scheme.named(scheme.favoured(predict(range(at, at + 1))[0])),
            errors[at],
        )
        for at in worst
    ]
    rows = zip(names, true, precision, recall, f1, strict=True)
    samples: dict[str, Sample] = {
        "classes": Table(PER_CLASS[:5], [row for row in rows if row[1]]),
        "mistakes": Table(("name", "label", "predicted", "squared_error"), mistakes),
    }
    return Report({name: float(value) for name, value in metrics.items()}, samples)


def _exclusive(truth: csr_array, predicted: np.ndarray, favoured: np.ndarray) -> _Part:
    """Work on the few cells in which the truth is not 0."""
    count, known = predicted.shape
    rows, columns, weights = (cells := truth.tocoo()).row, cells.col, cells.data
    given = np.where(columns < known, predicted[rows, columns.clip(max=known - 1)], 0)
    labels, guesses, tops = np.ravel(truth.argmax(axis=1)), favoured.argmax(1), predicted.argmax(1)
    is_seen = np.bincount(rows, columns >= known, count) == 0
    p, q = weights[is_seen[rows]], given[is_seen[rows]].clip(FLOOR)
    sums = {"log_loss": -p @ np.log(q), "kl": rel_entr(p, q).sum(), "counted": is_seen.sum()}
    errors = np.einsum("ij,ij->i", predicted, predicted)
    errors += np.bincount(rows, weights * (weights - 2 * given), count)
    right = np.bincount(rows, weights * (columns == tops[rows]), count)
    bins = calibration_bins(predicted[range(count), tops], right)
    return _Part(sums, labels != guesses, errors, bins, labels, guesses, labels[labels == guesses])


def _independent(truth: csr_array, predicted: np.ndarray, favoured: np.ndarray) -> _Part:
    known, dense = predicted.shape[1], truth.toarray()
    p, q = dense[:, :known], predicted.clip(FLOOR, 1 - FLOOR)
    spare = (0, 0), (0, dense.shape[1] - known)
    has, says, predicted = dense >= 0.5, np.pad(favoured >= 0.5, spare), np.pad(predicted, spare)
    sums = {"log_loss": -(p * np.log(q) + (1 - p) * np.log1p(-q)).sum(), "counted": p.size}
    errors, bins = (
        np.square(dense - predicted).sum(1),
        calibration_bins(q.ravel(), p.ravel()),
    )
    classes = (own.nonzero()[1] for own in (has, says, has & says))
    return _Part(sums, (has != says).any(1), errors, bins, *classes)
