"""Momentum Contrast: image features without labels.

These are the names that its script uses. docs/api.md describes them.
"""

from common.methods.moco.adaptation import Adaptation
from common.methods.moco.auto import choose
from common.methods.moco.build import make_encoder
from common.methods.moco.commands import COMMANDS
from common.methods.moco.distillation import Distillation, Teacher, make_teacher
from common.methods.moco.frozen_sets import training_set
from common.methods.moco.metrics import dispersion
from common.methods.moco.model import MoCo, QueueModel
from common.methods.moco.predictor import make_predictor, portable
from common.methods.moco.settings import ViewSettings

__all__ = [
    "COMMANDS",
    "Adaptation",
    "Distillation",
    "MoCo",
    "QueueModel",
    "Teacher",
    "ViewSettings",
    "choose",
    "dispersion",
    "make_encoder",
    "make_predictor",
    "make_teacher",
    "portable",
    "training_set",
]
