"""Each group's own figure, which shows the patient or the site that an average hides."""

import numpy as np

from common.core.evaluation import Report
from common.core.samples import Table
from common.data.examples import Labelled
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.evaluation.metrics import decisions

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
