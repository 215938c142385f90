"""A trained encoder, ready for use or for export. It gives the features from before the head."""

from typing import Any

from common.data.reading import Reading
from common.models.exported import Exported
from common.models.portable import Portable
from common.vision.predictor import EmbeddingPredictor


def make_predictor(saved: Exported[Any]) -> EmbeddingPredictor:
    return EmbeddingPredictor(saved, saved.model.framing, has_unit_length=False)


def portable(saved: Exported[Any], reading: Reading) -> Portable:
    return make_predictor(saved).portable(reading)
