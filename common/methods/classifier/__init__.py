"""The classifier, for series, images and sounds.

These are the names that its script uses. docs/api.md describes them.
"""

from common.methods.classifier.auto import choose
from common.methods.classifier.commands import COMMANDS
from common.methods.classifier.loading import load, training_set
from common.methods.classifier.model import Classifier
from common.methods.classifier.novelty import add_novelty
from common.methods.classifier.parts import ModelParts, parts_of
from common.methods.classifier.portable import portable
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.ridge.blend import Blend
from common.methods.classifier.settings import InputSettings
from common.vision.build import freeze_backbone

__all__ = [
    "COMMANDS",
    "Blend",
    "Classifier",
    "ClassifierPredictor",
    "InputSettings",
    "ModelParts",
    "add_novelty",
    "choose",
    "freeze_backbone",
    "load",
    "parts_of",
    "portable",
    "training_set",
]
