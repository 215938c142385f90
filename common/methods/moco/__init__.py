"""Momentum Contrast: image features without labels.

These are the names that its script uses. docs/api.md describes them.
"""

from common.methods.moco.commands import COMMANDS
from common.methods.moco.metrics import dispersion
from common.methods.moco.model import MoCo
from common.methods.moco.predictor import make_predictor, portable
from common.methods.moco.settings import ViewSettings
from common.methods.moco.training_set import TrainingSet
from common.vision.build import make_image_encoder

__all__ = [
    "COMMANDS",
    "MoCo",
    "TrainingSet",
    "ViewSettings",
    "dispersion",
    "make_image_encoder",
    "make_predictor",
    "portable",
]
