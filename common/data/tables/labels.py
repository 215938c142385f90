"""Labels as people write them: one class, a distribution, or several classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import isfinite, isinf
from statistics import fmean
from typing import Any

import numpy as np

from common.core.errors import UserError
from common.data.cells import (
    Header,
    as_list,
    as_text,
    column_key,
    find_column,
    is_number,
    label_key,
    to_number,
)
from common.data.reading import Reading
from common.data.tables.numbers import OTHER, THOUSANDS, Read, decimal_mark, number_reader
from common.data.tables.votes import (
    NO_VOTE,
    NOT_AVAILABLE,
    Answers,
    answers_of,
    default_labeller_columns,
    reliabilities,
    votes_of,
)

LABEL_COLUMNS = ("label", "labels", "class", "classes", "class_name", "category", "target")

TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}

Label = Mapping[str, float]
"""class -> weight. One class has the weight 1, and a row without a label is empty."""
NO_CLASS: Label = {"": 0.0}
"""The label `[]`: the example is known to have none of the classes."""


def from_cell(text: str, separators: str, signed: bool = False) -> Label:
    """Read a label such as `cat`, or several names such as `cat;dog` or `['cat', 'dog']`."""
    names = as_list(text.strip())
    if names == []:
        return NO_CLASS
    if names and len(names) > 1 and all(map(is_number, names)) and _are_weights(names):
        weights = [to_number(name, "") for name in names]
        return from_weights([str(number) for number in range(len(names))], weights, text, signed)
    if names is None:
        names = re.split(f"[{re.escape(separators)}]", text) if separators else [text]
    return {unicodedata.normalize("NFC", name.strip()): 1.0 for name in names if name.strip()}


def _are_weights(numbers: Sequence[str]) -> bool:
    """Whether a list gives each class a weight, as `[0.2, 0.8]` does and `[0, 3]` does not."""
    return any("." in number for number in numbers) or len(set(numbers)) < len(numbers)


def _are_vectors(lists: Iterable[Sequence[str] | None]) -> bool:
    """Whether every cell of a column gives each class a weight, as `[1, 0]` and `[0, 1]` do."""
    lengths = set()
    values = set()
    for items in lists:
        if items is None:
            return False
        lengths.add(len(items))
        values |= {TRUTHS.get(item.lower(), item) for item in items}
    is_even = len(lengths) == 1 and lengths != {1} and all(map(is_number, values))
    return is_even and (values <= {"0", "1"} or any("." in value for value in values))


def commas_part_names(names: Collection[str]) -> bool:
    """Whether labels such as `cat, dog` are plainly lists, unlike `pneumonia, viral`."""
    lists = [[part.strip() for part in name.split(",")] for name in names if "," in name]
    if not lists:
        return False
    if not any(", " in name for name in names):
        return True
    firsts = {parts[0] for parts in lists}
    others = {part for parts in lists for part in parts[1:]}
    # In a list, what follows a comma also stands first or alone somewhere.
    return 2 * len(others & (firsts | set(names))) >= len(others)


def from_weights(
    classes: Sequence[str], weights: Iterable[float], where: str, signed: bool = False
) -> Label:
    """Read a multi-hot row, a distribution or, if `signed`, any numbers.

    A row of only missing values has no label.
    """
    weights = list(weights)
    if any((weight < 0 and not signed) or isinf(weight) for weight in weights):
        raise NoWeight(
            f"{where} has a label weight that is negative or infinite. Correct it, or give "
            "--labels regression for measurements."
        )
    known = [isfinite(weight) for weight in weights]
    return {c: float(w) for c, w, ok in zip(classes, weights, known, strict=True) if ok}


class LabelColumns:
    """Finds the label among a table's columns: `p_<class>` columns, or one with class names."""

    def __init__(
        self,
        columns: Sequence[str],
        named: str | None,
        separators: str,
        rows: Sequence[Mapping[str, Any]] = (),
        default_columns: Sequence[str] = LABEL_COLUMNS,
        signed: bool = False,
        skipped: Collection[str] = NOT_AVAILABLE,
    ) -> None:
        """`rows` settle whether `p_` columns are classes, and what lists stand for.

        `skipped` are further ways to write that one of several people gave no answer.
        """
        self._skipped = skipped
        self.separators = separators
        self.signed = signed
        self.weights: dict[str, str] = {}
        """column -> class."""
        self.column: str | None = None
        self.labellers: dict[str, float] = {}
        """A column of one person's labels -> what their vote counts."""
        self.are_votes = False
        """Whether those labels are votes for one class. Any others are averaged."""
        self._numbers: dict[str, tuple[str, Read]] = {}
        """A column whose numbers have thousands -> their separator, and the reader."""
        several = [column_key(name) for name in (named or "").split(",")]
        if named and column_key(named) in columns:
            self.column = column_key(named)
        elif named and all(name in columns for name in several):
            texts = {as_text(row.get(name)).strip().lower() for row in rows for name in several}
            has_names = any(not is_number(c) and c not in (*TRUTHS, *NO_VOTE) for c in texts)
            if (has_names and not signed) or default_labeller_columns(several) == several:
                self._take_labellers(several, rows)
                self.holds_vectors = False
                return
            self.weights = {column: Header.typed(column) for column in columns if column in several}
        elif named:
            return
        else:
            typed = {column: Header.typed(column) for column in columns}
            found = {c: name[2:] for c, name in typed.items() if name[:2].lower() == "p_"}
            self.weights = found if len(found) > 1 else {}
            self.column = find_column(columns, default_columns)
            # Beside a label, `p_value` is no class. Probabilities have the labels' own names.
            labels = {as_text(row.get(self.column or "")) for row in rows} - {""}
            names = {name for label in labels for name in label.split(";")}
            if self.column and not (rows and names <= set(self.weights.values())):
                self.weights = {}
            if self.weights:
                self.column = None
            elif not self.column and (people := default_labeller_columns(columns)):
                self._take_labellers(people, rows)
        cells = [row.get(self.column or "") for row in rows]
        if crowd := {name for c in cells if isinstance(c, Answers) for name in c.by_person}:
            has_plain_cells = not all(isinstance(cell, Answers) for cell in cells)
            self._take_labellers(sorted(crowd | {""} if has_plain_cells else crowd), rows)
        lists = (as_list(cell) for row in rows if (cell := as_text(row.get(self.column or ""))))
        self.holds_vectors = _are_vectors(lists)

    def _take_labellers(self, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
        """Tell votes from measurements, lists of classes and distributions."""
        rows = [self._by_person(row) for row in rows]
        answers = [answers_of(row, list(filter(row.__contains__, columns))) for row in rows]
        cells = {cell for row in answers for cell in row}
        self._are_measured = bool(cells) and all(map(is_number, cells))
        self._are_measured &= self.signed or _disagree_as_measurements(answers)
        if not self._are_measured and commas_part_names({c for c in cells if c[0] != "["}):
            self.separators += ","
        has_lists = any(
            as_list(cell) is not None or len(from_cell(cell, self.separators)) > 1 for cell in cells
        )
        self.are_votes = not (self._are_measured or has_lists)
        self.labellers = dict.fromkeys(columns, 1.0)
        if self.are_votes:
            self.labellers = reliabilities(columns, rows)

    def _by_person(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return a row with a column for each person, whether they had a column or a row each."""
        if self.column:
            cell = row.get(self.column, "")
            row = cell.by_person if isinstance(cell, Answers) else {"": cell}
        return {name: cell for name, cell in row.items() if as_text(cell) not in self._skipped}

    def _mean_answer(self, answers: Sequence[str], where: str) -> Label:
        """Return the mean of the numbers, or for each class the share of people who named it."""
        if answers and self._are_measured:
            return {f"{fmean(to_number(cell, where) for cell in answers):.12g}": 1.0}
        shares: dict[str, float] = {}
        for cell in answers:
            for name, weight in from_cell(cell, self.separators, self.signed).items():
                shares[name] = shares.get(name, 0.0) + weight
        return {name: total / len(answers) for name, total in shares.items()}

    @property
    def used(self) -> list[str]:
        return [self.column] if self.column else list(self.weights or self.labellers)

    def find_thousands(
        self, rows: Sequence[Mapping[str, Any]], where: str, reading: Reading
    ) -> None:
        """Find out from all of a column whether 1,250 is a thousand and more."""
        for column in self.used if len(self.used) <= MAX_CLASSES else ():
            cells = list(dict.fromkeys(as_text(row.get(column)) for row in rows))
            cells = [cell for cell in cells if is_number(cell)]
            if any(
                thousand.fullmatch(cell) for cell in cells for thousand in THOUSANDS.values()
            ) and (
                mark := decimal_mark(
                    cells, f"The column {Header.typed(column)} of {where}", reading
                )
            ):
                self._numbers[column] = OTHER[mark], number_reader(mark, reading)

    def read(self, row: Mapping[str, str], where: str) -> Label:
        """Return the label in a row. `where` names that row in an error."""
        if self.are_votes:
            return votes_of(self._by_person(row), self.labellers)
        if self.labellers:
            return self._mean_answer(answers_of(self._by_person(row), list(self.labellers)), where)
        for column, (separator, read) in self._numbers.items():
            if THOUSANDS[separator].fullmatch(row.get(column, "")):
                row = {**row, column: f"{read(row[column], where):.15g}"}
        if self.holds_vectors and (cells := as_list(row.get(self.column or "", ""))):
            weights = [to_number(TRUTHS.get(cell.lower(), cell), where) for cell in cells]
            return from_weights(list(map(str, range(len(cells)))), weights, where, self.signed)
        if not self.weights:
            return from_cell(row.get(self.column or "", ""), self.separators, self.signed)
        cells = [row.get(column, "") for column in self.weights]
        numbers = [to_number(TRUTHS.get(cell.lower(), cell), where) for cell in cells]
        return from_weights(list(self.weights.values()), numbers, where, self.signed)


class NoWeight(UserError):
    """A label holds a number that cannot be a class's weight."""


class Unlabelled(UserError):
    """A split has no labels. One that merely lies beside the training data is left out."""


MAX_CLASSES = 12
"""So many distinct numbers, such as doses of 0.5, 1 and 1.5, may well be classes."""


def are_measurements(labels: Iterable[Label]) -> bool:
    """Whether labels are plainly numbers to predict, and not classes, shares or votes."""
    labels = [label for label in labels if label]
    if labels and all(list(label.values()) == [1] for label in labels):
        names = {name for label in labels for name in label}
        if not all(map(is_number, names)):
            return False
        values = np.array([to_number(name, "") for name in names])
        are_many = len(values) > min(MAX_CLASSES, len(labels) / 2)
        return are_many and bool((values % 1 > 0).any())
    values = np.array([weight for label in labels for weight in label.values()])
    if not (values % 1 > 0).any() or ((values >= 0) & (values <= 1)).all():
        return False
    sums = [sum(label.values()) for label in labels]
    return bool((values < 0).any() or np.ptp(sums) > 0.06 * np.mean(sums))  # unlike percentages


def _disagree_as_measurements(answers: Sequence[Sequence[str]]) -> bool:
    """Whether people's numbers are measurements. On numbered classes they mostly agree exactly."""
    if are_measurements({cell: 1.0} for row in answers for cell in row):
        return True
    distinct = {label_key(cell) for row in answers for cell in row}
    agree = [label_key(row[0]) == label_key(row[1]) for row in answers if len(row) > 1]
    return len(distinct) > MAX_CLASSES and 2 * sum(agree) < len(agree)


def natural_key(name: str) -> tuple[bool, float, str]:
    """Sort numbers first and by their value, so that 2 comes before 10."""
    is_number = bool(re.fullmatch(r"[+-]?\d+(\.\d*)?", name))
    return not is_number, float(name) if is_number else 0, name
