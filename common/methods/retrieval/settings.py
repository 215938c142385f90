"""Retrieval's settings, and what `auto` chooses for them."""

from collections.abc import Collection, Sequence
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from common.core.console import flag
from common.data.files.listing import File
from common.data.reading import training_reading
from common.data.sources.rows_by_split import row_names, training_rows
from common.embedding.examples import class_target
from common.encoding.freezing import Mode
from common.methods.retrieval.model import Pooling
from common.settings.config import Choice, Config
from common.settings.defaults import MANY_EXAMPLES
from common.settings.files import make_config
from common.settings.sections import INHERITED
from common.vision import auto as vision
from common.vision.files import IMAGES
from common.vision.label_preserving import OFF
from common.vision.settings import FrameSettings

# The settings that retrieval's data and its `auto` preset read.


class EmbeddingSettings(FrameSettings):
    title = "Embedding"
    usual_groups = ("camera", "cam", *Config.usual_groups)

    embedding_size: Annotated[PositiveInt, INHERITED] = 128
    """The length of an embedding."""
    attention: Annotated[bool, INHERITED] = False
    """Put a self-attention block before the pooling."""
    pooling: Annotated[Pooling, INHERITED] = "backbone"
    """`backbone` forgets where things are, `flatten` keeps it, `layers` whitens several layers."""
    per_class: int = Field(4, ge=2)
    """Images of each class in a batch."""

    @property
    def sweep_name(self) -> str:
        return f"{self.recipe}-pretrained" if self.pretrained_part else self.recipe

    @property
    def mode(self) -> Mode:
        if self.pooling != "layers":
            return "gradient"
        return "finetune" if self.trains_backbone else "probe"

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.batch_size < 4:
            raise ValueError("--batch-size must be at least 4: two images of two classes")
        if self.attention and self.pooling == "layers":
            raise ValueError("Give either --attention or --pooling layers")
        return self


# What the retrieval recipe's `auto` preset chooses.

SHAPE_THE_HEAD = ("pooling", "attention", "init_from")


def choose(config: EmbeddingSettings, given: Collection[str]) -> Choice:
    """Look at the pictures, and pick the rows of the recipe's defaults that suit them."""
    target = class_target(config.label_column, needs_classes=True)
    reading = training_reading(config)
    rows = training_rows(config, IMAGES, reading, target)
    files = [row.file for row in rows]
    labels = [{name: 1.0} if name else {} for name in row_names(rows, config.label_column, reading)]
    return vision.with_label_preserving_views(
        _model(config, given, files), config, given, files, labels
    )


def _model(config: EmbeddingSettings, given: Collection[str], files: Sequence[File]) -> Choice:
    if "init_from" in given and config.pooling == "layers":
        views = {
            name: value
            for name, value in config.defaults_for(vision.PHOTOGRAPHS).items()
            if name in OFF
        }
        return Choice({"freeze_backbone": True, **views}, "the network of --init-from.")
    named = [name for name in SHAPE_THE_HEAD if name in given]
    if named and config.pooling != "layers":
        return Choice.small(f"{flag(named[0])} is given")
    images = vision.image_statistics(files)
    if small := vision.small_if_better(config, given, images):
        return small
    if config.reads_only_batches:
        return vision.without_features_kept(config, given, images)
    settings = vision.frozen_backbone(config, given, images)
    backbone = settings.get("backbone", config.backbone)
    reason = f"{images.count:,} photographs get several layers of {backbone}, whitened by class"
    if not config.fine_tunes(given, images.count):
        return Choice(settings, reason + vision.views_in_words(config, given, settings))
    settings |= vision.fine_tuned_backbone(config, given, images)
    chosen = {name: value for name, value in settings.items() if name not in given}
    draft = make_config(type(config), config.given_values, chosen=chosen)  # for its batch size
    steps = draft.default_steps(MANY_EXAMPLES, images.count)
    settings |= config.fine_tuning_schedule(steps)
    return Choice(settings, f"{reason}. It is then fine-tuned while that gains.")
