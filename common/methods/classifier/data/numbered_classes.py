"""Whether many numbers among the labels are classes, or may be ages, counts and the like."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from common.core.errors import UserError, first_few
from common.data.cells import is_number, to_number
from common.data.reading import Reading
from common.data.tables.labels import MOST_CLASSES, Label

OF_CLASSES = re.compile(r".*(class|categor|species|speaker|subject|person|product).*|(.*_)?id")
OF_ANYTHING = ("", "label", "labels", "target", "targets", "y")
FEWEST_OF_AN_ID = 3
DIFFERENT_FRACTION = 0.7


def are_mostly_different(labels: Sequence[Label], reading: Reading) -> bool:
    """Whether labels are numbers that seldom repeat, so that they cannot be classes."""
    counts = Counter(name for label in labels for name in label)
    is_single = all(list(label.values()) == [1] for label in labels if label)
    are_many = len(counts) > max(MOST_CLASSES, DIFFERENT_FRACTION * counts.total())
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
    if len(numbers) <= max(MOST_CLASSES, 4 * len(words)) or _name_classes(numbers, reading):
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
    if OF_CLASSES.fullmatch(reading.label_name) or any(re.match(r"0\d", name) for name in counts):
        return True
    values = sorted(to_number(name, "") for name in counts)
    if reading.label_name not in OF_ANYTHING or not all(value.is_integer() for value in values):
        return False
    step = math.gcd(*(int(value - values[0]) for value in values))
    filled = len(values) / (1 + (values[-1] - values[0]) / step)
    are_counted = step == 1 and values[0] in (-1, 0, 1) and filled > 0.9
    fewest, most = min(counts.values()), max(counts.values())
    return are_counted or fewest == most > 1 or (filled < 0.2 and fewest >= FEWEST_OF_AN_ID)
