"""From labels as they were written to what the network learns."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.tables.labels import Label, Unlabelled, commas_part_names, natural_key
from common.methods.classifier.data.items import Labelled

Mode = Literal["hard", "soft", "multi", "regression"]

ONE, DISTRIBUTION, SEVERAL = "one class", "a distribution", "several classes"
EXPLAINED = {
    "hard": "the most likely class, by cross-entropy",
    "soft": "distributions, by KL divergence",
    "multi": "each class by a sigmoid of its own",
}


@dataclass(frozen=True)
class LabelScheme:
    """The classes, and whether labels are learned as hard, soft or several."""

    classes: Sequence[str]
    mode: Mode

    @property
    def is_exclusive(self) -> bool:
        """Whether an example's classes share a probability of 1."""
        return self.mode in ("hard", "soft")

    @classmethod
    def choose(
        cls, train: Labelled, asked: Mode | Literal["auto"], separates_commas: bool = True
    ) -> "LabelScheme":
        """Find the classes and the kind of labels in the training data, and say so."""
        labels = [item.label for item in train]
        names = {name for label in labels for name in label}
        if separates_commas and commas_part_names(names):
            labels = [_parted(label) for label in labels]
        elif separates_commas and (whole := sorted(name for name in names if "," in name)):
            notice(
                f"A label such as {whole[0]!r} is one class. If commas part classes, give "
                f"--label-separators ,"
            )
        classes = list(dict.fromkeys(name for label in labels for name in label))
        if not any(list(label) == classes for label in labels):  # no columns to give an order
            classes.sort(key=natural_key)
        if len(classes) < 2:
            has = f"only the class {classes[0]}" if classes else "no labels"
            raise UserError(
                f"The training data has {has}. Give two or more classes, and name their column or "
                "array with --label-column, or the part of their paths with --pattern. In a table "
                "without a header, --label-key last takes the last column."
            )
        if len(train) > 20 and len(classes) > 0.9 * len(train) and all(len(x) < 2 for x in labels):
            raise UserError(
                f"The {len(train):,} training examples have {len(classes):,} classes, such as "
                f"{first_few(classes, 3)}. Those look like names or measurements. Check "
                f"--label-key, or give --labels regression."
            )
        if len(train) > 20 and len(classes) > 0.5 * len(train) and all(len(x) < 2 for x in labels):
            notice(
                f"Warning: {len(classes):,} classes are many for {len(train):,} examples. If they "
                f"are not the classes, name those with --label-column or --pattern. For "
                "measurements, give --labels regression."
            )
        found = _kind(labels)
        usual: dict[str, Mode] = {ONE: "hard", DISTRIBUTION: "soft", SEVERAL: "multi"}
        mode = usual[found] if asked == "auto" else asked
        notice(
            f"labels: found {found} for each example, among {len(classes):,} "
            f"({first_few(classes, 12)}). Learning {EXPLAINED[mode]} (--labels {mode})."
        )
        return cls(classes, mode)

    def usable(self, items: Labelled, what: str) -> Labelled:
        """Keep the examples with a label. For sigmoids, having no class is a label too."""
        items = self.with_commas_parted(items)
        lists_all = any(0 in item.label.values() for item in items)
        keeps_empty = self.mode == "multi" and not lists_all and any(item.label for item in items)

        def is_usable(label: Label) -> bool:
            return (bool(label) or keeps_empty) if self.mode == "multi" else any(label.values())

        if not (kept := Labelled(item for item in items if is_usable(item.label))):
            raise Unlabelled(f"No example of {what} has a label. Name them with --label-column.")
        if bare := [item.name for item in items if not is_usable(item.label)]:
            notice(f"Warning: left out {len(bare):,} of {what} without a label: {first_few(bare)}.")
        self.report_unseen(kept, what)
        return kept

    def with_commas_parted(self, items: Labelled) -> Labelled:
        """Part labels at their commas, if that is how this scheme's classes came about."""
        if any("," in name for name in self.classes):
            return items
        return Labelled(
            replace(item, label=_parted(item.label))
            if any("," in name for name in item.label)
            else item
            for item in items
        )

    def unseen(self, items: Labelled) -> list[str]:
        names = {name for item in items for name, weight in item.label.items() if weight}
        return sorted(names - set(self.classes), key=natural_key)

    def report_unseen(self, items: Labelled, what: str) -> None:
        if unseen := self.unseen(items):
            count = sum(any(item.label.get(name) for name in unseen) for item in items)
            notice(
                f"Warning: {count:,} of {what} have a label that training never saw, and that "
                f"cannot be predicted: {first_few(unseen, 12)}."
            )

    def truth(self, items: Labelled, extra: Sequence[str] = ()) -> np.ndarray:
        """Return (examples, classes) distributions, or for sigmoids each class's probability."""
        return self.sparse_truth(items, extra).toarray()

    def sparse_truth(self, items: Labelled, extra: Sequence[str] = ()) -> csr_array:
        column = {name: number for number, name in enumerate([*self.classes, *extra])}
        columns, weights, ends = array("q"), array("d"), array("q", [0])
        for item in items:
            columns.extend(column[name] for name, weight in item.label.items() if weight)
            weights.extend(filter(None, item.label.values()))
            ends.append(len(columns))
        truth = csr_array((weights, columns, ends), shape=(len(items), len(column)))
        truth.sort_indices()
        if self.mode == "multi":
            truth.data = truth.data.clip(max=1)
        else:
            truth.data /= np.repeat(truth.sum(axis=1), np.diff(truth.indptr))
        return truth

    def targets(self, items: Labelled) -> np.ndarray:
        return self.sparse_targets(items).toarray()

    def sparse_targets(self, items: Labelled) -> csr_array:
        truth, count = self.sparse_truth(items), len(items)
        if self.mode != "hard":
            return truth
        return csr_array((np.ones(count), _largest(truth), np.arange(count + 1)), truth.shape)

    def strata(self, items: Labelled) -> list[int]:
        """Return each example's class, for a split. One of several counts for its rarest."""
        truth = self.sparse_truth(items)
        if self.mode == "multi":
            truth.data /= np.bincount(truth.indices)[truth.indices]
        return _largest(truth).tolist()

    def class_weights(self, asked: Sequence[str], targets: np.ndarray | csr_array) -> np.ndarray:
        """Return each class's weight, from `balanced` or from `NAME=WEIGHT` entries."""
        if list(asked) == ["balanced"]:
            shares = (targets.sum(axis=0) / targets.shape[0]).clip(min=1 / targets.shape[0])
            return (1 - shares).clip(min=1e-3) / shares if self.mode == "multi" else 1 / shares
        weights = dict.fromkeys(self.classes, 1.0)
        for entry in asked:
            name, _, weight = entry.rpartition("=")
            if name not in weights or not re.fullmatch(r"\d+\.?\d*|\.\d+", weight):
                raise UserError(
                    f"--class-weights cannot hold {entry}. Give `balanced`, or NAME=WEIGHT for "
                    f"some of {first_few(self.classes, 12)}."
                )
            weights[name] = float(weight)
        return np.array(list(weights.values()))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.mode == "multi" else logits.softmax(1)

    def named(self, row: np.ndarray, extra: Sequence[str] = ()) -> str:
        """Return the class or classes that a row of probabilities predicts."""
        known = len(self.classes)
        chosen = np.flatnonzero(row >= 0.5) if self.mode == "multi" else [row.argmax()]
        return ";".join(
            self.classes[n] if n < known else extra[n - known] for n in map(int, chosen)
        )


def _largest(table: csr_array) -> np.ndarray:
    """Return the column of each row's first largest value, or 0 for an empty row."""
    rows = np.repeat(np.arange(table.shape[0]), np.diff(table.indptr))
    order, has_any = np.lexsort((-table.data, rows)), np.diff(table.indptr) > 0
    columns = np.zeros(table.shape[0], np.int64)
    columns[has_any] = table.indices[order[table.indptr[:-1][has_any]]]
    return columns


def _parted(label: Label) -> Label:
    parts = {part.strip(): weight for name, weight in label.items() for part in name.split(",")}
    return {name: weight for name, weight in parts.items() if name}


def _kind(labels: Sequence[Label]) -> str:
    rows = [weights for label in labels if (weights := [w for w in label.values() if w])]
    if all(weight == 1 for row in rows for weight in row):
        return SEVERAL if any(len(row) > 1 for row in rows) else ONE
    are_votes = any(weight > 1 for row in rows for weight in row)
    return DISTRIBUTION if are_votes or all(abs(sum(row) - 1) < 0.06 for row in rows) else SEVERAL
