"""The folds of a cross-validation: every example is held out by exactly one."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from common.core.errors import UserError
from common.core.keys import key
from common.settings.config import Config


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
            return [at == 0 for at in range(len(labels))]
        _check_enough(len(labels), self.count, "examples")
        members: dict[Hashable, list[int]] = {}
        for index in sorted(range(len(labels)), key=lambda at: key(self.seed, "folds", at)):
            members.setdefault(labels[index], []).append(index)
        row = [index for own in members.values() for index in own]
        held = set(row[self.number :: self.count])
        return [index in held for index in range(len(labels))]

    def of_groups(self, labels: Sequence[Hashable], groups: Sequence[str]) -> list[bool]:
        """Return which examples are held out. A group goes whole to the fold that most lacks it."""
        members: dict[str, Counter[Hashable]] = {}
        for label, group in zip(labels, groups, strict=True):
            members.setdefault(group, Counter())[label] += 1
        names, count = sorted(members), self.count or len(members)
        _check_enough(len(names), max(2, count, self.number + 1), "groups")
        taken = [[name] for name in names]
        if count < len(names):
            taken, sizes = [[] for _ in range(count)], Counter(labels)
            filled = [Counter[Hashable]() for _ in range(count)]
            ranks = {name: key(self.seed, "folds", at) for at, name in enumerate(names)}
            for name in sorted(names, key=lambda name: (-members[name].total(), ranks[name])):
                own = members[name]
                crowding = [
                    (sum(fold[c] * n / sizes[c] for c, n in own.items()), fold.total())
                    for fold in filled
                ]
                best = crowding.index(min(crowding))
                filled[best].update(own)
                taken[best].append(name)
        self.is_used, self.count, self.groups = True, count, sorted(taken[self.number])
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
