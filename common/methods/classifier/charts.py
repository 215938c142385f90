"""Charts of what a model has learned: numbers against the truth, and each class's recall."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from common.core.samples import Sample, new_figure, to_png
from common.data.examples import ExampleSet
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.metrics import decisions

# Scoring and drawing predicted numbers.

MAX_PANELS = 12


def regression_metrics(
    names: Sequence[str], truth: np.ndarray, predicted: np.ndarray
) -> dict[str, float]:
    """Return MAE, RMSE and R² as means over the targets, and for each if there are several."""
    from sklearn import metrics

    each = {
        "mae": np.abs(truth - predicted).mean(axis=0),
        "rmse": np.sqrt(np.square(truth - predicted).mean(axis=0)),
        "r2": np.full(len(names), np.nan),
    }
    if len(truth) > 1:
        each["r2"] = metrics.r2_score(truth, predicted, multioutput="raw_values")
    found = {metric: float(values.mean()) for metric, values in each.items()}
    if len(names) > 1:
        for metric, values in each.items():
            found |= {f"{metric}_{n}": float(v) for n, v in zip(names, values, strict=True)}
    return found


@dataclass(frozen=True)
class PredictedAgainstTrue:
    """A scatter plot of predicted numbers against the true ones."""

    names: Sequence[str]
    truth: np.ndarray
    predicted: np.ndarray
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        names = self.names[:MAX_PANELS]
        columns = min(3, len(names))
        rows = -(-len(names) // columns)
        figure = new_figure(4.5 * columns, 4.5 * rows)
        for index, name in enumerate(names):
            axes = figure.add_subplot(rows, columns, index + 1, xlabel="true", ylabel="predicted")
            axes.scatter(
                self.truth[:, index], self.predicted[:, index], s=12, alpha=0.6, linewidths=0
            )
            ends = self.truth[:, index].min(), self.truth[:, index].max()
            axes.plot(ends, ends, color="grey", linewidth=1)
            axes.set_title(name[:50], loc="left", parse_math=False)
        return to_png(figure)


# What a linear probe has learned, by its answers for examples that it was solved without.

MAX_CLASSES = 20
MAX_BINS = 8
EXAMPLES_IN_A_BIN = 15


def overview_of(scheme: LabelScheme, examples: ExampleSet, predicted: np.ndarray) -> Sample:
    """Return the chart that sums up these predictions."""
    truth = scheme.truth(examples)
    is_multi = scheme.mode == "multi"
    if scheme.mode == "regression":
        return PredictedAgainstTrue(scheme.classes, truth, predicted)
    has, says = (decisions(values, is_multi) for values in (truth, scheme.favoured(predicted)))
    known = scheme.known(examples)
    is_right = ((has == says) | (False if known is None else ~known)).all(1)
    found = (has & says).sum(0)
    confidence = np.array([scheme.answer(row, np.nan)["confidence"] for row in predicted])
    return Overview(scheme.classes, found, has.sum(0), confidence, is_right)


@dataclass(frozen=True)
class Overview:
    """Each class's recall, and how well the confidence is calibrated."""

    names: Sequence[str]
    found: np.ndarray
    counts: np.ndarray
    """For each class."""
    confidence: np.ndarray
    is_right: np.ndarray
    """For each example."""
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        figure = new_figure(13, 4.4)
        figure.suptitle(
            f"{self.is_right.mean():.1%} of {len(self.is_right):,} training examples are right "
            "when the head is solved without them",
            fontsize=11,
        )
        classes, calibration, coverage = figure.subplots(1, 3)
        self._draw_classes(classes)
        order = np.argsort(-self.confidence, kind="stable")
        bins = np.array_split(order, int(np.clip(len(order) // EXAMPLES_IN_A_BIN, 1, MAX_BINS)))
        said, right = (
            [values[rows].mean() for rows in bins] for values in (self.confidence, self.is_right)
        )
        calibration.plot([0, 1], [0, 1], color="grey", linewidth=1)
        calibration.plot(said, right, "o-")
        calibration.set(title="Does its confidence hold?", xlabel="confidence", ylabel="right")
        answered = np.arange(1, len(order) + 1)
        coverage.plot(answered / len(order), self.is_right[order].cumsum() / answered)
        coverage.set(title="If only the surest are answered", xlabel="answered", ylabel="right")
        coverage.set(xlim=(0, 1), ylim=(max(0, self.is_right.mean() - 0.15), 1.01))
        for axes in (calibration, coverage):
            axes.grid(alpha=0.3)
        return to_png(figure)

    def _draw_classes(self, axes: Any) -> None:
        recall = self.found / self.counts.clip(min=1)
        shown = [i for i in np.argsort(recall, kind="stable") if self.counts[i]][:MAX_CLASSES]
        names = [f"{self.names[i][:24]} ({self.found[i]} of {self.counts[i]})" for i in shown]
        axes.barh(range(len(shown)), recall[shown])
        axes.set_yticks(range(len(shown)), names, parse_math=False, fontsize=8)
        axes.invert_yaxis()
        title = "Each class" if len(self.names) <= MAX_CLASSES else "The hardest classes"
        axes.set(title=title, xlabel="found", xlim=(0, 1))
