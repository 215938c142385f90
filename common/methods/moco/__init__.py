"""Momentum Contrast: image features without labels.

These are the names that its script uses. docs/api.md describes them.
"""

from common.methods.moco.evaluation import dispersion
from common.methods.moco.inference import COMMANDS, backbone_of, make_predictor, portable
from common.methods.moco.model import Adaptation, Distillation, MoCo, QueueModel, make_teacher
from common.methods.moco.settings import ViewSettings, choose
from common.methods.moco.task import (
    CollapseWatch,
    frozen_features,
    load,
    make_batches,
    make_evaluation,
    make_export,
    make_weights,
    regress_on_teacher,
)
from common.models.pretrained import freeze
from common.vision.adapted import PROJECTED, AdaptedEncoder

__all__ = [
    "COMMANDS",
    "PROJECTED",
    "Adaptation",
    "AdaptedEncoder",
    "CollapseWatch",
    "Distillation",
    "MoCo",
    "QueueModel",
    "ViewSettings",
    "backbone_of",
    "choose",
    "dispersion",
    "freeze",
    "frozen_features",
    "load",
    "make_batches",
    "make_evaluation",
    "make_export",
    "make_predictor",
    "make_teacher",
    "make_weights",
    "portable",
    "regress_on_teacher",
]
