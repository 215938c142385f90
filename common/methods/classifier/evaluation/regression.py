"""Scoring and drawing predicted numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from common.core.samples import new_figure, to_png

MOST_PANELS = 12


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
    names: Sequence[str]
    truth: np.ndarray
    predicted: np.ndarray
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        names = self.names[:MOST_PANELS]
        columns = min(3, len(names))
        rows = -(-len(names) // columns)
        figure = new_figure(4.5 * columns, 4.5 * rows)
        for at, name in enumerate(names):
            axes = figure.add_subplot(rows, columns, at + 1, xlabel="true", ylabel="predicted")
            axes.scatter(self.truth[:, at], self.predicted[:, at], s=12, alpha=0.6, linewidths=0)
            ends = self.truth[:, at].min(), self.truth[:, at].max()
            axes.plot(ends, ends, color="grey", linewidth=1)
            axes.set_title(name[:50], loc="left", parse_math=False)
        return to_png(figure)
