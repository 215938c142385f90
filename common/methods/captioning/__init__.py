"""Audio captioning.

These are the names that its script uses. docs/api.md describes them.
"""

from common.methods.captioning.build import freeze_parts, make_audio_encoder, make_decoder
from common.methods.captioning.commands import COMMANDS
from common.methods.captioning.inference import CaptionPredictor, portable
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
    "keyword_loss",
    "load",
    "make_audio_encoder",
    "make_decoder",
    "portable",
    "token_losses",
]
