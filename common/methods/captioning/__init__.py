"""Captioning of sounds and pictures.

These are the names that its script uses. docs/api.md describes them.
"""

from common.methods.captioning.build import freeze_parts, make_decoder
from common.methods.captioning.commands import COMMANDS
from common.methods.captioning.inference import CaptionPredictor, portable
from common.methods.captioning.inputs import inputs_of, open_inputs
from common.methods.captioning.losses import keyword_loss, token_losses
from common.methods.captioning.model import Captioner
from common.methods.captioning.settings import SMALL, CaptionLength, TrainingSettings, choose
from common.methods.captioning.task import TrainingSet, load
from common.methods.captioning.vocabulary import IGNORED

__all__ = [
    "COMMANDS",
    "IGNORED",
    "SMALL",
    "CaptionLength",
    "CaptionPredictor",
    "Captioner",
    "TrainingSet",
    "TrainingSettings",
    "choose",
    "freeze_parts",
    "inputs_of",
    "keyword_loss",
    "load",
    "make_decoder",
    "open_inputs",
    "portable",
    "token_losses",
]
