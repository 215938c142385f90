"""What the `auto` preset makes of a set of images: whether a pretrained backbone helps, and how."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from common.core.batches import evenly_spaced
from common.core.console import flag, notice
from common.data.files.listing import File, Unreadable
from common.data.stream.examples import sample_files
from common.data.tables.labels import Label
from common.models.pretrained import require
from common.settings.config import Choice
from common.settings.defaults import MANY_EXAMPLES, EffortSettings
from common.vision.backbones import load_pretrained, make_image_encoder, size_of_run
from common.vision.files import open_image
from common.vision.label_preserving import MAX_IMAGES, OFF, label_changing_views
from common.vision.settings import FrameSettings, ImageSettings, is_pretrained

DINOV2 = ("facebook/dinov2-small", "facebook/dinov2-base")
"""Backbones that take any of `SIZES`."""
PHOTOGRAPHS = "photographs"
"""The row of a recipe's defaults that has its backbone, and how its pictures are augmented."""
WITH_A_RIVAL = "photographs, where that gains"
"""The row of a recipe's defaults whose `second_backbone` is the rival of its usual one."""
LARGE_CLASS = 300
SIZES = (84, 112, 168, 224)
"""Whole numbers of the backbone's patches. Images of 32 pixels gain nothing beyond the first."""
ENLARGEMENT = 2.5
BUDGET = 3400
"""Forward passes at 224 pixels that a frozen backbone's views share: minutes on two cores."""
MAX_VIEWS = 4
MIN_FINE_TUNING_SIZE = 112
"""A backbone that learns gains from this size even on images of 32 pixels."""
MANY_IMAGES = 2000
"""From so many, a start that is fine-tuned afterwards gains too little from views."""
PATCH = 14
LONG_IMAGE = 0.6
NEARLY_SQUARE = 0.9
SMALLEST_SIDE = 24
IMAGES_LOOKED_AT = 48
MIN_TO_RIVAL = 1_000_000
OF_THE_SMALL_NETWORK = ("width", "init_from")
OF_A_LINEAR_PROBE = ("head", "pooling", "embedding_size")


@dataclass(frozen=True)
class ImageStatistics:
    """What a sample of the images is like."""

    count: int
    side: int
    longer_side: int
    """Medians."""
    are_drawings: bool
    aspect: float
    """The median of width over height."""

    def size(self, effort: str) -> int:
        """Return the size at which the backbone sees all that there is. `quick` has a budget."""
        if effort == "best":
            return SIZES[-1]
        useful = [size for size in SIZES if size <= ENLARGEMENT * self.longer_side]
        affordable = [size for size in useful if effort != "quick" or self.passes(size) >= 1]
        return max(affordable or useful[:2] or SIZES[:1])

    def passes(self, size: int) -> float:
        """How often the budget lets every image be encoded at this size."""
        return BUDGET / (self.count * (size / SIZES[-1]) ** 2)

    def views(self, size: int, effort: str) -> int:
        """Return how many augmented views of each image the effort allows."""
        if effort == "best":
            return MAX_VIEWS
        return int(np.clip(self.passes(size) - 1, 0, MAX_VIEWS))


def is_drawing(pixels: np.ndarray) -> bool:
    """Whether uint8 (height, width, 3) is ink on paper: grey, and nearly all dark or light."""
    grey = pixels.mean(axis=2)
    is_extreme = np.minimum(grey - grey.min(), grey.max() - grey) <= 0.2 * np.ptp(grey)
    return bool(np.ptp(pixels, axis=2).mean() < 2 and is_extreme.mean() > 0.8)


def image_statistics(files: Sequence[File]) -> ImageStatistics:
    """Measure a sample of the images."""
    sides = []
    drawings = []
    for file in sample_files(files, IMAGES_LOOKED_AT):
        with suppress(Unreadable):  # training reports it
            image = open_image(file.read(), SIZES[-1])
            sides.append([*sorted(image.size), image.width / image.height])
            drawings.append(
                is_drawing(np.asarray(image.resize((64, 64), Image.Resampling.NEAREST)))
            )
    shorter, longer, aspect = np.median(sides or [[0, 0, 1]], axis=0).tolist()
    are_drawings = 2 * sum(drawings) > len(drawings)
    return ImageStatistics(len(files), int(shorter), int(longer), are_drawings, aspect)


def default_backbone(config: EffortSettings) -> str:
    """Return the backbone that the recipe's table gives photographs."""
    return config.defaults_for(PHOTOGRAPHS)["backbone"]


def rival_of(config: EffortSettings) -> str | None:
    """Return the backbone that the recipe's table compares its usual one with."""
    if WITH_A_RIVAL not in config.defaults:
        return None
    return config.defaults_for(WITH_A_RIVAL)["second_backbone"]


def backbones_in_words(config: ImageSettings, settings: Mapping[str, Any]) -> str:
    """Name the backbone that `auto` has chosen or the user has given, and any second one."""
    names = (settings.get(name, getattr(config, name)) for name in ("backbone", "second_backbone"))
    return " and ".join(filter(None, names))


def may_gain_from_a_rival(images: ImageStatistics, classes: int) -> bool:
    """Whether a larger frozen backbone may beat fine-tuning the usual one.

    Fine-tuning wins on small pictures, which no backbone has been trained on, and on large classes.
    """
    return (
        images.side * images.longer_side >= SIZES[-1] ** 2 / 2
        and images.count < LARGE_CLASS * classes
    )


def small_if_better(config: Any, given: Collection[str], images: ImageStatistics) -> Choice | None:
    """Return the choice of `small` where it is asked for, or better."""
    if "backbone" in given:
        is_own = not is_pretrained(config.backbone)
        return Choice.small(f"--backbone is {config.backbone}") if is_own else None
    if named := [name for name in OF_THE_SMALL_NETWORK if name in given]:
        return Choice.small(f"{flag(named[0])} is given")
    backbone = default_backbone(config)
    if not getattr(config, "lora_rank", 0):
        if config.image_size and config.image_size < SIZES[0]:
            return Choice.small(f"--image-size {config.image_size} is too small for {backbone}")
        if not images.side:  # reading them says what is wrong
            return Choice.small("no file can be read as a picture")
        if images.side < SMALLEST_SIDE:
            return Choice.small(f"images of {images.side} pixels are too small for {backbone}")
        if images.are_drawings:
            return Choice.small("these are drawings, which a backbone for photographs sees poorly")
    require(lambda: load_pretrained(backbone, SIZES[0] if backbone in DINOV2 else None))
    return None


def frozen_backbone(
    config: FrameSettings, given: Collection[str], images: ImageStatistics
) -> dict[str, Any]:
    """Return the settings of a frozen backbone, with as many views as the effort allows."""
    settings = config.defaults_for(PHOTOGRAPHS)
    size = config.image_size or size_of_run(config.backbone) or SIZES[-1]
    if "backbone" not in given:
        size = config.image_size or images.size(config.effort)
        settings["image_size"] = size
    else:
        del settings["backbone"]
    if images.side < SIZES[0]:  # a small crop of so few pixels shows nothing
        settings["min_crop"] = 0.7
    return settings | {"views": images.views(size, config.effort)}


def one_shot_views(
    config: EffortSettings, settings: Mapping[str, Any], images: ImageStatistics
) -> dict[str, Any]:
    """Return what changes in a frozen backbone's settings for one picture of each class."""
    changes = config.defaults_for("one photograph of each class") | {"views": 2 * settings["views"]}
    if images.side < SIZES[0]:
        return changes | {"min_crop": settings["min_crop"], "image_fit": "whole"}
    # The views are close-ups, so a new picture's centre crop is more like them than the whole
    # picture is (Touvron et al. 2019). Of a long picture, that crop would lose too much.
    is_square = min(images.aspect, 1 / images.aspect) >= NEARLY_SQUARE
    return changes | {"image_fit": "backbone" if is_square else "whole"}


def views_in_words(
    config: FrameSettings, given: Collection[str], settings: Mapping[str, Any]
) -> str:
    """End the sentence on a frozen backbone."""
    views = config.views if "views" in given else settings["views"]
    return f", from {views} more view{'s' * (views > 1)} of each." if views else "."


def fine_tuned_backbone(
    config: FrameSettings, given: Collection[str], images: ImageStatistics
) -> dict[str, Any]:
    """Return the settings of a backbone that learns. Long images get a frame of their own shape."""
    settings = frozen_backbone(config, given, images) | config.defaults_for(MANY_EXAMPLES)
    if images.count >= MANY_IMAGES:
        settings["views"] = 0
    if {"backbone", "image_size", "image_width"} & set(given):
        return settings
    side = max(MIN_FINE_TUNING_SIZE, settings["image_size"])
    if (ratio := min(images.aspect, 1 / images.aspect)) > LONG_IMAGE:
        return settings | {"image_size": side}
    if config.effort != "best":  # enlarging adds no detail, and training pays for it many times
        side = min(side, max(MIN_FINE_TUNING_SIZE, PATCH * (images.longer_side // PATCH)))
    short = PATCH * max(2, round(side * ratio / PATCH))
    height, width = (side, short) if images.aspect < 1 else (short, side)
    return settings | {"image_size": height, "image_width": width}


def without_features_kept(
    config: FrameSettings, given: Collection[str], images: ImageStatistics
) -> Choice:
    """Return a frozen backbone that sees each batch as it comes, beneath a head that learns."""
    settings = frozen_backbone(config, given, replace(images, count=1)) | {"views": 0}
    settings = {name: value for name, value in settings.items() if name not in OF_A_LINEAR_PROBE}
    backbone = settings.get("backbone", config.backbone)
    return Choice(settings, f"{images.count:,} photographs train a head on the frozen {backbone}.")


def with_label_preserving_views(
    choice: Choice,
    config: FrameSettings,
    given: Collection[str],
    files: Sequence[File],
    labels: Sequence[Label],
) -> Choice:
    """Turn off the augmentations of `auto`'s choice that the labels are not seen to survive."""
    chosen = {name: value for name, value in choice.settings.items() if name not in given}
    draft = config.model_copy(update=chosen)
    views = {n: getattr(draft, n) for n in OFF if n not in given and getattr(draft, n) != OFF[n]}
    if not is_pretrained(draft.backbone):  # whose features are not there to ask yet
        views = {name: views[name] for name in views.keys() & {"jitter"}}
    if not views or (draft.mode == "probe" and not draft.views):
        return choice
    encoder = None
    if is_pretrained(draft.backbone):
        # Where `auto` has taken a dearer backbone, the usual one answers this sooner.
        is_dearer = "backbone" not in given and draft.backbone == rival_of(config)
        backbone = default_backbone(config) if is_dearer else draft.backbone
        size = SIZES[0] if backbone in DINOV2 else draft.image_size
        judge = {"backbone": backbone, "second_backbone": None, "image_size": size}
        encoder = make_image_encoder(draft.model_copy(update=judge | {"image_width": None}))
    if config.stream:  # of which only a few blocks are fetched
        near = set(map(id, sample_files(files, MAX_IMAGES)))
        labels = [
            label if id(file) in near else {} for file, label in zip(files, labels, strict=True)
        ]
    if not (harmful := label_changing_views(views, files, labels, encoder, not config.stream)):
        return choice
    flags = " ".join(f"{flag(name)} {OFF[name]:g}" for name in harmful)
    remark = f" The labels are not seen to survive such changes, so: {flags}."
    reason = choice.reason + remark if any(labels) else choice.reason
    return Choice({**choice.settings, **{name: OFF[name] for name in harmful}}, reason)


def advise_pretrained(sample: np.ndarray, count: int) -> None:
    """Say so if these images may be photographs, and are too few to rival a backbone."""
    drawings = sum(map(is_drawing, sample[evenly_spaced(len(sample), IMAGES_LOOKED_AT)]))
    has_colour = np.ptp(sample, axis=3).mean() >= 2
    if count < MIN_TO_RIVAL and has_colour and 2 * drawings < min(len(sample), IMAGES_LOOKED_AT):
        notice(
            f"If these are photographs, a pretrained backbone will serve better than one that "
            f"learns from {count:,} of them alone. Start from one with --backbone {DINOV2[0]}."
        )
