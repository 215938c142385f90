"""The commands `embed` and `index`, and the `.npz` files of embeddings."""

import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from typer import Option

from common.core.console import notice
from common.core.errors import UserError, first_line
from common.core.outputs import Outputs
from common.core.storage import expand_home
from common.data.reading import Reading
from common.data.sources.rows_by_split import each_source
from common.embedding.index import ApproximateSearch, editing, is_index
from common.embedding.inference import EmbeddingPredictor
from common.models.exported import Exported

ImageSource = Annotated[str, Option(help="An image, or a folder or zip of them, as for training.")]
ClassColumn = Annotated[str | None, Option(help="The column that names the class.")]
GroupColumn = Annotated[
    str | None,
    Option(help="The column of the camera or source. By default the run's, or a usual one."),
]


def embed_command(
    make_predictor: Callable[[Exported[Any]], EmbeddingPredictor],
) -> Callable[..., None]:
    """Return the command `embed` of a recipe with this predictor."""

    def embed(
        saved: Exported[Any],
        reading: Reading,
        outputs: Outputs,
        data: Annotated[
            list[str], Option(help="An image, or a folder or zip of them. It may be repeated.")
        ],
        output: Annotated[Path, Option(help="A .npz file.")],
    ) -> None:
        """Write each image's name and embedding."""
        output = outputs.file(output, ".npz")
        predictor = make_predictor(saved)
        reader = predictor.reader(reading)
        parts = [(reader.read_all(source), prefix) for source, prefix in each_source(data)]
        reading.refuse_unused_options()
        names = [prefix + name for items, prefix in parts for name in items.names]
        vectors = torch.cat([predictor.embed_examples(items) for items, _ in parts])
        write_embeddings(outputs, output, names, vectors, saved.digest)

    return embed


def with_groups(saved: Exported[Any], reading: Reading, column: str | None) -> Reading:
    """Read each image's group: in the named column, else in the run's, else in a usual one."""
    return replace(
        reading,
        options=replace(reading.options, group_column=column or saved.config.group_column),
        usual_groups=saved.config.usual_groups,
        inherited=reading.inherited if column else reading.inherited | {"group_column"},
    )


def index_command(
    make_predictor: Callable[[Exported[Any]], EmbeddingPredictor],
) -> Callable[..., None]:
    """Return the command `index` of a recipe with this predictor."""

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
        reading = with_groups(saved, reading, group_column)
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
                    images,
                    source,
                    lambda new: F.normalize(predictor.embed_examples(new)),
                    predictor.modality.thumbnail,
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


def write_embeddings(
    outputs: Outputs, path: Path, names: Sequence[str], embeddings: Tensor, model: str
) -> None:
    """Write an .npz. `model` names the weights, so that two models are never compared."""
    replaced = ", in place of the file that was there" if path.exists() else ""
    with outputs.writing(path) as partial, partial.open("wb") as file:
        np.savez(file, names=np.array(names), embeddings=embeddings.numpy(), model=model)
    notice(f"Wrote {len(names):,} embeddings of size {embeddings.shape[1]} to {path}{replaced}.")


def read_embeddings(path: Path, model: str, size: int) -> tuple[list[str], Tensor]:
    """Read the names and vectors of an .npz that this `model` has written."""
    remedy = "Write it with this run's `embed`."
    try:
        with np.load(path) as arrays:
            names = arrays["names"]
            vectors = arrays["embeddings"].astype(np.float32)
            maker = str(arrays.get("model", model))
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a file of embeddings ({first_line(error)}). {remedy}"
        ) from None
    if maker != model:
        raise UserError(f"{path} holds the embeddings of another model. {remedy}")
    if not names.size or vectors.shape != (*names.shape, size) or not np.isfinite(vectors).all():
        raise UserError(f"{path} must hold {size} finite numbers for each name. {remedy}")
    return [str(name) for name in names], torch.from_numpy(vectors)
