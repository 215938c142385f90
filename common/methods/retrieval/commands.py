"""Retrieval's commands: `embed`, `index`, `search` and `evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from common.core.console import notice
from common.core.errors import UserError
from common.core.evaluation import print_metrics
from common.core.storage import expand_home
from common.data.reading import Reading
from common.methods.retrieval.approximate import ApproximateSearch
from common.methods.retrieval.index import editing, is_index
from common.methods.retrieval.predictor import make_predictor
from common.methods.retrieval.search import Refinement, Searcher, evaluate_retrieval, searchable
from common.models.exported import Exported
from common.models.trained_on import not_trained_on
from common.vision.commands import ClassColumn, ImageSource, embed_command

Centre = Annotated[bool, Option("--centre", "--center", help="Subtract the gallery's mean.")]
Dba = Annotated[int, Option(min=0, help="Mix each gallery vector with this many neighbours.")]
Qe = Annotated[int, Option(min=0, help="Average each query with this many hits, and ask again.")]
Rerank = Annotated[bool, Option("--rerank", help="Rank by shared reciprocal neighbours too.")]
GroupColumn = Annotated[
    str | None,
    Option(help="The column of the camera or source. By default the run's, or a usual one."),
]


def _read_groups(saved: Exported[Any], reading: Reading, column: str | None) -> None:
    """Read each image's group: in the named column, else in the run's, else in a usual one."""
    reading.options = replace(reading.options, group_column=column or saved.config.group_column)
    reading.usual_groups = saved.config.usual_groups
    if not column:
        reading.inherited.add("group_column")


def make_searcher(saved: Exported[Any], reading: Reading, column: str | None = None) -> Searcher:
    predictor = make_predictor(saved)
    reader = predictor.reader(reading, column)
    return Searcher(predictor.model, saved.digest, reader, predictor.evaluator)


def index(
    saved: Exported[Any],
    reading: Reading,
    output: Annotated[Path, Option(help="The index: a folder, which is made if it is not there.")],
    data: Annotated[list[str] | None, Option(help="Images to add. It may be repeated.")] = None,
    remove: Annotated[
        list[str] | None,
        Option(help="A name, folder, class or pattern to remove. It may be repeated."),
    ] = None,
    approximate: Annotated[
        bool | None, Option("--approximate/--exact", help="How the index is searched from now on.")
    ] = None,
    group_column: GroupColumn = None,
) -> None:
    """Make an index of a gallery, add to it or remove from it. Only new images are embedded."""
    if not (data or is_index(output)):
        raise UserError(
            f"{output} is not an index yet. Give the images to start it with as --data."
        )
    _read_groups(saved, reading, group_column)
    predictor = make_predictor(saved)
    reader = predictor.reader(reading)
    sources = {str(Path(source)): reader.read_all(source) for source in data or ()}
    reading.refuse_unused_options()
    with editing(expand_home(output), saved.digest) as gallery:
        news = [f"Removed {gallery.remove(pattern):,} for {pattern}." for pattern in remove or ()]
        for source, images in sources.items():
            changed, embedded = gallery.add(images, source, predictor.embed_images)
            news.append(f"Added or updated {changed:,} of {source}, and embedded {embedded:,}.")
        stays_approximate = gallery.approximate is not None and approximate is None
        gallery.approximate = None
        if gallery and (approximate or stays_approximate):
            gallery.approximate, recall = ApproximateSearch.build(gallery.vectors)
            news.append(
                f"Approximate search has a recall of {recall:.3f} among the exact best ten."
            )
    notice("\n".join([*news, f"{output} holds {len(gallery):,} images."]))


def search(
    saved: Exported[Any],
    reading: Reading,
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
    searcher = make_searcher(saved, reading)
    searcher.search(gallery, query, top, Refinement(centre, dba, qe, rerank), output, sheet)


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
    _read_groups(saved, reading, group_column)
    opened = make_searcher(saved, reading, label_column)
    images = opened.reader.read(data)
    images = images.take(not_trained_on(saved.folder, images.digests()))
    how = Refinement(centre, dba, qe, rerank)
    if gallery:
        return print_metrics(opened.evaluate(images, data, gallery, how))
    images = searchable(images, data)
    reading.refuse_unused_options()
    print_metrics(evaluate_retrieval(opened.model, opened.evaluator, images, how))


COMMANDS = embed_command(make_predictor), index, search, evaluate
