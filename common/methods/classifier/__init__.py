"""The classifier, for series, images and sounds.

These are the names that its script uses. docs/api.md describes them.
"""

from common.encoding.freezing import freeze_backbone
from common.methods.classifier.anomaly import AnomalyDetector, NormalFeatures, logistic_loss
from common.methods.classifier.auto import choose
from common.methods.classifier.commands import make_commands
from common.methods.classifier.data import load
from common.methods.classifier.inference import ClassifierPredictor, portable
from common.methods.classifier.label_noise import with_label_posterior
from common.methods.classifier.linear_probe import (
    LinearProbe,
    ProbeFeatures,
    on_frozen_features,
)
from common.methods.classifier.model import Blend, Classifier, ModelParts, parts_of
from common.methods.classifier.normal_task import NormalData
from common.methods.classifier.novelty import add_novelty
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.task import make_batches, make_evaluation, make_export, make_weights
from common.methods.classifier.wise_ft import TunedCopy, solve_again

__all__ = [
    "AnomalyDetector",
    "Blend",
    "Classifier",
    "ClassifierPredictor",
    "InputSettings",
    "LinearProbe",
    "ModelParts",
    "NormalData",
    "NormalFeatures",
    "ProbeFeatures",
    "TunedCopy",
    "add_novelty",
    "choose",
    "freeze_backbone",
    "load",
    "logistic_loss",
    "make_batches",
    "make_commands",
    "make_evaluation",
    "make_export",
    "make_weights",
    "on_frozen_features",
    "parts_of",
    "portable",
    "solve_again",
    "with_label_posterior",
]
