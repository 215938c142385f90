"""What the retrieval recipe's `auto` preset chooses."""

from collections.abc import Collection

from common.core.config import Choice, Config, flag
from common.data.loading import training_reading
from common.data.sources import choose_split, read_source
from common.data.targets import Target
from common.vision import auto as vision
from common.vision.files import IMAGES
from common.vision.settings import FreezingSettings

SHAPE_THE_HEAD = ("pooling", "attention", "init_from")


def choose_retrieval(config: FreezingSettings, given: Collection[str]) -> Choice:
    assert isinstance(config, Config) and config.data
    if "init_from" in given and getattr(config, "pooling", None) == "layers":
        return Choice({"freeze_backbone": True, **vision.VIEWS}, "the network of --init-from.")
    own = [name for name in SHAPE_THE_HEAD if name in given]
    if own and getattr(config, "pooling", None) != "layers":
        return Choice.small(f"{flag(own[0])} is given")
    target = Target(named=config.label_column, is_needed=True, holds_out_classes=True)
    splits = read_source(config.data, IMAGES, training_reading(config), target)
    look = vision.look_at([row.file for row in choose_split(splits, "train", config.data)])
    if small := vision.small_if_better(config, given, look):
        return small
    if config.stream:
        return vision.without_features_kept(config, given, look)
    settings = vision.frozen_backbone(config, given, look)
    backbone = settings.get("backbone", config.backbone)
    return Choice(
        settings | {"pooling": "layers", "embedding_size": 512},
        f"{look.count:,} photographs get several layers of {backbone}, "
        f"whitened within their classes, from {settings['views']} more views of each.",
    )
