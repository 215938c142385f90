"""The frozen encoder that `auto` would start from, for commands that have no trained run."""

from torch import Tensor

from common.core.devices import default_device
from common.core.evaluation import Evaluator
from common.data.cache.features import FrozenFeatures
from common.data.examples import Labelled
from common.encoding.modality import Modality
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.model import Blend
from common.methods.classifier.parts import ModelParts
from common.methods.classifier.settings import InputSettings


class ProbeEncoder:
    """Encodes examples. For series it draws its filters from the `examples`."""

    def __init__(self, config: InputSettings, modality: Modality, examples: Labelled) -> None:
        self.config, self.modality = config, modality
        parts = ModelParts(config, modality, LabelScheme([""], "hard"), examples)
        encoder = parts.fixed_features()
        self.model = Blend(encoder, parts.ridge_shape(encoder), None)

    def __call__(self, items: Labelled, views: int = 0) -> Tensor:
        """Return each example's features, as their mean over it and so many further views."""
        evaluator = Evaluator(default_device(), self.config.seed)
        encoder = self.modality.frozen_encoder(self.model.encoder)
        features = FrozenFeatures(encoder, items, views).gather(evaluator)
        return features.unflatten(0, (1 + views, -1)).mean(0) if views else features
