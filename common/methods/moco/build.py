"""The encoder that MoCo's settings describe."""

from collections.abc import Mapping
from typing import Any

from common.methods.moco.settings import ViewSettings
from common.models.pretrained import freeze
from common.vision.adapted import PROJECTED, AdaptedEncoder
from common.vision.build import make_image_encoder


def make_encoder(config: ViewSettings, assets: Mapping[str, Any] | None = None) -> Any:
    """Make the backbone, with any adapter. An export's `assets` describe both."""
    encoder = make_image_encoder(config, assets)
    if assets or not config.adapter:
        return encoder
    if config.teacher:
        return AdaptedEncoder(encoder, PROJECTED)
    freeze(encoder)
    return AdaptedEncoder(encoder, config.embedding_size)
