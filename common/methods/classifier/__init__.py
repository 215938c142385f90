"""The classifier, for series, images and sounds.

These are the names that its script uses. docs/api.md describes them.
"""

from common.encoding.freezing import freeze_backbone
from common.methods.classifier.auto import choose
from common.methods.classifier.commands import make_commands
from common.methods.classifier.loading import load
from common.methods.classifier.model import Blend, Classifier
from common.methods.classifier.novelty import add_novelty
from common.methods.classifier.parts import ModelParts, parts_of
from common.methods.classifier.portable import portable
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.ridge.label_noise import with_label_posterior
from common.methods.classifier.ridge.linear_probe import (
    LinearProbe,
    ProbeFeatures,
    on_frozen_features,
)
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.task import make_batches, make_evaluation, make_export, make_weights

__all__ = [
    "Blend",
    "Classifier",
    "ClassifierPredictor",
    "InputSettings",
    "LinearProbe",
    "ModelParts",
    "ProbeFeatures",
    "add_novelty",
    "choose",
    "freeze_backbone",
    "load",
    "make_batches",
    "make_commands",
    "make_evaluation",
    "make_export",
    "make_weights",
    "on_frozen_features",
    "parts_of",
    "portable",
    "with_label_posterior",
]
