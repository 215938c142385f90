"""How good predicted probabilities are: overall, for each group, and among very many classes."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from common.core.batches import chunks
from common.core.evaluation import Report
from common.core.samples import Sample, Table
from common.data.examples import ExampleSet
from common.methods.classifier import headlines
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.mistakes import MISTAKES_LISTED

# How good predicted probabilities are. `truth` and `predicted` are (examples, classes).

BINS = 15
FLOOR = 1e-12
PER_CLASS = ("class", "examples", "precision", "recall", "f1", "auroc", "average_precision")


def exclusive_metrics(
    truth: np.ndarray, predicted: np.ndarray, known: int, favoured: np.ndarray
) -> dict[str, float]:
    """Score distributions, and the labels that `favoured` gives. The model has `known` classes."""
    from sklearn import metrics

    labels = truth.argmax(1)
    predictions = favoured.argmax(1)
    seen = ~truth[:, known:].any(1)
    p = truth[seen, :known]
    q = predicted[seen, :known].clip(FLOOR)
    with warnings.catch_warnings(action="ignore"):  # of classes that one side lacks
        found = {
            "accuracy": metrics.accuracy_score(labels, predictions),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predictions),
            "macro_f1": metrics.f1_score(labels, predictions, average="macro", zero_division=0),
        }
    return found | {
        "auroc": _mean(_ranking(metrics.roc_auc_score, _top(truth), predicted)[:known]),
        "log_loss": _mean(-(p * np.log(q)).sum(1)),
        "kl": _mean(scipy.special.rel_entr(p, q).sum(1)),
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

    has = truth >= 0.5
    says = favoured >= 0.5
    p = truth[:, :known]
    q = predicted[:, :known].clip(FLOOR, 1 - FLOOR)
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
    """Bin examples by their confidence, and count each bin's right answers."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return np.bincount(bins, confidence - right, BINS)


def decisions(values: np.ndarray, independent: bool) -> np.ndarray:
    """Return which classes these probabilities choose, (examples, classes)."""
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

MAX_PRINTED = 50


def score_groups(scheme: LabelScheme, examples: ExampleSet, predicted: np.ndarray) -> Report:
    """Return the accuracy or the mean absolute error of each group, the worst first."""
    groups = np.array([example.group for example in examples])
    if len(names := sorted(set(groups.tolist()) - {""})) < 2:
        return Report({})
    if scheme.mode == "regression":
        metric = "mae"
        values = np.abs(predicted - scheme.truth(examples)).mean(1)
    else:
        metric = "accuracy"
        values = are_right(scheme, examples, predicted)
    rows = [
        (name, int(np.sum(groups == name)), float(values[groups == name].mean())) for name in names
    ]
    rows.sort(key=lambda row: row[2], reverse=metric == "mae")
    metrics = {f"{metric}/{name}": value for name, _, value in rows[:MAX_PRINTED]}
    return Report(metrics, {"groups": Table(("group", "examples", metric), rows)})


def are_right(scheme: LabelScheme, examples: ExampleSet, predicted: np.ndarray) -> np.ndarray:
    """Return for each example whether all of its answer is right."""
    unseen = scheme.unseen(examples)
    is_multi = scheme.mode == "multi"
    favoured = np.pad(scheme.favoured(predicted), ((0, 0), (0, len(unseen))))
    agree = decisions(scheme.truth(examples, unseen), is_multi) == decisions(favoured, is_multi)
    if (known := scheme.known(examples)) is not None:
        agree[:, : len(scheme.classes)] |= ~known
    return agree.all(1)


# Evaluating where a table of all examples by all classes would not fit in memory.

MAX_CELLS = 1 << 26
CELL_BATCH_SIZE = 1 << 22


def is_too_large(scheme: LabelScheme, examples: ExampleSet) -> bool:
    """Whether a table of all examples by all classes would take too much memory."""
    classes = len(scheme.classes)
    return scheme.mode != "regression" and max(len(examples), classes) * classes > MAX_CELLS


def runs_of(scheme: LabelScheme, examples: ExampleSet) -> list[range]:
    """Cut the examples into runs whose probabilities fit in little memory."""
    return chunks(len(examples), max(16, CELL_BATCH_SIZE // max(1, len(scheme.classes))))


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
    scheme: LabelScheme, examples: ExampleSet, predict: Callable[[range], np.ndarray]
) -> Report:
    """Give the usual metrics, without those that rank all examples for each class."""
    unseen = scheme.unseen(examples)
    known = len(scheme.classes)
    names = [*scheme.classes, *unseen]
    truth = scheme.sparse_truth(examples, unseen)
    score = _independent if scheme.mode == "multi" else _exclusive
    is_known = scheme.known(examples)
    parts = []
    for run in runs_of(scheme, examples):
        some = slice(run.start, run.stop)
        predicted = np.nan_to_num(predict(run))
        predicted = predicted if is_known is None else predicted * is_known[some]
        parts.append(score(truth[some], predicted, scheme.favoured(predicted)))
        if is_known is not None:
            parts[-1].sums["counted"] = is_known[some].sum()
    sums = {name: sum(part.sums[name] for part in parts) for name in parts[0].sums}
    is_wrong, errors, *classes = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("is_wrong", "errors", "is_true", "is_predicted", "is_hit")
    )
    true, predicted, hits = (np.bincount(indices, minlength=len(names)) for indices in classes)
    precision = hits / predicted.clip(1)
    recall = hits / true.clip(1)
    f1 = 2 * hits / (true + predicted).clip(1)
    count = len(examples)
    counted = sums.pop("counted")
    balanced = recall[true > 0]
    cells = 1
    if scheme.mode == "multi":
        specificity = 1 - (predicted - hits) / (count - true).clip(1)
        balanced = ((recall + specificity) / 2)[(true > 0) & (true < count)]
        cells = known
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

    worst = [i for i in np.argsort(-errors, kind="stable") if is_wrong[i]][:MISTAKES_LISTED]
    mistakes = [
        (
            examples[i].title,
            scheme.named(truth[i : i + 1].toarray()[0], unseen),
            scheme.named(scheme.favoured(predict(range(i, i + 1))[0])),
            errors[i],
        )
        for i in worst
    ]
    rows = zip(names, true, precision, recall, f1, strict=True)
    samples: dict[str, Sample] = {
        "classes": Table(PER_CLASS[:5], [row for row in rows if row[1]]),
        "mistakes": Table(("name", "label", "predicted", "squared_error"), mistakes),
    }
    headline = (
        None if scheme.mode == "multi" else headlines.of_classes(examples, names, *classes[:2])
    )
    return Report({name: float(value) for name, value in metrics.items()}, samples, (), headline)


def _exclusive(
    truth: "scipy.sparse.csr_array", predicted: np.ndarray, favoured: np.ndarray
) -> _Part:
    """Work on the few cells in which the truth is not 0."""
    count, known = predicted.shape
    rows = (cells := truth.tocoo()).row
    columns = cells.col
    weights = cells.data
    given = np.where(columns < known, predicted[rows, columns.clip(max=known - 1)], 0)
    labels = np.ravel(truth.argmax(axis=1))
    guesses = favoured.argmax(1)
    tops = predicted.argmax(1)
    is_seen = np.bincount(rows, columns >= known, count) == 0
    p = weights[is_seen[rows]]
    q = given[is_seen[rows]].clip(FLOOR)
    sums = {
        "log_loss": -p @ np.log(q),
        "kl": scipy.special.rel_entr(p, q).sum(),
        "counted": is_seen.sum(),
    }
    errors = np.einsum("ij,ij->i", predicted, predicted)
    errors += np.bincount(rows, weights * (weights - 2 * given), count)
    right = np.bincount(rows, weights * (columns == tops[rows]), count)
    bins = calibration_bins(predicted[range(count), tops], right)
    return _Part(sums, labels != guesses, errors, bins, labels, guesses, labels[labels == guesses])


def _independent(
    truth: "scipy.sparse.csr_array", predicted: np.ndarray, favoured: np.ndarray
) -> _Part:
    known = predicted.shape[1]
    dense = truth.toarray()
    p = dense[:, :known]
    q = predicted.clip(FLOOR, 1 - FLOOR)
    spare = (0, 0), (0, dense.shape[1] - known)
    has = dense >= 0.5
    says = np.pad(favoured >= 0.5, spare)
    predicted = np.pad(predicted, spare)
    sums = {"log_loss": -(p * np.log(q) + (1 - p) * np.log1p(-q)).sum(), "counted": p.size}
    errors = np.square(dense - predicted).sum(1)
    bins = calibration_bins(q.ravel(), p.ravel())
    classes = (table.nonzero()[1] for table in (has, says, has & says))
    return _Part(sums, (has != says).any(1), errors, bins, *classes)
