"""Searching a gallery: for `search`, and to measure how well that works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from common.core.batches import evenly_spaced
from common.core.console import notice
from common.core.csv_output import write_csv
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report
from common.core.storage import expand_home, write_file
from common.data.files import check_result
from common.data.intake import or_default
from common.data.sources import each_source
from common.methods.retrieval.metrics import retrieval_metrics
from common.methods.retrieval.model import Embedder
from common.vision.dataset import ImageReader, Images
from common.vision.embedding import embed_images, read_embeddings
from common.vision.neighbours import nearest_in_chunks, refine
from common.vision.sheets import NEIGHBOURS, neighbour_sheet, sample_neighbours

QUERIES_ON_A_SHEET = 40


@dataclass(frozen=True)
class Refinement:
    centre: bool = False
    dba: int = 0
    qe: int = 0


def searchable(images: Images, what: str, least_classes: int = 1) -> Images:
    """Return the images that have a class, or refuse if there is nothing to find among them."""
    known = images.labelled()
    if len(known.classes) < least_classes or len(known) == len(known.classes):
        raise UserError(
            f"{what} has {images.describe()}. Retrieval needs two or more classes, some with "
            "several images: a sub-folder for each, a table and --label-column, or --pattern."
        )
    if len(known.classes) == 1:
        notice(
            f"Warning: {what} has one class, so every hit is right and no metric means anything."
        )
    if len(known) < len(images):
        notice(f"Warning: {len(images) - len(known):,} images of {what} have no class: left out.")
    return known


def searchable_split(images: Images | None, what: str, is_named: bool) -> Images | None:
    """Like `searchable`, but leave out a useless split unless the user has named it."""
    if images is None:
        return None
    try:
        return searchable(images, what)
    except UserError as error:
        if is_named:
            raise
        notice(f"Left out {what}: {error}")
        return None


def evaluate_retrieval(
    model: Embedder, evaluator: Evaluator, images: Images, how: Refinement | None = None
) -> Report:
    return score_embeddings(images, embed_images(model, images, evaluator), how)


def score_embeddings(images: Images, embeddings: Tensor, how: Refinement | None = None) -> Report:
    labels = torch.from_numpy(images.numbers)
    metrics = retrieval_metrics(embeddings, labels, **vars(how or Refinement()))
    return Report(metrics, {"neighbours": sample_neighbours(images, embeddings)})


@dataclass(frozen=True)
class Searcher:
    model: Embedder
    digest: str
    reader: ImageReader
    evaluator: Evaluator

    def search(
        self,
        gallery: str | Sequence[str],
        query: str | Sequence[str],
        top: int,
        how: Refinement,
        output: Path,
        sheet: Path | None,
    ) -> None:
        """Write each query's `top` hits in the gallery as CSV, and draw them in any `sheet`."""
        reading = self.reader.reading
        inputs = [source for source, _ in (*each_source(gallery), *each_source(query))]
        output = check_result(output, ".csv", inputs, reading=reading)
        if sheet:
            sheet = check_result(sheet, ".png", inputs, "--sheet", reading)
        query_names, query_images, embed_queries = self._open(query)
        names, images, embed = self._open(gallery)
        or_default(reading).refuse_unused_options()
        if sheet and not (query_images and images):
            raise UserError("--sheet needs the images. Give them in place of the .npz file.")
        queries, vectors = refine(embed_queries(), embed(), **vars(how))
        rows = (
            (name, rank, names[index], score)
            for run, scores, found in nearest_in_chunks(queries, vectors, top)
            for name, *hits in zip(query_names[run], found.tolist(), scores.tolist(), strict=True)
            for rank, (index, score) in enumerate(zip(*hits, strict=True), start=1)
        )
        write_csv(output, ("query", "rank", "file_name", "score"), rows)
        best = min(top, len(names))
        notice(
            f"Wrote the best {best} of {len(names):,} for {len(query_names):,} queries to {output}."
        )
        if sheet and query_images and images:
            shown = evenly_spaced(len(query_images), QUERIES_ON_A_SHEET)
            chunks = nearest_in_chunks(queries[shown], vectors, min(top, 2 * NEIGHBOURS))
            neighbours = [row for *_, found in chunks for row in found.tolist()]
            write_file(
                sheet, neighbour_sheet(query_images.take(shown), images, neighbours).render()
            )

    def _open(
        self, sources: str | Sequence[str]
    ) -> tuple[list[str], Images | None, Callable[[], Tensor]]:
        """Open each source as `_open_one` does, and join them."""
        opened = [(*self._open_one(source), prefix) for source, prefix in each_source(sources)]
        names = [prefix + name for own, _, _, prefix in opened for name in own]
        parts = [images for _, images, _, _ in opened if images]
        images = Images.joined(parts) if len(parts) == len(opened) else None
        return names, images, lambda: torch.cat([embed() for _, _, embed, _ in opened])

    def _open_one(self, source: str) -> tuple[list[str], Images | None, Callable[[], Tensor]]:
        """Return the names, any images, and a function that computes the vectors later."""
        if source.lower().endswith(".npz"):
            size = self.model.projection.out_features
            names, vectors = read_embeddings(expand_home(source), self.digest, size)
            return names, None, lambda: vectors
        images = self.reader.read_all(source)
        return list(images.names), images, lambda: embed_images(self.model, images, self.evaluator)
