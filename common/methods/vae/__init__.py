"""One-shot voice conversion.

These are the names that its script uses. docs/api.md describes them.
"""

from common.audio.speech.mel_pitch import PitchTracker
from common.methods.vae.adain.feature_space import FeatureSpace
from common.methods.vae.adain.model import AdainVC, Shape
from common.methods.vae.architectures import architecture, make_speech_encoder
from common.methods.vae.assessment import assess, judge
from common.methods.vae.auto import choose
from common.methods.vae.commands import make_commands
from common.methods.vae.envelope.model import EnvelopeVAE
from common.methods.vae.losses import gaussian_kl, masked_l1
from common.methods.vae.portable import portable
from common.methods.vae.predictor import VoicePredictor
from common.methods.vae.reader import make_features
from common.methods.vae.settings import ConversionSettings
from common.methods.vae.training_set import TrainingSet

__all__ = [
    "AdainVC",
    "ConversionSettings",
    "EnvelopeVAE",
    "FeatureSpace",
    "PitchTracker",
    "Shape",
    "TrainingSet",
    "VoicePredictor",
    "architecture",
    "assess",
    "choose",
    "gaussian_kl",
    "judge",
    "make_commands",
    "make_features",
    "make_speech_encoder",
    "masked_l1",
    "portable",
]
