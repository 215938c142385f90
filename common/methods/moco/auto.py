"""What MoCo's `auto` preset chooses."""

import math
from collections.abc import Collection
from typing import Any

from common.data.reading import training_reading
from common.data.sources.rows_by_split import training_rows
from common.embedding.examples import class_target
from common.methods.moco.settings import ViewSettings
from common.models.pretrained import require
from common.settings.config import Choice
from common.vision import auto as vision
from common.vision.backbones import load_pretrained, size_of_run
from common.vision.data.files import IMAGES
from common.vision.settings import is_pretrained

LONGEST_QUEUE = 4096
ENOUGH_TO_CHECK, MOST_CHECKED = 200, 1000


def choose(config: ViewSettings, given: Collection[str]) -> Choice:
    """Look at the pictures, and pick the rows of the recipe's defaults that suit them."""
    if config.env:
        return Choice.small("a simulator's frames are no photographs")
    if "adapter" in given and not config.adapter:
        return Choice.small("there is to be no adapter")
    target = class_target(config.label_column, needs_classes=False)
    rows = training_rows(config, IMAGES, training_reading(config), target)
    images = vision.image_statistics([row.file for row in rows])
    fraction = min(0.15, MOST_CHECKED / images.count, max(0.05, ENOUGH_TO_CHECK / images.count))
    queue = min(LONGEST_QUEUE, math.ceil((1 - fraction) * images.count))  # no image twice
    settings: dict[str, Any] = {"adapter": True, "val_fraction": fraction, "queue_size": queue}
    if images.side < vision.SIZES[0]:  # a small crop of so few pixels shows nothing
        settings["min_crop"] = 0.7
    size = config.image_size or images.size(config.effort)
    if config.teacher:
        if "backbone" not in given:
            settings["backbone"] = config.defaults_for("a student of photographs")["backbone"]
            if is_pretrained(settings["backbone"]):
                require(lambda: load_pretrained(settings["backbone"], None))
        settings["image_size"] = size_of_run(config.teacher, "--teacher") or size
        student = settings.get("backbone", config.backbone)
        return Choice(settings, f"{student} learns what {config.teacher} sees in these images.")
    if small := vision.small_if_better(config, given, images):
        return small
    if "backbone" not in given:
        settings |= {"backbone": vision.default_backbone(config), "image_size": size}
    backbone = settings.get("backbone", config.backbone)
    return Choice(settings, f"{images.count:,} photographs train an adapter on {backbone}.")
