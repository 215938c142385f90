"""Holding out validation data or a fold, the same on every machine."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from common.core.console import notice
from common.core.errors import UserError
from common.core.keys import key
from common.settings.config import Config

# The folds of a cross-validation: every example is held out by exactly one.


@dataclass
class Fold:
    """One fold. It takes over wherever a recipe holds data out, and remembers what it took."""

    number: int
    count: int | None
    """With None, each group is a fold."""
    seed: int
    is_used: bool = False
    groups: list[str] = field(default_factory=list)

    def of_examples(self, labels: Sequence[Hashable]) -> list[bool]:
        """Return which examples are held out. Each label's are dealt out in turn."""
        self.is_used = True
        if self.count is None:  # the recipe may yet split by groups
            return [i == 0 for i in range(len(labels))]
        _check_enough(len(labels), self.count, "examples")
        members: dict[Hashable, list[int]] = {}
        for index in sorted(range(len(labels)), key=lambda i: key(self.seed, "folds", i)):
            members.setdefault(labels[index], []).append(index)
        row = [index for member in members.values() for index in member]
        held = set(row[self.number :: self.count])
        return [index in held for index in range(len(labels))]

    def of_groups(self, labels: Sequence[Hashable], groups: Sequence[str]) -> list[bool]:
        """Return which examples are held out. A group goes whole to the fold that most lacks it."""
        members: dict[str, Counter[Hashable]] = {}
        for label, group in zip(labels, groups, strict=True):
            members.setdefault(group, Counter())[label] += 1
        names = sorted(members)
        count = self.count or len(members)
        _check_enough(len(names), max(2, count, self.number + 1), "groups")
        taken = [[name] for name in names]
        if count < len(names):
            taken = [[] for _ in range(count)]
            sizes = Counter(labels)
            filled = [Counter[Hashable]() for _ in range(count)]
            ranks = {name: key(self.seed, "folds", i) for i, name in enumerate(names)}
            for name in sorted(names, key=lambda name: (-members[name].total(), ranks[name])):
                group_counts = members[name]
                crowding = [
                    (sum(fold[c] * n / sizes[c] for c, n in group_counts.items()), fold.total())
                    for fold in filled
                ]
                best = crowding.index(min(crowding))
                filled[best].update(group_counts)
                taken[best].append(name)
        self.is_used = True
        self.count = count
        self.groups = sorted(taken[self.number])
        held = set(self.groups)
        return [group in held for group in groups]

    def summary(self) -> dict[str, Any]:
        """Return what run.json says of the fold, once the task is built."""
        if not self.is_used:
            raise UserError(
                "--fold has no effect: this recipe or source holds nothing out. A recipe of your "
                "own can split its data with common.hold_out."
            )
        if self.count is None:
            raise UserError("--fold needs --folds, or a --group-column whose values are the folds.")
        return {"number": self.number, "folds": self.count, "held_out_groups": self.groups}


def _check_enough(found: int, wanted: int, things: str) -> None:
    if found < wanted:
        raise UserError(f"{found:,} {things} are too few for {wanted} folds. Lower --folds.")


active_fold: ContextVar[Fold | None] = ContextVar("active_fold", default=None)
"""The fold of the run that is being built. So a recipe's plain `hold_out` takes part in folds."""


@contextmanager
def folding(config: Config) -> Iterator[Fold | None]:
    """Make the fold of `--fold`, if any, the active one while a task is built."""
    fold = None if config.fold is None else Fold(config.fold, config.folds, config.seed_of_split)
    token = active_fold.set(fold)
    try:
        yield fold
    finally:
        active_fold.reset(token)


# Holding out validation data, the same on every machine.
#
# In a fold of a cross-validation, each function holds out that fold in place of its `fraction`.

MIN_TO_HOLD_OUT = 300


def default_val_fraction(count: int, things: str, has_test: bool) -> float:
    """Return the fraction to hold out where the user has not said: none of a small set."""
    if count >= MIN_TO_HOLD_OUT:
        return 0.1
    if not has_test and not active_fold.get():
        notice(
            f"{count} {things} are too few to spare any, so nothing is measured. For an estimate, "
            "add --val-fraction 0.2 or --test-data."
        )
    return 0.0


def hold_out(groups: Sequence[Hashable], fraction: float, seed: int) -> tuple[list[int], list[int]]:
    """Return indices for training and for validation, with each group shared in proportion.

    A fraction above 0 holds out at least one example, and never the last one.
    """
    if fold := active_fold.get():
        return _sides(fold.of_examples(groups))
    count = len(groups)
    wanted = min(count - 1, max(1, round(fraction * count))) if fraction else 0
    members: dict[Hashable, list[int]] = {}
    for index in _shuffled(count, seed):
        members.setdefault(groups[index], []).append(index)
    # Walking the groups one after another at an even stride takes from each by its size.
    row = [index for group in members.values() for index in group]
    held = {row[(2 * turn + 1) * count // (2 * wanted)] for turn in range(wanted)}
    return [index for index in range(count) if index not in held], sorted(held)


def hold_out_classes(
    labels: Sequence[str], fraction: float, seed: int
) -> tuple[list[int], list[int]]:
    """Hold out whole classes: at least two, each with two or more examples.

    Nothing is held out unless two such classes remain too.
    """
    if fold := active_fold.get():
        return _sides(fold.of_groups([0] * len(labels), labels))
    sizes = Counter(label for label in labels if label)
    usable = sorted(label for label, size in sizes.items() if size > 1)
    wanted = min(len(usable) - 2, max(2, round(fraction * len(usable)))) if fraction else 0
    order = _shuffled(len(usable), seed)
    held = {usable[index] for index in order[:wanted]} if wanted > 1 else set()
    return _sides([label in held for label in labels])


def hold_out_groups(
    labels: Sequence[Hashable], groups: Sequence[str], fraction: float, seed: int
) -> tuple[list[int], list[int]]:
    """Hold out whole groups, such as patients, so that training keeps some of every class."""
    if fold := active_fold.get():
        return _sides(fold.of_groups(labels, groups))
    if not fraction:
        return list(range(len(labels))), []
    members: dict[str, Counter[Hashable]] = {}
    for label, group in zip(labels, groups, strict=True):
        members.setdefault(group, Counter())[label] += 1
    sizes = Counter(labels)
    taken = Counter[Hashable]()
    held = set[str]()

    def mismatch(counts: Counter[Hashable], among: Counter[Hashable]) -> float:
        return sum((counts[label] - fraction * sizes[label]) ** 2 / sizes[label] for label in among)

    names = sorted(members)
    order = [names[i] for i in _shuffled(len(names), seed)]
    spare = [name for name in order if all(n < sizes[c] for c, n in members[name].items())]
    for name in spare:
        group_counts = members[name]
        after = Counter({label: taken[label] + count for label, count in group_counts.items()})
        if all(after[c] < sizes[c] for c in group_counts) and mismatch(
            after, group_counts
        ) < mismatch(taken, group_counts):
            taken.update(group_counts)
            held.add(name)
    if not held and spare:
        held.add(min(spare, key=lambda name: members[name].total()))
    return _sides([group in held for group in groups])


def _shuffled(count: int, seed: int) -> list[int]:
    return sorted(range(count), key=lambda index: key(seed, "hold out", index))


def _sides(is_held: Sequence[bool]) -> tuple[list[int], list[int]]:
    places = range(len(is_held))
    return [i for i in places if not is_held[i]], [i for i in places if is_held[i]]
