"""A trained encoder in use: its predictor, its export and its commands."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from common.core.errors import UserError
from common.core.evaluation import print_metrics
from common.data.reading import Reading
from common.data.splits.holding_out import hold_out
from common.embedding.commands import ClassColumn, DataSource, embed_command, index_command
from common.embedding.inference import EmbeddingPredictor
from common.methods.moco.evaluation import KNN, LINEAR, known_images, probe
from common.modalities import modality_of
from common.models.exported import Exported
from common.models.portable import Portable
from common.vision.adapted import ADAPTED
from common.vision.modality import ImageModality

# A trained encoder, ready for use or for export. It gives the features from before the head.


def backbone_of(saved: Exported[Any]) -> Any:
    """Make a trained run's backbone again, without its adapter. The weights are still to load."""
    return _modality_of(saved).encoder


def _modality_of(saved: Exported[Any]) -> ImageModality:
    return saved.once(_without_adapter)


def _without_adapter(saved: Exported[Any]) -> ImageModality:
    assets = dict(saved.assets)
    if saved.config.adapter:
        assets["backbone"] = assets["backbone"][ADAPTED]
    return modality_of(replace(saved, assets=assets))


def make_predictor(saved: Exported[Any]) -> EmbeddingPredictor:
    """Return the predictor. It gives the features from before any head."""
    return EmbeddingPredictor(saved, _modality_of(saved), has_unit_length=False)


def portable(saved: Exported[Any], reading: Reading) -> Portable:
    """Describe a trained encoder for `lockstep export`."""
    return make_predictor(saved).portable(reading)


# MoCo's commands: `embed`, `index` and `evaluate`.


def evaluate(
    saved: Exported[Any],
    reading: Reading,
    data: DataSource,
    known: Annotated[
        str | None, Option(help="Labelled images to classify from. By default, half of --data.")
    ] = None,
    label_column: ClassColumn = None,
) -> None:
    """Print the features' spread and, with classes, kNN and linear accuracy as JSON."""
    predictor = make_predictor(saved)
    reader = predictor.reader(reading, label_column)
    train = images = reader.read(data)
    if known:
        train = reader.read(known, "train")
        if not set(train.classes) & set(images.classes):
            raise UserError(f"--known {known} shares no class with {data}. Give images that do.")
    elif len(images.classes) > 1:
        first_half, second_half = hold_out(images.labels, 0.5, saved.config.seed)
        train = images.take(first_half)
        images = images.take(second_half)
    reading.refuse_unused_options()
    known_examples = known_images(train)
    embed = predictor.embed_examples
    print_metrics(probe(KNN | LINEAR, predictor.modality, known_examples, embed, images))


COMMANDS = embed_command(make_predictor), index_command(make_predictor), evaluate
