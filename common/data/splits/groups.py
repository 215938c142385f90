"""The column that says whose an example is, such as a patient's, without being named."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from common.data.reading import Reading

ENDINGS = ("", "s", "_id", "_ids", "id", "_no", "_nr", "_number", "_name", "_code")


def group_columns(reading: Reading) -> list[str]:
    return [word + ending for word in reading.usual_groups for ending in ENDINGS]


def usual_group(
    reading: Reading,
    columns: Collection[str],
    values_of: Callable[[str], Iterable[Hashable]],
) -> str | None:
    """Return the column of groups: that of the data read so far, else one of a usual name."""
    if reading.group_name:
        return reading.group_name if reading.group_name in columns else None
    found = [name for name in group_columns(reading) if name in columns]
    varying = (name for name in found if len(set(values_of(name))) > 1)
    reading.group_name = next(varying, found[0] if found else "")
    return reading.group_name or None


def are_groups(reading: Reading, groups: Sequence[str], labels: Sequence[Collection[str]]) -> bool:
    """Whether a column tells examples apart, and does not just name their classes.

    Two classes of one patient each are groups: nothing tells the class from the patient.
    """
    if not any(groups):
        return False
    if reading.options.group_column or reading.options.pattern:
        return True
    distinct, classes = set(groups), [tuple(label) for label in labels]
    pairs = set(zip(groups, classes, strict=False))
    is_one_to_one = len(pairs) == len(distinct) == len(set(classes))
    is_spelled_alike = all((group,) == label for group, label in pairs)
    may_name_classes = len(distinct) > 2 or is_spelled_alike or reading.group_name == "group"
    return len(distinct) > 1 and not (is_one_to_one and may_name_classes)
