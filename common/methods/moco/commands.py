"""MoCo's commands: `embed`, `index` and `evaluate`."""

from functools import partial
from typing import Annotated, Any

from typer import Option

from common.core.errors import UserError
from common.core.evaluation import print_metrics
from common.data.reading import Reading
from common.data.splits.holding_out import hold_out
from common.methods.moco.evaluation import KNN, LINEAR, known_images, probe
from common.methods.moco.predictor import make_predictor
from common.models.exported import Exported
from common.vision.build import make_image_reader
from common.vision.commands import ClassColumn, ImageSource, embed_command
from common.vision.embedding import embed_images
from common.vision.gallery.command import index_command


def evaluate(
    saved: Exported[Any],
    reading: Reading,
    data: ImageSource,
    known: Annotated[
        str | None, Option(help="Labelled images to classify from. By default, half of --data.")
    ] = None,
    label_column: ClassColumn = None,
) -> None:
    """Print the features' spread and, with classes, kNN and linear accuracy as JSON."""
    encoder = saved.model
    reader = make_image_reader(saved.config, encoder, reading).for_other_data(label_column)
    train = images = reader.read(data)
    if known:
        train = reader.read(known, "train")
        if not set(train.classes) & set(images.classes):
            raise UserError(f"--known {known} shares no class with {data}. Give images that do.")
    elif len(images.classes) > 1:
        first_half, second_half = hold_out(images.labels, 0.5, saved.config.seed)
        train, images = images.take(first_half), images.take(second_half)
    reading.refuse_unused_options()
    embed = partial(embed_images, encoder, evaluator=saved.evaluator)
    print_metrics(probe(KNN | LINEAR, known_images(train), embed, images))


COMMANDS = embed_command(make_predictor), index_command(make_predictor), evaluate
