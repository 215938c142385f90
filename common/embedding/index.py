"""A gallery's embeddings on disk, which can be added to, removed from and searched.

An index is a folder with one file, which is always replaced whole.
"""

import io
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import evenly_spaced
from common.core.cache_folder import digest_of
from common.core.errors import UserError, WrongInput, first_line
from common.core.storage import expand_home, remove_partials, replacing, sync_folder, writing
from common.data.examples import ExampleSet
from common.data.reader_options import Window, title_of
from common.embedding.windows import NO_HIT, distinct_hits, stored_windows, window_arrays
from common.encoding.modality import Modality
from common.models.neighbours import nearest
from common.models.prediction import as_array
from common.vision.sheets import TILE

# Approximate search for a large index, by inverted lists (Sivic and Zisserman 2003).
#
# Faiss would do this too, but on macOS it aborts a process that has also loaded torch.

WANTED_RECALL = 0.98
TOP = 10
QUERIES = 400
"""Half of them choose how many lists are searched, and the others measure the recall."""
VECTORS_FOR_A_LIST = 40
ROUNDS = 10


@dataclass(frozen=True)
class ApproximateSearch:
    """A vector is in the list of its nearest centre, and a query searches only `probes` lists."""

    centres: Tensor
    lists: Tensor
    """Each vector's list."""
    probes: int

    @classmethod
    def build(cls, vectors: Tensor) -> tuple["ApproximateSearch", float]:
        """Return the search, and the fraction of the exact best ten that it finds."""
        total = len(vectors)
        count = max(1, min(int(total**0.5), total // VECTORS_FOR_A_LIST))
        centres = _k_means(vectors[evenly_spaced(total, 2 * VECTORS_FOR_A_LIST * count)], count)
        search = cls(centres, nearest(vectors, centres, 1)[1][:, 0], 1)
        rows = torch.tensor(evenly_spaced(total, QUERIES))
        exact = nearest(vectors[rows], vectors, TOP, rows)[1]

        def recall(half: int) -> float:
            found = search.nearest(vectors[rows[half::2]], vectors, TOP + 1)[1]
            return (found[:, None] == exact[half::2, :, None]).any(2).double().mean().item()

        while search.probes < count and recall(0) < WANTED_RECALL:
            search = replace(search, probes=min(count, 2 * search.probes))
        return search, recall(1) if total > 1 else 1.0

    def nearest(self, queries: Tensor, vectors: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """Return each query's `top` scores and indices, from the lists nearest to it."""
        queries = F.normalize(queries)
        top = min(top, len(vectors))
        probed = nearest(queries, self.centres, self.probes)[1]
        scores = queries.new_full((len(queries), top), -torch.inf)
        found = torch.full_like(scores, -1, dtype=torch.long)
        for number in probed.unique().tolist():
            asking = (probed == number).nonzero()[:, 0]
            members = self._members[number]
            both = torch.cat([scores[asking], queries[asking] @ vectors[members].T], dim=1)
            places = torch.cat([found[asking], members.expand(len(asking), -1)], dim=1)
            scores[asking], best = both.topk(top)
            found[asking] = places.gather(1, best)
        if (short := (found < 0).any(1)).any():  # the lists that were searched hold too few
            scores[short], found[short] = nearest(queries[short], vectors, top)
        return scores, found

    @cached_property
    def _members(self) -> tuple[Tensor, ...]:
        sizes = self.lists.bincount(minlength=len(self.centres))
        return self.lists.argsort(stable=True).split(sizes.tolist())


def _k_means(vectors: Tensor, count: int) -> Tensor:
    """Return `count` centres of unit length. One that no vector chooses stays where it is."""
    centres = vectors[evenly_spaced(len(vectors), count)]
    for _ in range(ROUNDS):
        chosen = nearest(vectors, centres, 1)[1][:, 0]
        centres = F.normalize((1e-3 * centres).index_add_(0, chosen, vectors))
    return centres


# A gallery's embeddings on disk, which can be added to, removed from and searched.

FILE = "index.npz"
INDEX_FORMAT = 2


class Hit(NamedTuple):
    """One result of a search."""

    name: str
    score: float
    """The cosine similarity."""
    label: str


class IndexEntry(NamedTuple):
    """What an index holds of one example."""

    label: str
    digest: str
    location: str
    """A digest of the file's path, by which a changed picture replaces its earlier entry."""
    thumbnail: bytes
    """A small JPEG, so that hits can be drawn without the gallery's files."""
    vector: np.ndarray
    group: str = ""
    window: Window | None = None
    """Where it lies in a longer recording."""
    sound: bytes = b""
    """A small Ogg file, so that hits can be heard."""


@dataclass
class Index:
    """Named vectors of unit length, all from the model whose weights have the digest `model`."""

    model: str
    entries: dict[str, IndexEntry] = field(default_factory=dict)
    approximate: ApproximateSearch | None = None

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def names(self) -> list[str]:
        return list(self.entries)

    @cached_property
    def windows(self) -> list[Window | None]:
        return [entry.window for entry in self.entries.values()]

    @cached_property
    def vectors(self) -> Tensor:
        return torch.from_numpy(np.stack([entry.vector for entry in self.entries.values()]))

    def search(self, embeddings: Any, top: int = 10, exact: bool = False) -> list[list[Hit]]:
        """Return the best hits for each row of what the model's `predictor.embed` gave."""
        queries = torch.tensor(np.atleast_2d(as_array(embeddings)), dtype=torch.float32)
        if not self.entries:
            return [[] for _ in queries]
        if queries.shape[1:] != self.vectors.shape[1:] or not queries.isfinite().all():
            raise WrongInput(
                f"The queries have the shape {tuple(queries.shape)}. Expected (queries, "
                f"{self.vectors.shape[1]}) finite numbers, from predictor.embed."
            )
        scores, found = self.nearest(queries, top, exact)
        return [
            [
                Hit(self.names[i], score, self.entries[self.names[i]].label)
                for i, score in zip(*hits, strict=True)
                if i != NO_HIT
            ]
            for hits in zip(found.tolist(), scores.tolist(), strict=True)
        ]

    def nearest(self, queries: Tensor, top: int, exact: bool = False) -> tuple[Tensor, Tensor]:
        """Return each query's `top` scores and indices."""
        search = self.approximate.nearest if self.approximate and not exact else nearest
        return distinct_hits(partial(search, queries, self.vectors), self.windows, top)

    def thumbnail(self, index: int) -> np.ndarray:
        """Return an entry's small picture."""
        return np.asarray(Image.open(io.BytesIO(self.entries[self.names[index]].thumbnail)))

    def add(
        self,
        examples: ExampleSet,
        source: str,
        embed: Callable[[ExampleSet], Tensor],
        modality: Modality,
    ) -> tuple[int, int]:
        """Add or update examples. Return how many were, and how many had to be embedded."""
        known = {entry.digest: entry for entry in self.entries.values()}
        digests = examples.digests()
        fresh = examples.take({d: i for i, d in enumerate(digests) if d not in known}.values())
        vectors = embed(fresh) if fresh else ()
        for example, vector, sound in zip(fresh, vectors, modality.excerpts(fresh), strict=True):
            picture = _thumbnail(modality.thumbnail(example))
            entry = IndexEntry("", example.digest, "", picture, vector.numpy(), sound=sound)
            known[entry.digest] = entry
        locate = _locator()
        locations = [title_of(locate(e.name, source), e.window) for e in examples]
        self._remove_earlier_windows(set(locations))
        name_at = {entry.location: name for name, entry in self.entries.items()}
        changed = 0
        about = examples, examples.labels, digests, locations
        for example, label, digest, location in zip(*about, strict=True):
            name = example.title
            if same_file := name_at.get(location):
                name = same_file
            elif name in self.entries and self.entries[name].digest != digest:
                name = self._free_name(name, source)
            earlier = self.entries.get(name)
            group = example.group
            is_same = earlier and label in ("", earlier.label) and group in ("", earlier.group)
            if not (earlier and is_same and earlier.digest == digest):
                window = example.window
                if window:  # which names its recording by a path
                    recording = name.removesuffix(title_of("", window))
                    window = replace(window, recording=recording, source=None)
                self.entries[name] = known[digest]._replace(
                    label=label, location=location, group=group, window=window
                )
                changed += 1
        self._forget_arrays()
        return changed, len(fresh)

    def _remove_earlier_windows(self, locations: set[str]) -> None:
        """Forget the parts of these files that they no longer have, or are no longer cut into."""
        files = {location.partition(" ")[0] for location in locations}
        self.entries = {
            name: entry
            for name, entry in self.entries.items()
            if entry.location in locations or entry.location.partition(" ")[0] not in files
        }

    def _free_name(self, name: str, source: str) -> str:
        """Name an example whose own name another has, by the last part of its source."""
        prefix = Path(source).name or "more"
        names = (f"{prefix}{f' {turn}' * (turn > 1)}: {name}" for turn in count(1))
        return next(name for name in names if name not in self.entries)

    def remove(self, pattern: str) -> int:
        """Remove an example by its name, a folder or class, or all that fit a pattern with `*`."""
        if pattern in self.entries:
            names = [pattern]
        else:
            folder = pattern.rstrip("/") + "/"
            names = [
                name
                for name, entry in self.entries.items()
                if name.startswith(folder)
                or entry.label == pattern
                or fnmatchcase(name, pattern)
                or (entry.window and fnmatchcase(entry.window.recording, pattern))
                or (entry.window and entry.window.recording == pattern)
            ]
        if not (names and pattern):
            raise UserError(
                f"--remove {pattern} fits nothing in the index. Give a name that `search` wrote."
            )
        for name in names:
            del self.entries[name]
        self._forget_arrays()
        return len(names)

    def _forget_arrays(self) -> None:
        for name in ("names", "vectors", "windows"):
            vars(self).pop(name, None)

    def save(self, folder: Path) -> None:
        """Replace the folder's index file, whole or not at all."""
        entries = self.entries.values()
        arrays: dict[str, Any] = {
            "format": INDEX_FORMAT,
            "model": self.model,
            "embeddings": self.vectors.numpy() if entries else np.zeros((0, 0), np.float32),
            "about": _as_bytes(
                json.dumps(
                    [[n, *e[:3], len(e.thumbnail)] for n, e in self.entries.items()]
                ).encode()
            ),
            "thumbnails": _as_bytes(b"".join(entry.thumbnail for entry in entries)),
        }
        if any(groups := [entry.group for entry in entries]):
            arrays["groups"] = np.array(groups)
        arrays |= window_arrays(self.windows)
        if any(sounds := [entry.sound for entry in entries]):
            arrays["sounds"] = _as_bytes(b"".join(sounds))
            arrays["sound_sizes"] = list(map(len, sounds))
        if self.approximate:
            search = self.approximate
            arrays |= {"centres": search.centres, "lists": search.lists, "probes": search.probes}
        with replacing(folder / FILE, UserError) as unfinished, unfinished.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)


def _locator() -> Callable[[str, str], str]:
    """Return (name, source) -> a digest of where that file lies, however its source was spelled."""

    @cache
    def resolved(source: str) -> Path:
        return expand_home(source).resolve()

    def location(name: str, source: str) -> str:
        name = name.rpartition(": ")[2]  # without the source that a clash has put before it
        path = resolved(source) if resolved(source).name == name else resolved(source) / name
        return digest_of(str(path))

    return location


def is_index(source: str | Path) -> bool:
    """Whether a folder holds an index."""
    return (expand_home(source) / FILE).is_file()


def load_index(folder: str | Path) -> Index:
    """Open an index that the command `index` has made."""
    if not is_index(folder):
        raise UserError(f"{folder} is not an index. Make one with the recipe's command `index`.")
    try:
        with np.load(expand_home(folder) / FILE) as arrays:
            if arrays["format"] > INDEX_FORMAT:
                raise UserError(f"{folder} is newer than this Lockstep reads. Upgrade it.")
            index = Index(str(arrays["model"]))
            thumbnails = io.BytesIO(arrays["thumbnails"])
            vectors = arrays["embeddings"]
            rows = json.loads(arrays["about"].tobytes())
            groups = arrays["groups"].tolist() if "groups" in arrays else [""] * len(rows)
            holds_paths = arrays["format"] == 1  # which stored each picture's source
            locate = _locator()
            windows = stored_windows(arrays, len(rows))
            sounds = io.BytesIO(arrays.get("sounds", b""))
            sound_sizes = arrays.get("sound_sizes", [0] * len(rows))
            columns = rows, vectors, groups, windows, map(sounds.read, sound_sizes)
            for row, vector, group, window, sound in zip(*columns, strict=True):
                name, label, digest, location, size = row
                if holds_paths:
                    location = locate(name, location)
                thumbnail = thumbnails.read(size)
                index.entries[name] = IndexEntry(
                    label, digest, location, thumbnail, vector, group, window, sound
                )
            index.vectors = torch.from_numpy(vectors)
            if "centres" in arrays:
                centres, lists = (torch.from_numpy(arrays[name]) for name in ("centres", "lists"))
                index.approximate = ApproximateSearch(centres, lists, int(arrays["probes"]))
            elif "approximate" in arrays:  # Faiss's lists, which 0.2 stored
                index.approximate, _ = ApproximateSearch.build(index.vectors)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"The index {folder} is damaged ({first_line(error)}). Make it again."
        ) from None
    return index


def index_of_model(folder: str | Path, model: str) -> Index:
    """Open an index, and refuse it if another model has made it."""
    index = load_index(folder)
    if index.model != model:
        raise UserError(f"{folder} is the index of another model. Make a new one with this run.")
    return index


@contextmanager
def editing(folder: Path, model: str, overwrite: bool = False) -> Iterator[Index]:
    """Yield the index in a folder, or a new one, and save it afterwards. Other writers wait.

    With `overwrite`, the folder may hold other files, and another model's index is started anew.
    """
    _check_folder(folder, overwrite)
    with writing(folder, UserError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".lock").open("ab").close()
    with FileLock(folder / ".lock"):
        remove_partials(folder)
        index = _to_edit(folder, model, overwrite)
        yield index
        index.save(folder)


def digests_in(folder: Path, model: str, overwrite: bool) -> set[str]:
    """Return the digests of the examples that `editing` would start from."""
    _check_folder(folder, overwrite)
    return {entry.digest for entry in _to_edit(folder, model, overwrite).entries.values()}


def _check_folder(folder: Path, overwrite: bool) -> None:
    others = [p for p in folder.glob("[!.]*") if p.name != FILE] if folder.is_dir() else []
    if folder.is_file() or (others and not (is_index(folder) or overwrite)):
        raise UserError(
            f"--output {folder} holds something other than an index. Give a new folder."
        )


def _to_edit(folder: Path, model: str, overwrite: bool) -> Index:
    try:
        return index_of_model(folder, model) if is_index(folder) else Index(model)
    except UserError:
        if overwrite:
            return Index(model)
        raise


def _as_bytes(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def _thumbnail(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    picture = Image.fromarray(pixels)
    picture.thumbnail((TILE, TILE))
    picture.save(file, "JPEG", quality=80)
    return file.getvalue()
