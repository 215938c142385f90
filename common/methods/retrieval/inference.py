"""A trained embedding in use: its predictor, its export and its commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from common.core.evaluation import print_metrics
from common.core.outputs import Outputs
from common.data.reading import Reading
from common.embedding.commands import (
    ClassColumn,
    GroupColumn,
    ImageSource,
    embed_command,
    index_command,
    with_groups,
)
from common.embedding.inference import EmbeddingPredictor
from common.methods.retrieval.search import Refinement, Searcher, evaluate_retrieval, searchable
from common.modalities import modality_of
from common.models.exported import Exported
from common.models.portable import Portable
from common.models.trained_on import not_trained_on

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


def make_searcher(saved: Exported[Any], reading: Reading, column: str | None = None) -> Searcher:
    """Return what searches with a trained run. `column` names the classes of new data."""
    predictor = make_predictor(saved)
    reader = predictor.reader(reading, column)
    return Searcher(predictor.model, saved.digest, reader, predictor.evaluator)


def search(
    saved: Exported[Any],
    reading: Reading,
    outputs: Outputs,
    gallery: Annotated[
        list[str],
        Option(help="The images to search, their index, or their .npz. It may be repeated."),
    ],
    query: Annotated[
        list[str], Option(help="An image, several, or their .npz. It may be repeated.")
    ],
    output: Annotated[Path, Option(help="A .csv file.")],
    top: Annotated[int, Option(min=1, help="Hits for each query.")] = 10,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
    rerank: Rerank = False,
    sheet: Annotated[Path | None, Option(help="A .png file to show the hits in.")] = None,
) -> None:
    """Find each query's nearest images in a gallery."""
    output = outputs.file(output, ".csv")
    sheet = sheet and outputs.file(sheet, ".png", "--sheet")
    refinement = Refinement(centre, dba, qe, rerank)
    make_searcher(saved, reading).search(gallery, query, top, refinement, outputs, output, sheet)


def evaluate(
    saved: Exported[Any],
    reading: Reading,
    data: ImageSource,
    label_column: ClassColumn = None,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
    rerank: Rerank = False,
    gallery: Annotated[
        list[str] | None, Option(help="Images or an index to search, in place of --data itself.")
    ] = None,
    group_column: GroupColumn = None,
) -> None:
    """Let every image search the others, or a gallery, and print recall and MAP@R as JSON."""
    reading = with_groups(saved, reading, group_column)
    opened = make_searcher(saved, reading, label_column)
    images = opened.reader.read(data)
    images = images.take(not_trained_on(saved, images.digests()))
    how = Refinement(centre, dba, qe, rerank)
    if gallery:
        return print_metrics(opened.evaluate(images, data, gallery, how))
    images = searchable(images, data, opened.reader.modality.noun)
    reading.refuse_unused_options()
    print_metrics(
        evaluate_retrieval(opened.reader.modality, opened.model, opened.evaluator, images, how)
    )


COMMANDS = embed_command(make_predictor), index_command(make_predictor), search, evaluate
