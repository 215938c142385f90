"""The parts that the image settings describe: the backbone, the augmentation and the reader."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from common.core.errors import UserError, first_line
from common.models import pretrained
from common.vision.augmentation import Augmentation
from common.vision.backbones import built_in, load_pretrained, remade
from common.vision.encoders import ImageEncoder
from common.vision.settings import BUILT_IN, FrameSettings, ImageSettings


def make_image_encoder(
    config: ImageSettings, assets: Mapping[str, Any] | None = None
) -> ImageEncoder:
    """Make the backbone. With an export's `assets` nothing is downloaded, and it has no weights."""
    encoder = _backbone(config, assets)
    width = config.image_width if isinstance(config, FrameSettings) else None
    encoder.frame(encoder.framing.fitted(config.image_fit, width))
    if width:
        try:
            encoder.measure()
        except (RuntimeError, ValueError, AssertionError) as error:
            raise UserError(
                f"--backbone {config.backbone} cannot take --image-width {width}: "
                f"{first_line(error)}. Leave that out."
            ) from None
    return encoder


def _backbone(config: ImageSettings, assets: Mapping[str, Any] | None) -> ImageEncoder:
    if described := assets and assets.get("backbone"):
        return remade(described, config.image_size)
    if config.backbone in BUILT_IN:
        return remade(built_in(config.backbone, config.image_size, config.width), None)
    encoder = load_pretrained(config.backbone, config.image_size, config.follow_processor)
    if config.keep_statistics:
        pretrained.freeze_statistics(encoder)
    return encoder


def make_augmentation(config: ImageSettings, size: int) -> Augmentation:
    augment = Augmentation(
        size,
        min_crop=config.min_crop,
        flip=config.flip,
        warp=config.warp,
        jitter=config.jitter,
        greyscale=config.greyscale,
        blur=config.blur,
    )
    if isinstance(config, FrameSettings):
        return replace(augment, width=config.image_width, erase=config.erase)
    return augment
