"""Evaluating where a table of all examples by all classes would not fit in memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import rel_entr

from common.core.batches import chunks
from common.core.evaluation import Report
from common.core.samples import Sample, Table
from common.data.examples import Labelled
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.evaluation import metrics as scoring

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
        "classes": Table(scoring.PER_CLASS[:5], [row for row in rows if row[1]]),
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
    p, q = weights[is_seen[rows]], given[is_seen[rows]].clip(scoring.FLOOR)
    sums = {"log_loss": -p @ np.log(q), "kl": rel_entr(p, q).sum(), "counted": is_seen.sum()}
    errors = np.einsum("ij,ij->i", predicted, predicted)
    errors += np.bincount(rows, weights * (weights - 2 * given), count)
    right = np.bincount(rows, weights * (columns == tops[rows]), count)
    bins = scoring.calibration_bins(predicted[range(count), tops], right)
    return _Part(sums, labels != guesses, errors, bins, labels, guesses, labels[labels == guesses])


def _independent(truth: csr_array, predicted: np.ndarray, favoured: np.ndarray) -> _Part:
    known, dense = predicted.shape[1], truth.toarray()
    p, q = dense[:, :known], predicted.clip(scoring.FLOOR, 1 - scoring.FLOOR)
    spare = (0, 0), (0, dense.shape[1] - known)
    has, says, predicted = dense >= 0.5, np.pad(favoured >= 0.5, spare), np.pad(predicted, spare)
    sums = {"log_loss": -(p * np.log(q) + (1 - p) * np.log1p(-q)).sum(), "counted": p.size}
    errors, bins = (
        np.square(dense - predicted).sum(1),
        scoring.calibration_bins(q.ravel(), p.ravel()),
    )
    classes = (own.nonzero()[1] for own in (has, says, has & says))
    return _Part(sums, (has != says).any(1), errors, bins, *classes)
