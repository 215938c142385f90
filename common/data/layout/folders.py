"""What the folders of a data set mean: by their names, or as `--pattern` says."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from common.core.errors import UserError
from common.data.files.archives import archive_stem, is_archive_name
from common.data.splits.names import SIDE_WORDS, split_folders, words_of

# What the folders of a data set mean: wrappers, splits, and classes or speakers.

Folders = tuple[str, ...]

PART = re.compile(
    r"(images?|audio|data|(.*[ _.-])?(fold|part|batch|shard|chunk|split))[ _-]?\d+", re.IGNORECASE
)
SHARD_NUMBER = re.compile(r"(^|[-_.])\d{3,}(-of-\d+)?$")


@dataclass(frozen=True)
class Place:
    """What a file's folders say of it."""

    split: str = ""
    """Empty where no folder names one. A side part, such as `extra`, has its own name."""
    label: str = ""
    """The folder that stands for the class or speaker."""
    depth: int = -1
    """Where that folder stands in the path."""


def folders_of(path: str) -> Folders:
    """Return a path's folders. An archive counts as one, without a shard's number."""
    return tuple(
        SHARD_NUMBER.sub("", archive_stem(part)) or "shards" if is_archive_name(part) else part
        for part in path.split("/")[:-1]
    )


def read_folders(
    counts: Mapping[Folders, int], known: Collection[str], wants_classes: bool, has_labels: bool
) -> dict[Folders, Place]:
    """Give each folder of files its split and its label.

    `known` are classes from training. `has_labels` says that a table gives the labels anyway.
    """
    splits: dict[Folders, tuple[str, list[int]]] = {}
    _find_splits(list(counts), 0, splits, wants_classes and not has_labels)
    # What is left of each path, as the places of its folders, without those that name splits.
    rests: dict[str, dict[Folders, list[int]]] = defaultdict(dict)
    for folders in counts:
        split, taken = splits.get(folders, ("", []))
        rests[split][folders] = [i for i in range(len(folders)) if i not in taken]

    first = next((name for name in ("train", "", "dev") if name in rests), next(iter(rests)))
    depths = _label_depths(rests[first], known)
    classes = {folders[i] for folders, i in depths.items()} | set(known)
    shapes = {(len(rests[first][f]), rests[first][f].index(i)) for f, i in depths.items()}
    for name, child_folders in rests.items():
        if name == first:
            continue
        found = _label_depths(child_folders, classes)
        if len(shapes) == 1 and {len(rest) for rest in child_folders.values()} == {
            next(iter(shapes))[0]
        }:
            found = {
                folders: rest[next(iter(shapes))[1]] for folders, rest in child_folders.items()
            }
        labels = {folders[i] for folders, i in found.items()}
        if not (wants_classes and len(labels) == 1 and not labels & classes):  # `test/unknown/`
            depths |= found
    return {
        folders: Place(name, folders[depths[folders]], depths[folders])
        if folders in depths
        else Place(name)
        for name, rest in rests.items()
        for folders in rest
    }


def _find_splits(
    members: list[Folders],
    depth: int,
    found: dict[Folders, tuple[str, list[int]]],
    needs_classes: bool,
) -> None:
    """Walk down from `depth`, and note the first level of each path whose folders are splits."""
    children: dict[str, list[Folders]] = defaultdict(list)
    for folders in members:
        if len(folders) > depth:
            children[folders[depth]].append(folders)
    below = {
        name: {f[depth + 1] for f in child_folders if len(f) > depth + 1}
        for name, child_folders in children.items()
    }
    splits = _split_level(below, needs_classes)
    for name, child_folders in children.items():
        if not splits:
            _find_splits(child_folders, depth + 1, found, needs_classes)
            continue
        for folders in child_folders:
            end = depth + 1
            while folders[end : end + 1] == (name,):  # as in train/train/
                end += 1
            found[folders] = splits[name], list(range(depth, end))


def _split_level(below: Mapping[str, set[str]], needs_classes: bool) -> dict[str, str]:
    """Return each sibling folder's split, or nothing where they are classes that only sound so.

    `below` gives each folder's sub-folders.
    """
    named = split_folders(below)
    others = [name for name in below if name not in named]
    unexplained = [name for name in others if not SIDE_WORDS & set(words_of(name))]
    sides = {name: name for name in others}
    has_depth = any(below[name] for name in named)
    if not named or len(below) == 1:
        return {}
    if len(set(named.values())) > 1:
        are_few = len(unexplained) < len(named) and not needs_classes
        return named | sides if not unexplained or has_depth or are_few else {}
    if not unexplained:
        return named | sides
    if len(unexplained) > 1:
        return {}
    (other,) = unexplained
    split = next(iter(named.values()))
    if split == "train":
        return named | sides if has_depth and not below[other] else {}
    # As in `images/` beside `test/`: the rest is for training.
    is_alike = any(below[name] & below[other] for name in named)
    shares_words = any(set(words_of(other)) & set(words_of(name)) for name in named)
    if below[other] and (is_alike or shares_words or not has_depth):
        return named | sides | {other: "train"}
    return {}


def _label_depths(rests: Mapping[Folders, list[int]], known: Collection[str]) -> dict[Folders, int]:
    """Return where each path's label stands: first below the wrappers, folds and shards."""
    level = 0
    while True:
        here = {folders: rest[level] for folders, rest in rests.items() if len(rest) > level}
        names = {folders[i] for folders, i in here.items()}
        goes_on = any(len(rest) > level + 1 for rest in rests.values())
        is_wrapper = len(names) == 1 and (goes_on or len(here) == len(rests))
        if not names or names <= set(known) or not (is_wrapper or are_parts(names)):
            return here
        level += 1


def are_parts(names: Collection[str]) -> bool:
    """Whether these folders only portion the files, as `fold1` and `fold2` do."""
    return len(names) > 1 and all(map(PART.fullmatch, names))


# `--pattern`: what the parts of a file's path mean.

FIELDS = ("label", "speaker", "split", "group")


class Pattern:
    """`*` stands for any part of one name, `**` for any folders, and `{label}` for a label."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fields: list[str] = []
        expression = ""
        for piece in re.split(
            r"(\{[^{}]*\}|\*\*/?|\*)", unicodedata.normalize("NFC", text).removeprefix("./")
        ):
            if piece.startswith("{"):
                self._fields.append(piece[1:-1])
                expression += "([^/]+?)"
            else:
                expression += {"*": "[^/]*?", "**": ".*", "**/": "(?:.*/)?"}.get(
                    piece, re.escape(piece)
                )
        if not self._fields or not set(self._fields) <= set(FIELDS):
            names = ", ".join(f"{{{name}}}" for name in FIELDS)
            raise UserError(
                f"--pattern cannot be {text}: it must hold some of {names}, as in "
                "'{split}/{label}/*'."
            )
        # Folders that wrap the data, and the file's suffix, may be left out.
        self._expression = re.compile(rf"(?:.*?/)??{expression}(?:\.\w+)?", re.DOTALL)

    def gives(self, name: str) -> bool:
        """Whether the pattern has this field."""
        return name in self._fields or (name == "label" and "speaker" in self._fields)

    def read(self, path: str) -> dict[str, str] | None:
        """Return a path's fields, a repeated one joined, or None if it does not fit."""
        if not (match := self._expression.fullmatch(path)):
            return None
        parts: dict[str, list[str]] = defaultdict(list)
        for name, value in zip(self._fields, match.groups(), strict=True):
            parts[name].append(value)
        return {name: "/".join(values) for name, values in parts.items()}
