"""MoCo's settings, and what `auto` chooses for them."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from common.data.reading import training_reading
from common.data.sources.rows_by_split import row_names, training_rows
from common.distributed.actors import ActorConfig
from common.embedding.examples import class_target
from common.models.pretrained import require
from common.settings.config import Choice
from common.settings.defaults import EffortSettings
from common.settings.sections import INHERITED
from common.vision import auto as vision
from common.vision.backbones import load_pretrained, size_of_run
from common.vision.comparison import choose_backbones
from common.vision.files import IMAGES
from common.vision.settings import ImageSettings, is_pretrained

# The settings that say where MoCo's views come from.


class ViewSettings(ImageSettings, ActorConfig, EffortSettings):
    title = "Views"
    sources = ("data", "env")
    learns_labels = False

    env: str | None = None
    """A Gymnasium environment to take frames from, instead of --data: ID, or MODULE:ID."""
    env_options: str = "{}"
    """Arguments for the environment, as a JSON object."""
    frame_skip: PositiveInt = 4
    """Actions from one example to the next."""
    time_gap: int = Field(0, ge=0)
    """Actions from a query's frame to its key's. With --env, by default 1."""
    policy: str | None = None
    """MODULE:FUNCTION, from an observation to an action, in place of random actions."""
    walk_length: PositiveInt = 128
    """Frames in one walk, which starts from a reset."""
    view_scale: float = Field(0.75, ge=0.5, le=1)
    """A view's side as a fraction of --image-size. Crops are small anyway, and this is faster."""
    adapter: Annotated[bool, INHERITED] = False
    """Put an adapter on several layers of the backbone. Without a teacher, it alone learns."""
    teacher: str | None = None
    """Distil this run's encoder, or this pretrained model, into --backbone."""
    embedding_size: PositiveInt = 128
    """The length of a query or key."""
    temperature: float = Field(0.1, gt=0)
    """Similarities are divided by this."""
    best_by_probe: bool = True
    """Where states or classes are known, they choose the exported weights, and not the loss."""

    @property
    def mode(self) -> Literal["contrast", "adapter", "student"]:
        """What learns: the whole encoder, an adapter on a frozen one, or a teacher's student."""
        if self.teacher:
            return "student"
        return "adapter" if self.adapter else "contrast"

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.env and self.data:
            raise ValueError("Give either --data or --env")
        if self.env and self.adapter:
            raise ValueError("--adapter and --teacher are for images. Give --data, and not --env")
        if (self.policy or self.time_gap) and not self.env:
            raise ValueError("--policy and --time-gap need an --env")
        if self.teacher and not self.adapter:
            raise ValueError("--teacher needs --adapter, by which the student answers it")
        if self.adapter and not (self.teacher or self.pretrained_part):
            raise ValueError("--adapter needs a pretrained --backbone, or a --teacher")
        with suppress(ValueError):
            if isinstance(json.loads(self.env_options), dict):
                return self
        raise ValueError("--env-options must be a JSON object, such as '{\"size\": 8}'")


# What MoCo's `auto` preset chooses.

LONGEST_QUEUE = 4096
ENOUGH_TO_CHECK = 200
MAX_CHECKED = 1000
ENCODINGS = 3
"""About how often an adapter's backbone encodes each picture, with its views."""


def choose(config: ViewSettings, given: Collection[str]) -> Choice:
    """Look at the pictures, and pick the rows of the recipe's defaults that suit them."""
    if config.env:
        return Choice.small("a simulator's frames are no photographs")
    if "adapter" in given and not config.adapter:
        return Choice.small("there is to be no adapter")
    target = class_target(config.label_column, needs_classes=False)
    rows = training_rows(config, IMAGES, training_reading(config), target)
    images = vision.image_statistics([row.file for row in rows])
    fraction = min(0.15, MAX_CHECKED / images.count, max(0.05, ENOUGH_TO_CHECK / images.count))
    queue = min(LONGEST_QUEUE, math.ceil((1 - fraction) * images.count))  # no image twice
    settings: dict[str, Any] = {"val_fraction": fraction, "queue_size": queue}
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
    settings["adapter"] = config.defaults_for(vision.PHOTOGRAPHS)["adapter"]
    remark = ""
    if settings["adapter"]:  # any classes tell which frozen backbone finds the better neighbours
        names = row_names(rows, config.label_column, training_reading(config))
        labels = [{name: 1.0} if name else {} for name in names]
        encoded = replace(images, count=ENCODINGS * images.count)
        backbones = choose_backbones(config, given, encoded, [row.file for row in rows], labels)
        settings |= {name: value for name, value in backbones.settings.items() if name != "views"}
        remark = backbones.remark
    backbone = vision.backbones_in_words(config, settings)
    learner = f"an adapter on {backbone}" if settings["adapter"] else backbone
    return Choice(settings, f"{images.count:,} photographs train {learner}.{remark}")
