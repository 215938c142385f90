"""The `index` command, which the recipes that give an image encoder share."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from torch.nn import functional as F
from typer import Option

from common.core.console import notice
from common.core.errors import UserError
from common.core.outputs import Outputs
from common.core.storage import expand_home
from common.data.reading import Reading
from common.models.exported import Exported
from common.vision.gallery.approximate import ApproximateSearch
from common.vision.gallery.index import editing, is_index
from common.vision.predictor import EmbeddingPredictor

GroupColumn = Annotated[
    str | None,
    Option(help="The column of the camera or source. By default the run's, or a usual one."),
]


def read_groups(saved: Exported[Any], reading: Reading, column: str | None) -> None:
    """Read each image's group: in the named column, else in the run's, else in a usual one."""
    reading.options = replace(reading.options, group_column=column or saved.config.group_column)
    reading.usual_groups = saved.config.usual_groups
    if not column:
        reading.inherited.add("group_column")


def index_command(
    make_predictor: Callable[[Exported[Any]], EmbeddingPredictor],
) -> Callable[..., None]:
    def index(
        saved: Exported[Any],
        reading: Reading,
        outputs: Outputs,
        output: Annotated[
            Path, Option(help="The index: a folder, which is made if it is not there.")
        ],
        data: Annotated[list[str] | None, Option(help="Images to add. It may be repeated.")] = None,
        remove: Annotated[
            list[str] | None,
            Option(help="A name, folder, class or pattern to remove. It may be repeated."),
        ] = None,
        approximate: Annotated[
            bool | None,
            Option("--approximate/--exact", help="How the index is searched from now on."),
        ] = None,
        group_column: GroupColumn = None,
    ) -> None:
        """Make an index of a gallery, add to it or remove from it. Only new images are embedded."""
        if not (data or is_index(output)):
            raise UserError(
                f"{output} is not an index yet. Give the images to start it with as --data."
            )
        read_groups(saved, reading, group_column)
        predictor = make_predictor(saved)
        reader = predictor.reader(reading)
        sources = {str(Path(source)): reader.read_all(source) for source in data or ()}
        reading.refuse_unused_options()
        with editing(expand_home(output), saved.digest, outputs.overwrite) as gallery:
            news = [
                f"Removed {gallery.remove(pattern):,} for {pattern}." for pattern in remove or ()
            ]
            for source, images in sources.items():
                changed, embedded = gallery.add(
                    images, source, lambda new: F.normalize(predictor.embed_images(new))
                )
                news.append(f"Added or updated {changed:,} of {source}, and embedded {embedded:,}.")
            stays_approximate = gallery.approximate is not None and approximate is None
            gallery.approximate = None
            if gallery and (approximate or stays_approximate):
                gallery.approximate, recall = ApproximateSearch.build(gallery.vectors)
                news.append(
                    f"Approximate search has a recall of {recall:.3f} among the exact best ten."
                )
        notice("\n".join([*news, f"{output} holds {len(gallery):,} images."]))

    return index
