"""A trained embedding in use: its predictor, its export and its commands."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from typer import Option

from common.core.console import notice
from common.core.devices import default_device
from common.core.errors import UserError
from common.core.evaluation import print_metrics
from common.core.outputs import Outputs
from common.data.layout.captions import caption_target, captions_of
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split, read_source
from common.embedding.commands import (
    ClassColumn,
    DataSource,
    GroupColumn,
    Stride,
    WindowSize,
    embed_command,
    holds_embeddings,
    index_command,
    with_groups,
)
from common.embedding.index import is_index
from common.embedding.inference import EmbeddingPredictor
from common.methods.retrieval.captions import caption_recalls, read_captioned
from common.methods.retrieval.model import CaptionEmbedder
from common.methods.retrieval.search import (
    Collection,
    Refinement,
    Searcher,
    evaluate_retrieval,
    searchable,
)
from common.modalities import modality_of
from common.models.exported import Exported
from common.models.portable import Portable
from common.models.trained_on import not_trained_on
from common.vision.auto import rival_of
from common.vision.files import IMAGES
from common.vision.modality import ImageModality
from common.vision.settings import ImageSettings

# A trained embedding, ready for use or for export.


def make_predictor(saved: Exported[Any]) -> EmbeddingPredictor:
    """Return the predictor. Its embeddings have unit length."""
    return EmbeddingPredictor(saved, modality_of(saved), has_unit_length=True)


def portable(saved: Exported[Any], reading: Reading) -> Portable:
    """Describe a trained embedding for `lockstep export`."""
    return make_predictor(saved).portable(reading)


# Retrieval's commands: `embed`, `index`, `search` and `evaluate`.

Centre = Annotated[bool, Option("--centre", "--center", help="Subtract the gallery's mean.")]
Dba = Annotated[int, Option(min=0, help="Mix each gallery vector with this many neighbours.")]
Qe = Annotated[int, Option(min=0, help="Average each query with this many hits, and ask again.")]
Rerank = Annotated[bool, Option("--rerank", help="Rank by shared reciprocal neighbours too.")]


def make_searcher(
    saved: Exported[Any], predictor: EmbeddingPredictor, reading: Reading, **options: Any
) -> Searcher:
    """Return what searches with a trained run. `options` are those of its `reader`."""
    reader = predictor.reader(reading, **options)
    return Searcher(predictor.model, saved.digest, reader, predictor.evaluator)


def search(
    saved: Exported[Any],
    reading: Reading,
    outputs: Outputs,
    gallery: Annotated[
        list[str],
        Option(help="The data to search, its index, or its .npz. It may be repeated."),
    ],
    output: Annotated[Path, Option(help="A .csv file.")],
    query: Annotated[
        list[str] | None, Option(help="A file, several, or their .npz. It may be repeated.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(help="A description to search by. It may be repeated.")
    ] = None,
    top: Annotated[int, Option(min=1, help="Hits for each query.")] = 10,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
    rerank: Rerank = False,
    sheet: Annotated[Path | None, Option(help="A .png file to show the hits in.")] = None,
    window: WindowSize = None,
    stride: Stride = None,
) -> None:
    """Find what is nearest in a gallery: to a picture, a sound or a series, or to a text."""
    if bool(query) == bool(text):
        raise UserError("Give either files as --query, or descriptions as --text.")
    if text and (centre or qe or rerank):
        raise UserError("--centre, --qe and --rerank compare images with images. Leave them out.")
    output = outputs.file(output, ".csv")
    sheet = sheet and outputs.file(sheet, ".png", "--sheet")
    refinement = Refinement(centre, dba, qe, rerank)
    predictor = make_predictor(saved)
    is_embedded = any(is_index(g) or holds_embeddings(g, predictor.modality) for g in gallery)
    if text and not (predictor.takes_text or is_embedded):
        predictor = _pretrained_predictor(saved)
    searcher = make_searcher(saved, predictor, reading, window=window, stride=stride)
    if not text:
        asked = searcher.open(query or ())
        return searcher.search(gallery, asked, top, refinement, outputs, output, sheet)
    vectors = torch.from_numpy(predictor.embed_text(text))
    blank = np.full((8, 8, 3), 255, np.uint8)
    asked = Collection(text, [""] * len(text), lambda: vectors, lambda _: blank)
    searcher.search(gallery, asked, top, refinement, outputs, output, sheet)


def _pretrained_predictor(saved: Exported[Any]) -> EmbeddingPredictor:
    """Return plain SigLIP, for a run that has no map from texts."""
    config = saved.config
    name = rival_of(config.model_copy(update={"effort": "standard"}))
    trained_on = modality_of(saved)
    if not isinstance(trained_on, ImageModality):
        raise UserError(f"--text finds only pictures, and this run knows {trained_on.noun}.")
    if not name or trained_on.framing.bands:
        return make_predictor(saved)
    notice(f"This run has no map from texts, so the pretrained {name} searches.")
    modality = ImageModality(ImageSettings(backbone=name))
    model = CaptionEmbedder(modality.encoder).requires_grad_(False).eval().to(default_device())
    plain = replace(saved, restore=lambda _: model, _parts={})
    return EmbeddingPredictor(plain, modality, has_unit_length=True)


def evaluate(
    saved: Exported[Any],
    reading: Reading,
    data: DataSource,
    label_column: ClassColumn = None,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
    rerank: Rerank = False,
    gallery: Annotated[
        list[str] | None, Option(help="Data or an index to search, in place of --data itself.")
    ] = None,
    group_column: GroupColumn = None,
) -> None:
    """Let every example search the others, or a gallery, and print recall and MAP@R as JSON."""
    reading = with_groups(saved, reading, group_column)
    if saved.config.captions and not gallery:
        predictor = make_predictor(saved)
        column = label_column or saved.config.label_column
        target = caption_target(column, "--label-column", is_needed=False)
        rows = choose_split(read_source(data, IMAGES, reading, target), "test", data)
        if any(captions_of(row, column) for row in rows):
            examples = read_captioned(modality_of(saved), rows, column, reading).labelled()
            examples = examples.take(not_trained_on(saved, examples.digests()))
            recalls = caption_recalls(
                examples,
                predictor.embed_examples(examples),
                lambda texts: torch.from_numpy(predictor.embed_text(texts)),
            )
            return print_metrics(recalls)
    opened = make_searcher(saved, make_predictor(saved), reading, label_column=label_column)
    examples = opened.reader.read(data)
    examples = examples.take(not_trained_on(saved, examples.digests()))
    how = Refinement(centre, dba, qe, rerank)
    if gallery:
        return print_metrics(opened.evaluate(examples, data, gallery, how))
    examples = searchable(examples, data, opened.reader.modality.noun)
    reading.refuse_unused_options()
    print_metrics(
        evaluate_retrieval(opened.reader.modality, opened.model, opened.evaluator, examples, how)
    )


COMMANDS = embed_command(make_predictor), index_command(make_predictor), search, evaluate
