"""A trained classifier as a maker of embeddings."""

from typing import Any

from torch import Tensor, nn

from common.embedding.inference import EmbeddingPredictor, UnitLength
from common.methods.classifier.anomaly import AnomalyDetector
from common.methods.classifier.novelty import fitted_novelty, head_inputs
from common.modalities import modality_of
from common.models.exported import Exported


class Embedding(nn.Module):
    """Gives the features beneath the head, whitened within the classes where the model can."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: Tensor, **mask: Tensor) -> Tensor:
        model = self.model
        if isinstance(model, AnomalyDetector):
            return model.prototypes.embed(model.features(values, **mask))
        with head_inputs(model) as features:
            model(values, **mask)
        novelty = fitted_novelty(model)
        return novelty.embed(features[0]) if novelty else features[0]


def embedder(saved: Exported[Any]) -> EmbeddingPredictor:
    """Return what embeds examples by a classifier, at a length of 1."""
    predictor = EmbeddingPredictor(saved, modality_of(saved), has_unit_length=False)
    predictor.network = UnitLength(Embedding(saved.model))
    return predictor
