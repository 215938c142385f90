"""A trained embedding, ready for use or for export."""

from typing import Any

from common.data.reading import Reading
from common.embedding.predictor import EmbeddingPredictor
from common.modalities import modality_of
from common.models.exported import Exported
from common.models.portable import Portable


def make_predictor(saved: Exported[Any]) -> EmbeddingPredictor:
    return EmbeddingPredictor(saved, modality_of(saved), has_unit_length=True)


def portable(saved: Exported[Any], reading: Reading) -> Portable:
    return make_predictor(saved).portable(reading)
