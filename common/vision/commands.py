"""The `embed` command, which the recipes that give an image encoder share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from common.core.outputs import Outputs
from common.data.reading import Reading
from common.models.exported import Exported
from common.vision.embedding import embed_sources, write_embeddings
from common.vision.predictor import EmbeddingPredictor

ImageSource = Annotated[str, Option(help="An image, or a folder or zip of them, as for training.")]
ClassColumn = Annotated[str | None, Option(help="The column that names the class.")]


def embed_command(
    make_predictor: Callable[[Exported[Any]], EmbeddingPredictor],
) -> Callable[..., None]:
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
        names, vectors = embed_sources(predictor.network, reader, data, predictor.evaluator)
        write_embeddings(outputs, output, names, vectors, saved.digest)

    return embed
