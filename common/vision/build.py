"""The parts that the image settings describe: the backbone, the augmentation and the reader."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from common.core.errors import UserError, first_line
from common.data.reading import Reading
from common.models import pretrained
from common.models.lora import add_adapters
from common.vision.augmentation import Augmentation
from common.vision.backbones import built_in, load_pretrained, remade
from common.vision.data.images import ImageReader
from common.vision.encoders import ImageEncoder
from common.vision.settings import BUILT_IN, FreezingSettings, ImageSettings


def make_image_encoder(
    config: ImageSettings, assets: Mapping[str, Any] | None = None
) -> ImageEncoder:
    """Make the backbone. With an export's `assets` nothing is downloaded, and it has no weights."""
    encoder = _backbone(config, assets)
    width = config.image_width if isinstance(config, FreezingSettings) else None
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
    if isinstance(config, FreezingSettings):
        return replace(augment, width=config.image_width, erase=config.erase)
    return augment


def make_image_reader(
    config: ImageSettings, encoder: ImageEncoder, reading: Reading
) -> ImageReader:
    return ImageReader(encoder.framing, reading, config.label_column)


def frozen_prefixes(config: FreezingSettings) -> tuple[str, ...]:
    """Return the name prefixes of the frozen weights, in a model that has an `encoder`."""
    return () if config.trains_backbone else ("encoder.",)


def freeze_backbone(config: FreezingSettings, encoder: nn.Module) -> None:
    """Freeze the backbone if that is asked for, apart from any adapters and last blocks."""
    if config.lora_rank and not config.pretrained_part:
        raise UserError("--lora-rank needs a pretrained encoder. Name one, or leave it out.")
    if config.freeze_backbone or config.lora_rank or config.tune_blocks:
        pretrained.freeze(encoder)
    if config.lora_rank:
        add_adapters(encoder, config.lora_rank)
    if config.tune_blocks:
        for block in (pretrained.blocks_of(encoder) or [encoder])[-config.tune_blocks :]:
            block.requires_grad_(True)


def omitted_weights(config: FreezingSettings, model: nn.Module) -> tuple[str, ...]:
    """Return `Task.frozen`: the pretrained weights of the model's `encoder` that never change."""
    is_frozen = config.freeze_backbone or config.lora_rank or config.tune_blocks
    if not (is_frozen and config.pretrained_part):
        return ()
    return pretrained.frozen_names(model, ("encoder.",))
