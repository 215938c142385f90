"""A column of labels for each of several people, read as votes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from common.data.cells import as_text, label_key

USUAL_NAME = re.compile(r"(labell?er|annotator|rater|worker|coder|judge)(_?\d+|_(?!id$)[a-z]{1,2})")
MISSING = ("", "nan", "n/a", "#n/a", "null", "-", "?")
MOST_ROWS, ROUNDS, LEAST_WEIGHT = 20_000, 10, 0.05


def usual_labellers(columns: Sequence[str]) -> list[str]:
    found = list(filter(USUAL_NAME.fullmatch, columns))
    return found if len(found) > 1 else []


def _vote(row: Mapping[str, Any], column: str) -> str:
    return unicodedata.normalize("NFC", as_text(row.get(column)))


def answers_of(row: Mapping[str, Any], columns: Sequence[str]) -> list[str]:
    """Return the cells that these people have filled in."""
    cells = (_vote(row, column) for column in columns)
    return [cell for cell in cells if cell.casefold() not in MISSING]


def votes_of(row: Mapping[str, Any], weights: Mapping[str, float]) -> dict[str, float]:
    """Add up the weights of those who chose each class, however they spelled it."""
    spelled: dict[str, str] = {}
    votes: dict[str, float] = {}
    for column, weight in weights.items():
        name = _vote(row, column)
        if name.casefold() not in MISSING:
            name = spelled.setdefault(label_key(name), name)
            votes[name] = round(votes.get(name, 0) + weight, 2)
    return votes


def reliabilities(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return what each person's vote counts, with a mean of 1.

    That is the log-odds of being right, found from how far they agree: the model of Dawid and Skene
    (1979), with one accuracy for each person.
    """
    some = [rows[at] for at in range(0, len(rows), 1 + len(rows) // MOST_ROWS)]
    texts = np.array([[label_key(_vote(row, c)) for c in columns] for row in some])
    texts = texts.reshape(-1, len(columns))
    has_voted = ~np.isin(texts, MISSING)
    others = max(1, len(np.unique(texts[has_voted])) - 1)
    agree = (texts[:, :, None] == texts[:, None]) & has_voted[:, None]  # (rows, person, person)
    alike, weights = agree.sum(2).clip(min=1), np.full(len(columns), np.log(4 * others))
    unchosen = (others + 1 - (has_voted / alike).sum(1, keepdims=True)).clip(min=0)
    for _ in range(ROUNDS):
        odds = np.exp((agree @ weights).clip(max=500)) * has_voted
        is_right = odds / ((odds / alike).sum(1, keepdims=True) + unchosen)
        accuracy = (is_right.sum(0) + 8) / (has_voted.sum(0) + 10)
        weights = np.log(others * accuracy / (1 - accuracy)).clip(min=0.01)
    weights = (weights / weights.mean()).clip(min=LEAST_WEIGHT).round(2)
    return dict(zip(columns, weights.tolist(), strict=True))
