"""What the retrieval recipe's `auto` preset chooses."""

from collections.abc import Collection

from common.data.reading import training_reading
from common.data.sources.rows_by_split import choose_split, read_source
from common.methods.retrieval.settings import EmbeddingSettings
from common.settings.config import Choice
from common.settings.sections import flag
from common.vision import auto as vision
from common.vision.data.files import IMAGES
from common.vision.data.images import class_target

SHAPE_THE_HEAD = ("pooling", "attention", "init_from")


def choose(config: EmbeddingSettings, given: Collection[str]) -> Choice:
    assert config.data
    if "init_from" in given and config.pooling == "layers":
        return Choice({"freeze_backbone": True, **vision.VIEWS}, "the network of --init-from.")
    own = [name for name in SHAPE_THE_HEAD if name in given]
    if own and config.pooling != "layers":
        return Choice.small(f"{flag(own[0])} is given")
    target = class_target(config.label_column, needs_classes=True)
    splits = read_source(config.data, IMAGES, training_reading(config), target)
    images = vision.image_statistics(
        [row.file for row in choose_split(splits, "train", config.data)]
    )
    if small := vision.small_if_better(config, given, images):
        return small
    if config.stream:
        return vision.without_features_kept(config, given, images)
    settings = vision.frozen_backbone(config, given, images)
    backbone = settings.get("backbone", config.backbone)
    return Choice(
        settings | {"pooling": "layers", "embedding_size": 512},
        f"{images.count:,} photographs get several layers of {backbone}, "
        f"whitened within their classes, from {settings['views']} more views of each.",
    )
