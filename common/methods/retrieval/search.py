"""Searching a gallery: for `search`, and to measure how well that works."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.core.batches import evenly_spaced
from common.core.console import notice
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report
from common.core.outputs import Outputs
from common.core.storage import expand_home
from common.data.examples import ExampleSet
from common.data.reader_options import Window, title_of
from common.data.reading import Listing
from common.data.sources.rows_by_split import each_source
from common.data.splits.copies import first_alike
from common.data.splits.related import families_of
from common.data.tables.spellings import tidy_names
from common.embedding.commands import holds_embeddings, read_embeddings
from common.embedding.examples import NEIGHBOURS, ClassReader, embed_examples, neighbour_sheet
from common.embedding.index import Index, index_of_model, is_index
from common.embedding.windows import NO_HIT, distinct_hits
from common.encoding.modality import Modality
from common.methods.retrieval.metrics import Keys, gallery_metrics, retrieval_metrics, right_answers
from common.methods.retrieval.model import Embedder
from common.models.neighbours import Rescore, nearest, refine, reranker
from common.vision.sheets import Sheet, Tile

QUERIES_ON_A_SHEET = 40


@dataclass(frozen=True)
class Refinement:
    """What refines a search: centring, database augmentation, query expansion, re-ranking."""

    centre: bool = False
    dba: int = 0
    qe: int = 0
    rerank: bool = False

    def apply(self, queries: Tensor, gallery: Tensor) -> tuple[Tensor, Tensor, Rescore | None]:
        """Return the refined queries and gallery, and what re-ranks their scores."""
        queries, gallery = refine(queries, gallery, self.centre, self.dba, self.qe)
        return queries, gallery, reranker(queries, gallery, are_same=False) if self.rerank else None


MAX_VALIDATED = 20_000


def searchable(examples: ExampleSet, what: str, noun: str) -> ExampleSet:
    """Return the examples that have a class, or refuse if there is nothing to find among them."""
    known = examples.labelled()
    if len(known.classes) < 2 or len(known) == len(known.classes):
        raise UserError(
            f"{what} has {examples.describe(noun)}. Retrieval needs two or more classes, some with "
            f"several {noun}: a sub-folder for each, a table and --label-column, or --pattern."
        )
    if len(known) < len(examples):
        notice(f"Warning: {len(examples) - len(known):,} {noun} of {what} have no class: left out.")
    return known


def searchable_split(
    examples: ExampleSet | None, what: str, noun: str, is_named: bool
) -> ExampleSet | None:
    """Like `searchable`, but leave out a useless split unless the user has named it."""
    if examples is None:
        return None
    try:
        examples = searchable(examples, what, noun)
        keys = keys_of(examples.labels, examples.families, examples.groups)
        if right_answers(keys, keys).any():
            return examples
        raise UserError(f"In {what}, each class is copies of one example, or lies in one group.")
    except UserError as error:
        if is_named:
            raise
        notice(f"Left out {what}: {error}")
        return None


def few_enough(examples: ExampleSet, noun: str) -> ExampleSet:
    """Keep evenly spaced classes of a large validation set: its cost is the square of its size."""
    stride = -(-len(examples) // MAX_VALIDATED)
    if stride == 1 or len(examples.classes) < 2 * stride:
        return examples
    kept = examples.take(np.flatnonzero(examples.numbers % stride == 0).tolist())
    notice(
        f"Validation searches among {kept.describe(noun)}, of the {len(examples):,} that it has."
    )
    return kept


def keys_of(labels: Sequence[str], families: np.ndarray, groups: Sequence[str]) -> Keys:
    """Number the examples' classes and groups. Groups that only repeat the classes are none."""
    pairs = set(zip(labels, groups, strict=False))
    if len(set(groups)) < 2 or len(pairs) == len(set(groups)) == len(set(labels)):
        groups = [""] * len(labels)
    numbers = first_alike(labels), families, first_alike(g or i for i, g in enumerate(groups))
    return Keys(*map(torch.from_numpy, numbers))


def evaluate_retrieval(
    modality: Modality,
    model: Embedder,
    evaluator: Evaluator,
    examples: ExampleSet,
    how: Refinement | None = None,
) -> Report:
    """Embed the examples, and let each search the others."""
    embeddings = embed_examples(model, modality, examples, evaluator)
    return score_embeddings(modality, evaluator, examples, embeddings, how)


def score_embeddings(
    modality: Modality,
    evaluator: Evaluator,
    examples: ExampleSet,
    embeddings: Tensor,
    how: Refinement | None = None,
) -> Report:
    """Let each embedding search the others, and return the metrics and a sheet."""
    keys = keys_of(examples.labels, examples.families, examples.groups)
    report = retrieval_metrics(embeddings, keys, **vars(how or Refinement()), evaluator=evaluator)
    assert report.headline
    if len(report.headline.scores) == len(examples):
        report = replace(report, headline=replace(report.headline, names=examples.digests()))
    return report | Report(samples={"neighbours": neighbour_sheet(modality, examples, embeddings)})


@dataclass(frozen=True)
class Collection:
    """What a source holds: examples, a file of embeddings, or an index."""

    names: Sequence[str]
    labels: Sequence[str]
    vectors: Callable[[], Tensor]
    picture: Callable[[int], np.ndarray] | None
    index: Index | None = None
    digests: Sequence[str] = ()
    groups: Sequence[str] = ()
    windows: Sequence[Window | None] = ()
    values: Callable[[int], np.ndarray] | None = None
    """What near-copies are told by."""

    def window(self, index: int) -> Window | None:
        """Return where an example lies in a longer recording."""
        return self.windows[index] if self.windows else None

    def title(self, index: int) -> str:
        """Return an example's name, with any times."""
        return title_of(self.names[index], self.window(index))

    @property
    def listing(self) -> Listing:
        classes = [(label,) for label in self.labels]
        return Listing("", self.names, self.digests, classes, values=self.values)

    def tile(self, index: int, *lines: str, like: str = "") -> Tile:
        """Draw an example with its name, marked by whether its class is `like`."""
        assert self.picture
        is_right = self.labels[index] == like if like and self.labels[index] else None
        folder, _, file = self.title(index).rpartition("/")
        return Tile(self.picture(index), is_right, (self.labels[index] or folder, file, *lines))


@dataclass(frozen=True)
class Searcher:
    """Searches galleries with one model."""

    model: Embedder
    digest: str
    reader: ClassReader
    evaluator: Evaluator

    def search(
        self,
        gallery: str | Sequence[str],
        asked: Collection,
        top: int,
        how: Refinement,
        outputs: Outputs,
        output: Path,
        sheet: Path | None,
    ) -> None:
        """Write each query's `top` hits in the gallery as CSV, and draw them in any `sheet`."""
        reading = self.reader.reading
        known = self.open(gallery, is_gallery=True)
        reading.refuse_unused_options()
        if sheet and not (asked.picture and known.picture):
            raise UserError("--sheet needs the examples. Give them in place of the .npz file.")
        if known.index and how == Refinement():
            scores, found = known.index.nearest(asked.vectors(), top)
        else:
            queries, vectors, rescore = how.apply(asked.vectors(), known.vectors())
            search = partial(nearest, queries, vectors, rescore=rescore)
            scores, found = distinct_hits(search, known.windows, top)

        def hits(row: int) -> Iterator[tuple[int, float]]:
            pairs = zip(found[row].tolist(), scores[row].tolist(), strict=True)
            return (pair for pair in pairs if pair[0] != NO_HIT)

        time_columns = ("start", "end") if any(known.windows) else ()

        def times(index: int) -> list[str]:
            return [getattr(known.window(index), column, "") for column in time_columns]

        rows = (
            (asked.title(row), rank, known.names[i], score, *times(i))
            for row in range(len(asked.names))
            for rank, (i, score) in enumerate(hits(row), start=1)
        )
        outputs.write_csv(output, ("query", "rank", "file_name", "score", *time_columns), rows)
        notice(
            f"Wrote the best {found.shape[1]} of {len(known.names):,} for {len(asked.names):,} "
            f"queries to {output}."
        )
        if sheet:
            tiles = []
            for row in evenly_spaced(len(asked.names), QUERIES_ON_A_SHEET):
                best = islice(hits(row), 2 * NEIGHBOURS)
                label = asked.labels[row]
                marked = (known.tile(i, f"{score:.3f}", like=label) for i, score in best)
                tiles.append([asked.tile(row), *marked])
            outputs.write(sheet, Sheet(tiles).render())

    def evaluate(
        self, asked: ExampleSet, data: str, gallery: str | Sequence[str], how: Refinement
    ) -> Report:
        """Score the queries, which come from `data`, against a separate gallery."""
        known = self.open(gallery)
        self.reader.reading.refuse_unused_options()
        classes = set(known.labels) - {""}
        spelled = zip(asked, tidy_names(asked.labels, self.reader.reading, classes), strict=True)
        asked = ExampleSet(
            replace(example, label={name: 1.0} if name else {}) for example, name in spelled
        )
        usable = [i for i, label in enumerate(asked.labels) if label in classes]
        if not usable:
            raise UserError(
                f"No class of {data} is in the gallery. Give both a sub-folder for each class, or "
                "a table. A .npz file has no classes, and an index has."
            )
        if len(usable) < len(asked):
            notice(f"Warning: left out {len(asked) - len(usable):,} queries of other classes.")
        asked = asked.take(usable)
        embeddings = embed_examples(self.model, self.reader.modality, asked, self.evaluator)
        queries, vectors, rescore = how.apply(embeddings, known.vectors())
        keys = keys_of(
            [*asked.labels, *known.labels],
            families_of(asked.listing(), known.listing),
            [*(asked.groups or [""] * len(asked)), *known.groups],
        )
        count = len(asked)
        return gallery_metrics(
            queries, keys[:count], vectors, keys[count:], rescore, self.evaluator
        )

    def open(self, sources: str | Sequence[str], is_gallery: bool = False) -> Collection:
        """Open each source, and join them. Vectors are computed only when they are asked for.

        A gallery's long recordings are cut into windows.
        """
        parts = [(self._open_one(s, is_gallery), prefix) for s, prefix in each_source(sources)]
        if len(parts) == 1:
            return parts[0][0]

        def joined(column: str) -> list[Any]:
            return [cell for collection, _ in parts for cell in getattr(collection, column)]

        def joined_reader(name: str) -> Callable[[int], np.ndarray] | None:
            readers = [(getattr(collection, name), collection.names) for collection, _ in parts]
            if not all(read for read, _ in readers):
                return None
            calls = [partial(read, i) for read, names in readers for i in range(len(names))]
            return lambda index: calls[index]()

        return Collection(
            names=[prefix + name for collection, prefix in parts for name in collection.names],
            labels=joined("labels"),
            vectors=lambda: torch.cat([collection.vectors() for collection, _ in parts]),
            picture=joined_reader("picture"),
            digests=joined("digests"),
            groups=joined("groups"),
            windows=[
                window and replace(window, recording=prefix + window.recording)
                for collection, prefix in parts
                for window in collection.windows
            ],
            values=joined_reader("values"),
        )

    def _open_one(self, source: str, is_gallery: bool) -> Collection:
        modality = self.reader.modality
        if is_index(source):
            if not (index := index_of_model(source, self.digest)):
                raise UserError(f"The index {source} is empty. Add to it with `index --data`.")
            entries = index.entries.values()
            return Collection(
                names=[e.window.recording if e.window else n for n, e in index.entries.items()],
                labels=[entry.label for entry in entries],
                vectors=lambda: index.vectors,
                picture=index.thumbnail,
                index=index,
                digests=[entry.digest for entry in entries],
                groups=[entry.group for entry in entries],
                windows=index.windows,
                values=index.thumbnail if modality.thumbnails_show_copies else None,
            )
        if holds_embeddings(source, modality):
            names, windows, vectors = read_embeddings(
                expand_home(source), self.digest, self.model.size
            )
            unknown = [""] * len(names)
            return Collection(names, unknown, lambda: vectors, None, None, names, unknown, windows)
        if is_gallery:
            examples = self.reader.read_gallery(source)
        else:
            examples = replace(self.reader, window=None).read_all(source)
        return Collection(
            names=examples.names,
            labels=examples.labels,
            vectors=partial(embed_examples, self.model, modality, examples, self.evaluator),
            picture=lambda index: modality.thumbnail(examples[index]),
            digests=examples.digests(),
            groups=examples.groups or [""] * len(examples),
            windows=examples.windows,
            values=examples.listing().values,
        )
