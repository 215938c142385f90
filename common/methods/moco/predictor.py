"""A trained encoder, ready for use or for export. It gives the features from before the head."""

from dataclasses import replace
from typing import Any

from common.data.reading import Reading
from common.embedding.predictor import EmbeddingPredictor
from common.modalities import modality_of
from common.models.exported import Exported
from common.models.portable import Portable
from common.vision.adapted import ADAPTED
from common.vision.modality import ImageModality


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
    return EmbeddingPredictor(saved, _modality_of(saved), has_unit_length=False)


def portable(saved: Exported[Any], reading: Reading) -> Portable:
    return make_predictor(saved).portable(reading)
