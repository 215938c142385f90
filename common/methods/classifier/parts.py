"""What a classifier's model is made from: for new data, or again for a trained run."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from common.core.errors import UserError
from common.core.evaluation import evaluating
from common.data.examples import Labelled
from common.encoding.freezing import freeze_backbone
from common.encoding.modality import Modality
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.data.regression import scheme_of
from common.methods.classifier.model import BlendShape
from common.methods.classifier.settings import InputSettings
from common.modalities import modality_of
from common.models.exported import Exported

MOST_SOLVED_CLASSES = 2000
"""A linear probe holds a score for every example and class."""


@dataclass(frozen=True)
class ModelParts:
    config: InputSettings
    modality: Modality
    scheme: LabelScheme
    train: Labelled | None = None
    """Where new parts take their statistics from. A trained run has its own."""
    probe_examples: int = 0

    @property
    def outputs(self) -> int:
        """How many classes or numbers there are."""
        return len(self.scheme.classes)

    def encoder(self) -> tuple[nn.Module, Any]:
        """Make the module that standardises the values, and the encoder behind it."""
        return self.modality.networks(self.train)

    def fixed_features(self) -> Any:
        """Make the encoder beneath a ridge head. Its `groups` gives named groups of features."""
        encoder = self.modality.fixed_features(self.train, self.config.seed)
        if self.config.head == "ridge":
            freeze_backbone(self.config, encoder)
        return encoder

    def ridge_shape(self, encoder: Any) -> BlendShape:
        """Return the sizes of a linear probe on this encoder."""
        kind = self.scheme.is_exclusive, self._has_label_noise
        if self.train is None:
            return BlendShape(self.modality.assets["features"], self.outputs, *kind)
        if self.outputs > MOST_SOLVED_CLASSES:
            raise UserError(
                f"A linear probe is solved for at most {MOST_SOLVED_CLASSES:,} classes, and there "
                f"are {self.outputs:,}. Give --head linear, or for series --network residual."
            )
        with evaluating(encoder):
            groups = encoder.groups(self.modality.batch(self.train.take([0]), None)["values"])
        features = sum(group.shape[1] for group in groups.values())
        doubts_labels = self.config.doubt_labels and self.scheme.has_one_true_class
        return BlendShape(features, self.outputs, *kind, self.probe_examples, doubts_labels)

    @property
    def _has_label_noise(self) -> bool:
        config = self.config
        return (
            config.doubt_labels and self.scheme.is_exclusive and not config.true_class_probabilities
        )


def parts_of(saved: Exported[InputSettings]) -> ModelParts:
    """Return a trained run's parts, whose weights are still to load. Nothing is downloaded."""
    return ModelParts(saved.config, modality_of(saved), scheme_of(saved.assets))
