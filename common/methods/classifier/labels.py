"""From labels as they were written to what the network learns."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

import numpy as np
import scipy
from torch import Tensor

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import is_number, to_number
from common.data.examples import ExampleSet
from common.data.reading import Reading
from common.data.tables.labels import (
    MAX_CLASSES,
    NO_CLASS,
    Label,
    Unlabelled,
    commas_part_names,
    natural_key,
)
from common.data.tables.spellings import note_spellings, spellings
from common.models.answers import answer_of, chosen_classes, favoured

# Whether many numbers among the labels are classes, or may be ages, counts and the like.

OF_CLASSES = re.compile(r".*(class|categor|species|speaker|subject|person|product).*|(.*_)?id")
OF_ANYTHING = ("", "label", "labels", "target", "targets", "y")
MIN_OF_AN_ID = 3
DIFFERENT_FRACTION = 0.7


def are_mostly_different(labels: Sequence[Label], reading: Reading) -> bool:
    """Whether labels are numbers that seldom repeat, so that they cannot be classes."""
    counts = Counter(name for label in labels for name in label)
    is_single = all(list(label.values()) == [1] for label in labels if label)
    are_many = len(counts) > max(MAX_CLASSES, DIFFERENT_FRACTION * counts.total())
    return (
        is_single
        and are_many
        and all(map(is_number, counts))
        and not _name_classes(counts, reading)
    )


def check_are_classes(labels: Sequence[Label], reading: Reading) -> None:
    """Ask, where the labels are many numbers and nothing shows that they only name classes."""
    if any(list(label.values()) != [1] for label in labels if label):
        return
    counts = Counter(name for label in labels for name in label)
    numbers = {name: count for name, count in counts.items() if is_number(name)}
    words = sorted(counts.keys() - numbers.keys())
    if len(numbers) <= max(MAX_CLASSES, 4 * len(words)) or _name_classes(numbers, reading):
        return
    ordered = sorted(numbers, key=lambda name: to_number(name, ""))
    other = f", and {first_few(list(map(repr, words)), 3)}" if words else ""
    first = "empty the other cells, and " if words else ""
    raise UserError(
        f"The labels are {len(numbers):,} different numbers from {ordered[0]} to {ordered[-1]}"
        f"{other}. To predict the number, {first}take the first line. If they name classes, take "
        "the second:"
        + reading.advice("--labels", "regression")
        + reading.advice("--labels", "hard")
    )


def _name_classes(counts: dict[str, int], reading: Reading) -> bool:
    if OF_CLASSES.fullmatch(reading.report.label_name) or any(
        re.match(r"0\d", name) for name in counts
    ):
        return True
    values = sorted(to_number(name, "") for name in counts)
    if reading.report.label_name not in OF_ANYTHING or not all(
        value.is_integer() for value in values
    ):
        return False
    step = math.gcd(*(int(value - values[0]) for value in values))
    filled = len(values) / (1 + (values[-1] - values[0]) / step)
    are_counted = step == 1 and values[0] in (-1, 0, 1) and filled > 0.9
    minimum = min(counts.values())
    limit = max(counts.values())
    return are_counted or minimum == limit > 1 or (filled < 0.2 and minimum >= MIN_OF_AN_ID)


# From labels as they were written to what the network learns.

LabelKind = Literal["hard", "soft", "multi", "regression", "normal"]

ONE = "one class"
DISTRIBUTION = "a distribution"
SEVERAL = "several classes"
VOTES = "people's votes"
RARE_FROM = 15
"""A class is rare if its largest rival has more than so many times its examples."""
MAX_FAVOUR = 5
"""More would lift what label smoothing gives every class into a choice."""
EXPLAINED = {
    "hard": "the most likely class, by cross-entropy",
    "soft": "distributions, by KL divergence",
    "multi": "each class by a sigmoid of its own",
}


@dataclass(frozen=True)
class LabelScheme:
    """The classes, and whether labels are learned as hard, soft or several."""

    classes: Sequence[str]
    mode: LabelKind
    is_literal: bool = field(default=False, kw_only=True)
    """Whether labels count as they are typed, and one that is left out as a no."""
    favour: Sequence[float] = field(default=(), kw_only=True)
    """What each class's odds are multiplied by when a label is chosen. Empty where all have 1."""
    are_votes: bool = field(default=False, kw_only=True)
    """Whether soft labels are a few people's votes for one true class."""

    @property
    def is_exclusive(self) -> bool:
        """Whether an example's classes share a probability of 1."""
        return self.mode in ("hard", "soft")

    @property
    def has_one_true_class(self) -> bool:
        """Whether each label or vote names one class, and so is either right or wrong."""
        return self.mode == "hard" or self.are_votes

    @classmethod
    def choose(
        cls,
        train: ExampleSet,
        asked: LabelKind | Literal["auto"],
        reading: Reading,
        separates_commas: bool = True,
    ) -> "LabelScheme":
        """Find the classes and the kind of labels in the training data, and say so."""
        labels = [example.label for example in train]
        names = {name for label in labels for name in label}
        if separates_commas and commas_part_names(names):
            labels = [_parted(label) for label in labels]
        elif separates_commas and (whole := sorted(name for name in names if "," in name)):
            notice(
                f"A label such as {whole[0]!r} is one class. If commas part classes, give "
                f"--label-separators ,"
            )
        labels = tidied(labels, reading)
        classes = list(dict.fromkeys(name for label in labels for name in label if name))
        if not any(list(label) == classes for label in labels):  # no columns to give an order
            classes.sort(key=natural_key)
        if len(classes) < 2:
            has = f"only the class {classes[0]}" if classes else "no labels"
            folders = {example.name.rpartition("/")[0] for example in train}
            if not classes and len(folders) == 1 and (folder := folders.pop()):
                has = f"only the folder {folder}, which is one class at most"
            if not classes and train[0].values.ndim == 3:
                raise UserError(
                    f"The training data has {has}. Give a folder for each class, or name a table's "
                    "column with --label-column or a part of the paths with --pattern. Without "
                    f"labels, start from names:{reading.advice('--classes', 'cat,dog')}"
                    "\nOr have `classifier suggest` name the pictures most worth labelling, or "
                    "search them by text with `retrieval`."
                )
            raise UserError(
                f"The training data has {has}. Give two or more classes, and name their column or "
                "array with --label-column, or the part of their paths with --pattern. In a table "
                "without a header, --label-key last takes the last column."
            )
        are_many = len(train) > 20 and len(classes) > 0.9 * len(train)
        is_catalogue = are_many and (lie_in_folders(train) or _name_products(train, classes, asked))
        if are_many and not is_catalogue and all(len(x) < 2 for x in labels):
            raise UserError(
                f"The {len(train):,} training examples have {len(classes):,} classes, such as "
                f"{first_few(classes, 3)}. Those look like names or measurements. Check "
                f"--label-column, or give --labels regression."
            )
        if asked == "auto" and reading.tidies_labels and not is_catalogue:
            check_are_classes(labels, reading)
        found = _kind(labels)
        if reading.report.has_labellers and found != ONE:
            found = VOTES
        default_kinds: dict[str, LabelKind] = {
            ONE: "hard",
            DISTRIBUTION: "soft",
            SEVERAL: "multi",
            VOTES: "soft",
        }
        mode = default_kinds[found] if asked == "auto" else asked
        notice(
            f"labels: found {found} for each example, among {len(classes):,} "
            f"({first_few(classes, 12)}). Learning {EXPLAINED[mode]} (--labels {mode})."
        )
        are_votes = found == VOTES and asked == "auto"
        return cls(classes, mode, is_literal=not reading.tidies_labels, are_votes=are_votes)

    def usable(self, examples: ExampleSet, what: str) -> ExampleSet:
        """Keep the examples with a label. For sigmoids, `[]` or a row of zeros is one too."""
        examples = self.spelled(examples)
        keeps_empty = self.is_literal and not _list_all(examples) and any(i.label for i in examples)

        def is_usable(label: Label) -> bool:
            return (bool(label) or keeps_empty) if self.mode == "multi" else any(label.values())

        if not (kept := ExampleSet(example for example in examples if is_usable(example.label))):
            raise Unlabelled(f"None of {what} has a label. Name them with --label-column.")
        if bare := [example.title for example in examples if not is_usable(example.label)]:
            notice(f"Left out {len(bare):,} of {what} without a label: {first_few(bare)}.")
        self.report_unseen(kept, what)
        return kept

    def spelled(self, examples: ExampleSet) -> ExampleSet:
        """Part and spell the labels as this scheme's classes are."""
        labels = [example.label for example in examples]
        known = set(self.classes)
        if not (new := {name for label in labels for name in label} - known):
            return examples
        if any("," in name for name in new) and not any("," in name for name in known):
            labels = list(map(_parted, labels))
        if not self.is_literal:
            labels = respelled(labels, spellings(chain.from_iterable(labels), self.classes))
        pairs = zip(examples, labels, strict=True)
        return ExampleSet(
            example if label == example.label else replace(example, label=label)
            for example, label in pairs
        )

    def known(self, examples: ExampleSet) -> np.ndarray | None:
        """Return (examples, classes): which cells are filled in. None says that all are."""
        if self.mode != "multi" or self.is_literal or not _list_all(examples):
            return None
        if all(len(example.label) >= len(self.classes) for example in examples):
            return None
        return np.array([[name in example.label for name in self.classes] for example in examples])

    def unseen(self, examples: ExampleSet) -> list[str]:
        """Return the labels of these examples that are no classes of the scheme."""
        names = {name for example in examples for name, weight in example.label.items() if weight}
        return sorted(names - set(self.classes), key=natural_key)

    def report_unseen(self, examples: ExampleSet, what: str) -> None:
        """Warn of labels that the model cannot predict."""
        if unseen := self.unseen(examples):
            count = sum(any(example.label.get(name) for name in unseen) for example in examples)
            notice(
                f"Warning: {count:,} of {what} have a label that training never saw, and that "
                f"cannot be predicted: {first_few(unseen, 12)}."
            )

    def truth(self, examples: ExampleSet, extra: Sequence[str] = ()) -> np.ndarray:
        """Return (examples, classes) distributions, or for sigmoids each class's probability."""
        return self.sparse_truth(examples, extra).toarray()

    def sparse_weights(
        self, examples: ExampleSet, extra: Sequence[str] = ()
    ) -> "scipy.sparse.csr_array":
        """Return (examples, classes) weights, as they are written."""
        column = {name: number for number, name in enumerate([*self.classes, *extra])}
        columns = array("q")
        weights = array("d")
        ends = array("q", [0])
        for example in examples:
            columns.extend(column[name] for name, weight in example.label.items() if weight)
            weights.extend(filter(None, example.label.values()))
            ends.append(len(columns))
        table = scipy.sparse.csr_array((weights, columns, ends), shape=(len(examples), len(column)))
        table.sort_indices()
        return table

    def sparse_truth(
        self, examples: ExampleSet, extra: Sequence[str] = ()
    ) -> "scipy.sparse.csr_array":
        """Return `truth` as a sparse table."""
        truth = self.sparse_weights(examples, extra)
        if self.mode == "multi":
            truth.data = truth.data.clip(max=1)
        else:
            truth.data /= np.repeat(truth.sum(axis=1), np.diff(truth.indptr))
        return truth

    def targets(self, examples: ExampleSet) -> np.ndarray:
        """Return what the model should give, (examples, classes)."""
        return self.sparse_targets(examples).toarray()

    def sparse_targets(self, examples: ExampleSet) -> "scipy.sparse.csr_array":
        """Return `targets` as a sparse table."""
        truth = self.sparse_truth(examples)
        count = len(examples)
        if self.mode != "hard":
            return truth
        return scipy.sparse.csr_array(
            (np.ones(count), _largest(truth), np.arange(count + 1)), truth.shape
        )

    def strata(self, examples: ExampleSet) -> list[int]:
        """Return each example's class, for a split. One of several counts for its rarest."""
        truth = self.sparse_truth(examples)
        if self.mode == "multi":
            truth.data /= np.bincount(truth.indices)[truth.indices]
        return _largest(truth).tolist()

    def class_weights(
        self,
        asked: Sequence[str],
        targets: "np.ndarray | scipy.sparse.csr_array",
        known: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return each class's weight, from `balanced` or from `NAME=WEIGHT` entries."""
        if list(asked) == ["balanced"]:
            counts = targets.shape[0] if known is None else known.sum(0).clip(min=1)
            shares = (targets.sum(axis=0) / counts).clip(min=1 / targets.shape[0])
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

    def favouring_rare(self, train: ExampleSet) -> "LabelScheme":
        """Return the scheme that chooses a rare class sooner, which else might never be chosen."""
        if self.mode not in ("hard", "multi"):
            return self
        counts = self.sparse_targets(train).sum(axis=0).clip(min=1)
        known = self.known(train)
        asked = len(train) if known is None else known.sum(0)
        rivals = (asked - counts).clip(min=1) if self.mode == "multi" else counts.max()
        favour = (rivals / (RARE_FROM * counts)).clip(1, MAX_FAVOUR).round(3)
        return replace(self, favour=favour.tolist()) if favour.max() > 1 else self

    def favoured(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the values that labels are chosen by. Further columns stay as they are."""
        return favoured(probabilities, self.favour, self.mode == "multi")

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities."""
        return logits.sigmoid() if self.mode == "multi" else logits.softmax(1)

    def answer(self, row: np.ndarray, novelty: float) -> dict[str, Any]:
        """Describe one example's outputs, as the server and an export do."""
        return answer_of(row, novelty, self.classes, self.mode, self.favour)

    def named(self, row: np.ndarray, extra: Sequence[str] = ()) -> str:
        """Return the class or classes that a row of probabilities predicts."""
        known = len(self.classes)
        chosen = chosen_classes(row, self.mode == "multi")
        return ";".join(self.classes[n] if n < known else extra[n - known] for n in chosen)


def lie_in_folders(examples: ExampleSet) -> bool:
    """Whether each example's label is the name of a folder that it lies in."""
    return all(example.label.keys() <= set(example.name.split("/")[:-1]) for example in examples)


def _name_products(examples: ExampleSet, classes: Sequence[str], asked: str) -> bool:
    """Whether a table gives each picture a name of its own, as a catalogue does."""
    are_pictures = examples[0].values.ndim == 3
    return asked == "hard" or (are_pictures and not all(map(is_number, classes)))


def tidied(labels: Sequence[Label], reading: Reading) -> list[Label]:
    """Give each class of the training labels one spelling, and drop what is no label."""
    names = chain.from_iterable(labels)
    changes = spellings(names, (), reading.checks_labels) if reading.tidies_labels else {}
    note_spellings(changes, reading)
    return respelled(labels, changes)


def respelled(labels: Sequence[Label], changes: Mapping[str, str]) -> list[Label]:
    """Rename the classes. One whose new name is empty is dropped."""
    return [
        label
        if changes.keys().isdisjoint(label)
        else {changes.get(n, n): w for n, w in label.items() if changes.get(n, n)}
        for label in labels
    ]


def _list_all(examples: ExampleSet) -> bool:
    """Whether labels come from a column for each class, and so name the absent classes too."""
    return any(
        name and not weight for example in examples for name, weight in example.label.items()
    )


def _largest(table: "scipy.sparse.csr_array") -> np.ndarray:
    """Return the column of each row's first largest value, or 0 for an empty row."""
    rows = np.repeat(np.arange(table.shape[0]), np.diff(table.indptr))
    order = np.lexsort((-table.data, rows))
    has_any = np.diff(table.indptr) > 0
    columns = np.zeros(table.shape[0], np.int64)
    columns[has_any] = table.indices[order[table.indptr[:-1][has_any]]]
    return columns


def _parted(label: Label) -> Label:
    if label == NO_CLASS:
        return label
    parts = {part.strip(): weight for name, weight in label.items() for part in name.split(",")}
    return {name: weight for name, weight in parts.items() if name}


def _kind(labels: Sequence[Label]) -> str:
    rows = [weights for label in labels if (weights := [w for w in label.values() if w])]
    if all(weight == 1 for row in rows for weight in row):
        return SEVERAL if any(len(row) > 1 for row in rows) else ONE
    are_votes = any(weight > 1 for row in rows for weight in row)
    return DISTRIBUTION if are_votes or all(abs(sum(row) - 1) < 0.06 for row in rows) else SEVERAL
