"""Telling a split, or the column of a group such as a patient, by its name."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import lru_cache
from pathlib import PurePosixPath

from common.data.reading import Reading
from common.data.rows import SPLITS

# Telling a split by its name, such as `dev-clean`, `train_images` or `testing_list.txt`.

SPLIT_WORDS = {
    **SPLITS,
    "dev": "dev",
    "development": "train",
    "trainval": "train",
    "eval": "test",
    "evaluation": "test",
}
"""`dev` is validation beside training data, and training data otherwise; see `settle_dev`."""
FILLERS = {
    "",
    "set",
    "data",
    "dataset",
    "list",
    "split",
    "files",
    "images",
    "imgs",
    "img",
    "audio",
    "wav",
    "wavs",
    "clips",
    "clean",
    "other",
    "public",
    "private",
}
SIDE_WORDS = {
    "unlabeled",
    "unlabelled",
    "unsup",
    "unsupervised",
    "extra",
    "pred",
    "predict",
    "prediction",
    "submission",
    "holdout",
}


def words_of(name: str) -> list[str]:
    """Split a name into its words, in lower case."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of_word(word: str) -> str:
    """Return the split that a word such as `testing` or `trainlist` names, or nothing."""
    word = word.lower()
    for filler in FILLERS:
        for bare in (word.removesuffix(filler), word.removeprefix(filler)):
            if bare in SPLIT_WORDS:
                return SPLIT_WORDS[bare]
    return ""


@lru_cache(maxsize=4096)
def split_of_name(name: str) -> str:
    """Return the one split that the words of a name point to, or nothing."""
    found = {split_of_word(word) for word in words_of(name)} - {""}
    if found == {"train", "val"}:
        return "train"
    return found.pop() if len(found) == 1 else ""


def split_of_path(path: str) -> str:
    """Return the split that a file's own name points to, else that of its nearest such folder."""
    parts = PurePosixPath(path).with_suffix("").parts
    return next(filter(None, map(split_of_name, reversed(parts))), "")


def split_folders(names: Collection[str]) -> dict[str, str]:
    """Return the splits of those folders, among siblings, whose names say nothing else.

    Other words must be fillers or be shared, so `test tube` is not one, but `seg_test` may be.
    """
    rests = {
        name: {word for word in words_of(name) if not split_of_word(word)} - FILLERS
        for name in names
        if split_of_name(name)
    }
    counts = Counter(word for rest in rests.values() for word in rest)
    splits = {split_of_name(name) for name in rests}
    plain = {
        name: split_of_name(name)
        for name, rest in rests.items()
        if not rest or (len(splits) > 1 and any(counts[word] > 1 for word in rest))
    }
    if len(set(plain.values())) > 1 or (len(rests) == len(names) and len(splits) > 1):
        return {name: split_of_name(name) for name in rests}
    return plain


def splits_of_column(column: str, values: Collection[str]) -> dict[str, str]:
    """Return the split that each value of a column means. Flags and numbers depend on its name."""
    truths = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
    filled = {value for value in values if value}
    named = {split_of_word(word) for word in words_of(column)} - {""}
    if named and {value.lower() for value in filled} <= set(truths):
        yes, no = ("train", "test") if "train" in named else (named.pop(), "train")
        return {value: yes if truths[value.lower()] else no for value in filled}
    if filled == {"0", "1", "2"}:
        return {"0": "train", "1": "val", "2": "test"}
    return {value: _split_of_value(value) or value for value in filled}


def _split_of_value(value: str) -> str:
    return "test" if value.lower() in ("query", "gallery") else split_of_name(value)


def are_split_names(values: Collection[str]) -> bool:
    """Whether a column's values are those of training data and of another split, and no more."""
    names = set(values) - {""}
    if len(names) > 8 or any(len(words_of(name)) != 1 for name in names):
        return False
    splits = set(map(_split_of_value, names))
    return {"train"} < splits and "" not in splits


def settle_dev(splits: Collection[str]) -> str:
    """Return what `dev` is among these splits."""
    return "train" if "train" not in splits and len(set(splits)) > 1 and "test" in splits else "val"


def may_be_same_split(first: str, second: str) -> bool:
    """Whether two names may stand for one split, as `dev` and `val` do."""
    both = {first, second}
    return len(both - {""}) < 2 or both in ({"dev", "val"}, {"dev", "train"})


# The column that says whose an example is, such as a patient's, without being named.

ENDINGS = ("", "s", "_id", "_ids", "id", "_no", "_nr", "_number", "_name", "_code")


def group_columns(reading: Reading) -> list[str]:
    """Return the names of the columns that give groups without being named."""
    return [word + ending for word in reading.usual_groups for ending in ENDINGS]


def default_group_column(
    reading: Reading,
    columns: Collection[str],
    values_of: Callable[[str], Iterable[Hashable]],
) -> str | None:
    """Return the column of groups: that of the data read so far, else one of a usual name."""
    if reading.report.group_name:
        return reading.report.group_name if reading.report.group_name in columns else None
    found = [name for name in group_columns(reading) if name in columns]
    varying = (name for name in found if len(set(values_of(name))) > 1)
    reading.report.group_name = next(varying, found[0] if found else "")
    return reading.report.group_name or None


def are_groups(reading: Reading, groups: Sequence[str], labels: Sequence[Collection[str]]) -> bool:
    """Whether a column tells examples apart, and does not just name their classes.

    Two classes of one patient each are groups: nothing tells the class from the patient.
    """
    if not any(groups):
        return False
    if reading.options.group_column or reading.options.pattern:
        return True
    distinct = set(groups)
    classes = [tuple(label) for label in labels]
    pairs = set(zip(groups, classes, strict=False))
    is_one_to_one = len(pairs) == len(distinct) == len(set(classes))
    is_spelled_alike = all((group,) == label for group, label in pairs)
    may_name_classes = len(distinct) > 2 or is_spelled_alike or reading.report.group_name == "group"
    return len(distinct) > 1 and not (is_one_to_one and may_name_classes)
