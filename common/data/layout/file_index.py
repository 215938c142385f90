"""Finding the file that a table's cell names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from posixpath import normpath

from common.data.files.listing import File, normalise_path
from common.data.splits.names import may_be_same_split, split_folders, split_of_word

LONGEST_PATH = 4096
DELIMITER = re.compile(r"[\s,;|]")


class FileIndex:
    """Finds a file by a relative or absolute path or a bare name, with or without its suffix."""

    def __init__(self, files: Sequence[File], suffixes: Collection[str], below: str = "") -> None:
        """`below` is the name of the files' folder, where tables beside it may name them."""
        self.suffixes = suffixes
        self.files = {normalise_path(f"{below}/{f.name}" if below else f.name): f for f in files}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in self.files:
            self._by_stem[self._stem(path)].append(path)
        for stem in [stem for stem in self._by_stem if " " in stem]:  # as an upload renames it
            self._by_stem.setdefault(stem.replace(" ", "_"), self._by_stem[stem])
        self.folders = Counter(path.rpartition("/")[0] for path in self.files)
        self._folder_names = {part for folder in self.folders for part in folder.split("/")}

    def has_suffix(self, name: str) -> bool:
        return f".{name.rpartition('.')[2].strip().lower()}" in self.suffixes

    def is_file_name(self, cell: str) -> bool:
        """Whether a cell names one of the files, or looks like the name of one that is missing."""
        if len(cell) > LONGEST_PATH:
            return False
        if not DELIMITER.search(cell) and self.has_suffix(cell):
            return True
        path = normalise_path(cell)
        first, slash, _ = path.partition("/")
        # In `7 cats/a.jpg`, the 7 is a cell of its own, unless a folder is called so.
        has_other_cells = slash and DELIMITER.search(first) and first not in self._folder_names
        return self._stem(path) in self._by_stem and not has_other_cells

    def candidates(self, cell: str, folder: str = "", split: str = "") -> list[str]:
        """Return the paths that a cell may mean, in a table of that folder and of that split."""
        if not cell:
            return []
        names = [
            normalise_path(text) for text in dict.fromkeys([getattr(cell, "whole", cell), cell])
        ]
        for name in names:
            for exact in (normpath(f"{folder}/{name}" if folder else name), name):
                if exact in self.files and (folder == "" or exact != name or "/" in name):
                    return [exact]
        name = names[-1]
        parts = [part for part in name.split("/")[:-1] if part not in ("", "..")]
        split = next(filter(None, map(split_of_word, reversed(parts))), "") or split
        found = self._by_stem.get(self._stem(name), [])
        found = [path for path in found if may_be_same_split(split, _split_of_folders(path))]
        # Leading folders that the data does not have, such as another machine's, do not count.
        for start, part in enumerate([*parts, ""]):
            tail = "".join(f"/{folder_name}" for folder_name in parts[start:])
            if matching := [p for p in found if f"/{p}".rpartition("/")[0].endswith(tail)]:
                return _closest(matching, name, folder)
            if part in self._folder_names and start == len(parts) - 1:
                break
        return []

    def _stem(self, path: str) -> str:
        name = path.rpartition("/")[2]
        return (name.rpartition(".")[0] if self.has_suffix(name) else name).strip()


def _closest(paths: list[str], name: str, folder: str) -> list[str]:
    """Prefer the very name, suffix and spaces included, and then the table's own folder."""
    bare = name.rpartition("/")[2]
    paths = [path for path in paths if path.rpartition("/")[2] == bare] or paths
    return [path for path in paths if path.startswith(f"{folder}/")] or paths


def _split_of_folders(path: str) -> str:
    return _split_of_folder(path.rpartition("/")[0])


@lru_cache(maxsize=4096)
def _split_of_folder(folder: str) -> str:
    """Return the split of the first folder with a split's name, which a class can have too."""
    return next(filter(None, (split_folders([part]).get(part) for part in folder.split("/"))), "")
