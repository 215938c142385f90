"""The classifier's models: a network, and a linear probe with any network beside it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.core.devices import default_device
from common.core.errors import UserError
from common.core.evaluation import Evaluator, evaluating
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.encoding.freezing import freeze_backbone
from common.encoding.modality import Modality, joined_groups
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.targets import scheme_of
from common.modalities import modality_of
from common.models.exported import Exported
from common.models.linear_maps import AffineMap


class Classifier(nn.Module):
    """Gives the logits of a batch."""

    def __init__(self, standardise: nn.Module, encoder: Any, head: nn.Module) -> None:
        super().__init__()
        self.standardise = standardise
        self.encoder = encoder
        self.head = head

    def forward(
        self, values: Tensor | None = None, *, features: Tensor | None = None, **mask: Tensor
    ) -> Tensor:
        """Return (batch, classes) logits: of `values`, or of a frozen encoder's `features`."""
        return self.head(self.encode(values, **mask) if features is None else features)

    def encode(self, values: Tensor | None, **mask: Tensor) -> Tensor:
        """Return the (batch, features) that the head reads."""
        return self.encoder(self.standardise(values), **mask)


class Stacking(nn.Module):
    """Temperature scaling of one member's scores, or stacking of two.

    Exclusive classes share one scale and have a fixed bias, so that few examples are enough.
    """

    bias: Tensor

    def __init__(self, members: int, outputs: int, is_exclusive: bool) -> None:
        super().__init__()
        self.log_scales = nn.Parameter(torch.zeros(members * (1 if is_exclusive else outputs)))
        self.bias = (nn.Buffer if is_exclusive else nn.Parameter)(torch.zeros(outputs))

    def forward(self, scores: list[Tensor]) -> Tensor:
        scales = self.log_scales.exp().view(len(scores), 1, -1)
        return (scales * torch.stack([score.to(scales.dtype) for score in scores])).sum(
            0
        ) + self.bias


@dataclass(frozen=True)
class BlendShape:
    """The sizes of a linear probe."""

    features: int
    outputs: int
    is_exclusive: bool
    has_label_noise: bool
    examples: int = 0
    """How many training examples the probe is solved on. A trained run's model keeps none."""
    doubts_labels: bool = False


class NoisyLabels(nn.Module):
    """Turns the logits of the true class into those of the label that would be written.

    Nothing tells a wrong label from an outcome that is partly chance, and only this is right for
    both. Training learns the true class, so it applies in evaluation mode alone.
    """

    chances: Tensor
    """For each class, that a label is drawn at random and names it. All are 0 for clean labels."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("chances", torch.zeros(classes))

    def forward(self, logits: Tensor) -> Tensor:
        if self.training:
            return logits
        rate = self.chances.sum()
        written = ((1 - rate) * logits.softmax(1) + self.chances).clamp(min=1e-30).log()
        return torch.where(rate > 0, written, logits)


class Blend(nn.Module):
    """A linear probe, with any network beside it. It gives logits, as `Classifier` does."""

    held_out: Tensor
    """The head's scores for each training example, had it been solved without that example."""
    trust: Tensor
    """What a vote for each class adds to its logit. It is 0 unless many labels look wrong."""

    def __init__(self, encoder: Any, shape: BlendShape, network: Classifier | None) -> None:
        super().__init__()
        self.noise = NoisyLabels(shape.outputs) if shape.has_label_noise else None
        self.encoder = encoder
        self.network = network
        self.tuned: nn.Module | None = None
        """With `--wise-ft`, the `TunedCopy` that learns. A trained run's model has none."""
        self.head = AffineMap(shape.features, shape.outputs, has_bias=True)
        self.mixer = Stacking(2 if network else 1, shape.outputs, shape.is_exclusive)
        if shape.examples:
            self.register_buffer("held_out", torch.zeros(shape.examples, shape.outputs))
        if shape.doubts_labels:
            self.register_buffer("trust", torch.zeros(shape.outputs))

    def features(self, values: Tensor | None, **mask: Tensor) -> Tensor:
        """Return the (batch, features) that the probe reads."""
        return joined_groups(self.encoder, values, **mask)

    def forward(
        self,
        values: Tensor | None = None,
        *,
        scores: Tensor | None = None,
        probe_rows: Tensor | None = None,
        for_stacking: Tensor | None = None,
        by_tuned_copy: bool = False,
        **mask: Tensor,
    ) -> Tensor:
        """Return (batch, outputs) logits.

        Given the head's `scores`, or the `probe_rows` of leave-one-out scores, no features are
        computed. Rows that are not `for_stacking` get the network's logits, which alone teach it.
        """
        if by_tuned_copy:
            assert self.tuned
            return self.tuned(values)
        if probe_rows is not None:
            scores = self.held_out[probe_rows]
        if scores is None:
            scores = self.head(self.features(values, **mask))
        if self.network is None:
            logits = self.mixer([scores])
        else:
            of_network = self.network(values, **mask)
            logits = self.mixer([scores, of_network.detach()])
            if for_stacking is not None:
                logits = torch.where(for_stacking[:, None], logits, of_network.to(logits.dtype))
        return logits if self.noise is None else self.noise(logits)


# What a classifier's model is made from: for new data, or again for a trained run.

MAX_SOLVED_CLASSES = 2000
"""A linear probe holds a score for every example and class."""


@dataclass(frozen=True)
class ModelParts:
    """What a model is made from: the settings, the modality and the classes."""

    config: InputSettings
    modality: Modality
    scheme: LabelScheme
    train: ExampleSet | None = None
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
        if self.outputs > MAX_SOLVED_CLASSES:
            raise UserError(
                f"A linear probe is solved for at most {MAX_SOLVED_CLASSES:,} classes, and there "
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


# The frozen encoder that `auto` would start from, for commands that have no trained run.


class ProbeEncoder:
    """Encodes examples. For series it draws its filters from the `examples`."""

    def __init__(self, config: InputSettings, modality: Modality, examples: ExampleSet) -> None:
        self.config = config
        self.modality = modality
        parts = ModelParts(config, modality, LabelScheme([""], "hard"), examples)
        encoder = parts.fixed_features()
        self.model = Blend(encoder, parts.ridge_shape(encoder), None)

    def __call__(
        self, examples: ExampleSet, views: int = 0, evaluator: Evaluator | None = None
    ) -> Tensor:
        """Return each example's features, as their mean over it and so many further views.

        Of an evaluator's processes, only the main one gets them.
        """
        evaluator = evaluator or Evaluator(default_device(), self.config.seed)
        encoder = self.modality.frozen_encoder(self.model.encoder)
        features = FrozenFeatures(encoder, examples, views).gather(evaluator)
        return (
            features.unflatten(0, (1 + views, -1)).mean(0) if len(features) and views else features
        )
