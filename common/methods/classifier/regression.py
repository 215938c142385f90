"""Numbers as targets: recognising them, scaling them, and scoring predictions of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_array
from sklearn import metrics
from torch import Tensor

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.samples import new_figure, to_png
from common.data.labels import Label, Unlabelled
from common.data.tables import is_number, to_number
from common.methods.classifier.dataset import Item, Labelled
from common.methods.classifier.targets import LabelScheme

VALUE = "value"
"""The name of the target where there is only one."""
MOST_CLASSES = 12
"""So many distinct numbers, such as doses of 0.5, 1 and 1.5, may well be classes."""
MOST_PANELS = 12


def are_measurements(labels: Iterable[Label]) -> bool:
    """Whether labels are plainly numbers to predict, and not classes, shares or votes."""
    labels = [label for label in labels if label]
    if labels and all(list(label.values()) == [1] for label in labels):
        names = {name for label in labels for name in label}
        if not all(map(is_number, names)):
            return False
        values = np.array([to_number(name, "") for name in names])
        are_many = len(values) > min(MOST_CLASSES, len(labels) / 2)
        return are_many and bool((values % 1 > 0).any())
    values = np.array([weight for label in labels for weight in label.values()])
    if not (values % 1 > 0).any() or ((values >= 0) & (values <= 1)).all():
        return False
    sums = [sum(label.values()) for label in labels]
    return bool((values < 0).any() or np.ptp(sums) > 0.06 * np.mean(sums))  # unlike percentages


@dataclass(frozen=True)
class Regression(LabelScheme):
    """`classes` names the numbers. The network learns each at a mean of 0 and a spread of 1."""

    mean: Sequence[float] = ()
    std: Sequence[float] = ()

    @classmethod
    def of(cls, train: Labelled) -> "Regression":
        labels = [item.label for item in train if item.label]
        if not labels:
            raise UserError("The training data has no numbers to learn. Give --label-column.")
        is_single = all(list(label.values()) == [1] for label in labels)
        names = [VALUE] if is_single else list(dict.fromkeys(n for own in labels for n in own))
        unscaled = cls(names, "regression")
        values = unscaled.truth(train)
        if np.isnan(values).any(axis=1).all():
            raise UserError(f"No training example has all of {first_few(names)}. Name fewer.")
        mean, std = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        ranges = [
            f"{name} from {np.nanmin(own):.4g} to {np.nanmax(own):.4g}"
            for name, own in zip(names, values.T, strict=True)
        ]
        notice(
            f"labels: found numbers ({first_few(ranges)}). Learning them by squared error "
            "(--labels regression). If they are classes, give --labels hard."
        )
        return cls(names, "regression", mean.tolist(), np.where(std > 0, std, 1).tolist())

    def _numbers(self, item: Item) -> list[float]:
        if list(self.classes) != [VALUE]:
            return [item.label.get(name, np.nan) for name in self.classes]
        if len(item.label) > 1:
            raise UserError(f"{item.name} has several labels where one number belongs. Correct it.")
        value = to_number(next(iter(item.label), ""), f"The label of {item.name}")
        if np.isinf(value):
            raise UserError(f"The label of {item.name} is infinite. Correct it.")
        return [value]

    def truth(self, items: Labelled, extra: Sequence[str] = ()) -> np.ndarray:
        return np.array([self._numbers(item) for item in items], float)

    def targets(self, items: Labelled) -> np.ndarray:
        return (self.truth(items) - self.mean) / self.std

    def sparse_targets(self, items: Labelled) -> csr_array:
        return csr_array(self.targets(items))

    def usable(self, items: Labelled, what: str) -> Labelled:
        is_whole = ~np.isnan(self.truth(items)).any(axis=1)
        if not is_whole.any():
            raise Unlabelled(f"No example of {what} has its numbers. Give --label-column.")
        if bare := [items[at].name for at in np.flatnonzero(~is_whole)]:
            notice(
                f"Warning: left out {len(bare):,} of {what} that lack a number: {first_few(bare)}."
            )
        return items.take(np.flatnonzero(is_whole).tolist())

    def with_commas_parted(self, items: Labelled) -> Labelled:
        return items

    def unseen(self, items: Labelled) -> list[str]:
        return []

    def strata(self, items: Labelled) -> list[int]:
        """Return each example's decile of the first number."""
        ranks = self.truth(items)[:, 0].argsort(kind="stable").argsort()
        return (ranks * 10 // len(items)).tolist()

    def class_weights(self, asked: Sequence[str], targets: np.ndarray | csr_array) -> np.ndarray:
        if asked:
            raise UserError("--class-weights needs classes, and the labels are numbers.")
        return np.ones(len(self.classes))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the predicted numbers, in the user's units."""
        return logits * logits.new_tensor(self.std) + logits.new_tensor(self.mean)

    def named(self, row: np.ndarray, extra: Sequence[str] = ()) -> str:
        return ";".join(f"{value:.4g}" for value in row)


def regression_metrics(
    names: Sequence[str], truth: np.ndarray, predicted: np.ndarray
) -> dict[str, float]:
    """Return MAE, RMSE and R² as means over the targets, and for each if there are several."""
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


def scheme_of(assets: Mapping[str, Any]) -> LabelScheme:
    """Return the scheme that `assets_of` has stored."""
    if assets["labels"] == "regression":
        return Regression(assets["classes"], "regression", assets["mean"], assets["std"])
    return LabelScheme(assets["classes"], assets["labels"])


def assets_of(scheme: LabelScheme) -> dict[str, Any]:
    assets: dict[str, Any] = {"classes": scheme.classes, "labels": scheme.mode}
    if isinstance(scheme, Regression):
        assets |= {"mean": scheme.mean, "std": scheme.std}
    return assets
