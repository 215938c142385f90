"""One-shot voice conversion.

These are the names that its script uses. docs/api.md describes them.
"""

from common.audio.speech.mel_pitch import PitchTracker
from common.audio.speech.pitch_steps import STEPS_PER_OCTAVE
from common.methods.vae.architectures import make_speech_encoder
from common.methods.vae.commands import make_commands
from common.methods.vae.envelope_model import EnvelopeVAE
from common.methods.vae.envelope_segments import as_another_voice, unpack_rows
from common.methods.vae.inference import VoicePredictor, portable
from common.methods.vae.losses import gaussian_kl, global_variance_l1, masked_l1, pitch_l1
from common.methods.vae.mel_model import AdainVC, FeatureSpace, Shape
from common.methods.vae.mel_segments import disguise, widened
from common.methods.vae.settings import ConversionSettings, SpeechLength, choose, make_features
from common.methods.vae.task import TrainingSet

__all__ = [
    "STEPS_PER_OCTAVE",
    "AdainVC",
    "ConversionSettings",
    "EnvelopeVAE",
    "FeatureSpace",
    "PitchTracker",
    "Shape",
    "SpeechLength",
    "TrainingSet",
    "VoicePredictor",
    "as_another_voice",
    "choose",
    "disguise",
    "gaussian_kl",
    "global_variance_l1",
    "make_commands",
    "make_features",
    "make_speech_encoder",
    "masked_l1",
    "pitch_l1",
    "portable",
    "unpack_rows",
    "widened",
]
