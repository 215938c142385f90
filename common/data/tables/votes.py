"""Several people's labels for one example, read as votes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from common.data.cells import as_text, label_key

DEFAULT_NAME = re.compile(
    r"(labell?er|annotator|rater|worker|coder|judge)(_?\d+|_(?!id$)[a-z]{1,2})"
)
NO_VOTE = ("", "nan", "n/a", "#n/a", "null", "-", "?")
MAX_ROWS = 20_000
ROUNDS = 10
LEAST_WEIGHT = 0.05
MAX_WEIGHED = 30
"""The votes of a larger crowd count alike, since few of its people answer the same examples."""
NOT_AVAILABLE = ("NA", "<NA>")
"""As R and pandas write a missing value."""


class Answers(str):
    """A cell that stands for a row of each of several people. Its text is the commonest answer."""

    by_person: Mapping[str, str]

    @classmethod
    def of(cls, by_person: Mapping[str, str]) -> "Answers":
        """Join each person's answer into one cell."""
        counts = Counter(sorted(answers_of(by_person, list(by_person))))
        answers = cls(max(counts, key=counts.__getitem__, default=""))
        answers.by_person = by_person
        return answers


def default_labeller_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that are named as one person's labels, such as `rater_1`."""
    found = list(filter(DEFAULT_NAME.fullmatch, columns))
    return found if len(found) > 1 else []


def _vote(row: Mapping[str, Any], column: str) -> str:
    return unicodedata.normalize("NFC", as_text(row.get(column)))


def answers_of(row: Mapping[str, Any], columns: Sequence[str]) -> list[str]:
    """Return the cells that these people have filled in."""
    cells = (_vote(row, column) for column in columns)
    return [cell for cell in cells if cell.casefold() not in NO_VOTE]


def votes_of(row: Mapping[str, Any], weights: Mapping[str, float]) -> dict[str, float]:
    """Add up the weights of those who chose each class, however they spelled it."""
    spelled: dict[str, str] = {}
    votes: dict[str, float] = {}
    for column in filter(row.__contains__, weights):
        name = _vote(row, column)
        if name.casefold() not in NO_VOTE:
            name = spelled.setdefault(label_key(name), name)
            votes[name] = round(votes.get(name, 0) + weights[column], 2)
    return votes


def reliabilities(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return what each person's vote counts, with a mean of 1.

    That is the log-odds of being right, found from how far they agree: the model of Dawid and Skene
    (1979), with one accuracy for each person.
    """
    if len(columns) > MAX_WEIGHED:
        return dict.fromkeys(columns, 1.0)
    some = [rows[i] for i in range(0, len(rows), 1 + len(rows) // MAX_ROWS)]
    texts = np.array([[label_key(_vote(row, c)) for c in columns] for row in some])
    texts = texts.reshape(-1, len(columns))
    has_voted = ~np.isin(texts, NO_VOTE)
    others = max(1, len(np.unique(texts[has_voted])) - 1)
    agree = (texts[:, :, None] == texts[:, None]) & has_voted[:, None]  # (rows, person, person)
    alike = agree.sum(2).clip(min=1)
    weights = np.full(len(columns), np.log(4 * others))
    unchosen = (others + 1 - (has_voted / alike).sum(1, keepdims=True)).clip(min=0)
    for _ in range(ROUNDS):
        odds = np.exp((agree @ weights).clip(max=500)) * has_voted
        is_right = odds / ((odds / alike).sum(1, keepdims=True) + unchosen)
        accuracy = (is_right.sum(0) + 8) / (has_voted.sum(0) + 10)
        weights = np.log(others * accuracy / (1 - accuracy)).clip(min=0.01)
    weights = (weights / weights.mean()).clip(min=LEAST_WEIGHT).round(2)
    return dict(zip(columns, weights.tolist(), strict=True))
