"""Holding out validation data, the same on every machine.

In a fold of a cross-validation, each function holds out that fold in place of its `fraction`.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from common.core.console import notice
from common.core.keys import key
from common.data.splits.folds import active_fold

FEWEST_TO_HOLD_OUT = 300


def usual_fraction(count: int, things: str, has_test: bool) -> float:
    """Return the fraction to hold out where the user has not said: none of a small set."""
    if count >= FEWEST_TO_HOLD_OUT:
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
    sizes, taken, held = Counter(labels), Counter[Hashable](), set[str]()

    def mismatch(counts: Counter[Hashable], among: Counter[Hashable]) -> float:
        return sum((counts[label] - fraction * sizes[label]) ** 2 / sizes[label] for label in among)

    names = sorted(members)
    order = [names[at] for at in _shuffled(len(names), seed)]
    spare = [name for name in order if all(n < sizes[c] for c, n in members[name].items())]
    for name in spare:
        own = members[name]
        after = Counter({label: taken[label] + count for label, count in own.items()})
        if all(after[c] < sizes[c] for c in own) and mismatch(after, own) < mismatch(taken, own):
            taken.update(own)
            held.add(name)
    if not held and spare:
        held.add(min(spare, key=lambda name: members[name].total()))
    return _sides([group in held for group in groups])


def _shuffled(count: int, seed: int) -> list[int]:
    return sorted(range(count), key=lambda index: key(seed, "hold out", index))


def _sides(is_held: Sequence[bool]) -> tuple[list[int], list[int]]:
    places = range(len(is_held))
    return [at for at in places if not is_held[at]], [at for at in places if is_held[at]]
