"""The VAE's two models behind one interface. No other module asks which of them a run has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from common.audio.spectrogram import LogMel
from common.audio.speech.encoders import SpeechEncoder
from common.audio.speech.mel_pitch import STEPS_PER_OCTAVE
from common.audio.speech.vocoders import GRIFFIN_LIM, load_vocoder
from common.core.batches import TensorDict
from common.methods.vae.adain.model import AdainVC
from common.methods.vae.adain.segments import Segments, disguise, widened
from common.methods.vae.conversion.envelopes import MelEnvelopes, PretrainedEnvelopes
from common.methods.vae.conversion.mels import Converter
from common.methods.vae.conversion.source_filter import AnyConverter, EnvelopeConverter
from common.methods.vae.data.demo import RATE
from common.methods.vae.data.speech import Speech
from common.methods.vae.envelope.model import EnvelopeVAE
from common.methods.vae.envelope.segments import EnvelopeSegments, as_another_voice, unpack_rows
from common.methods.vae.envelope.utterance import Utterance
from common.methods.vae.losses import global_variance_l1, masked_l1, pitch_l1
from common.methods.vae.reader import make_features
from common.methods.vae.settings import ConversionSettings
from common.training.task import Weights

BEST = "auto"
"""The vocoder that suits a model best."""
PAUSE_WEIGHT = 0.25


class Reconstruction(NamedTuple):
    """What either model makes of a batch."""

    output: Tensor
    target: Tensor
    """Like `output`, (batch, frames, channels), in the space where the model's errors count."""
    weights: Tensor
    """(batch, frames): how much each frame counts. Padding has 0."""
    mean: Tensor
    log_variance: Tensor
    """The content code's posterior."""
    own_losses: TensorDict
    """The further losses of this model, with a value for each example."""


class Architecture(ABC):
    def __init__(self, config: ConversionSettings) -> None:
        self.config = config

    @cached_property
    def features(self) -> LogMel:
        return make_features(self.config)

    @abstractmethod
    def segments(self, model: Any, speech: Speech, starts: np.ndarray | None = None) -> Any:
        """Return the examples in some speech: `load`, `prepare`, `name_of` and `preview`."""

    @abstractmethod
    def reconstruct(self, model: Any, batch: TensorDict, reversal: float) -> Reconstruction:
        """Run the model. The gradient of any adversary reaches the code times `-reversal`."""

    @abstractmethod
    def converter(self, model: Any, vocoder: str) -> AnyConverter: ...

    @abstractmethod
    def ready(self, model: Any, speech: Speech) -> tuple[Weights, dict[str, Any]]:
        """Give a new model any statistics of the training data. Return its parts and its assets."""

    def _vocoder_of_mels(self, vocoder: str) -> Any:
        return load_vocoder(GRIFFIN_LIM if vocoder == BEST else vocoder, self.features)


class OnMels(Architecture):
    """AdaIN-VC, whose networks read and write log-mels."""

    def segments(self, model: AdainVC, speech: Speech, starts: np.ndarray | None = None) -> Any:
        return Segments(speech, self.config.segment_frames, self.config.reference, starts)

    def reconstruct(self, model: AdainVC, batch: TensorDict, reversal: float) -> Reconstruction:
        batch = widened(batch)
        mels, mask = batch["mels"], batch["mask"]  # (batch, frames, mels), (batch, frames)
        disguised = disguise(mels, batch["disguise"], self.config.disguise if model.training else 0)
        harmonics = None
        if model.guided:
            pitch, voiced = model.pitch(mels)
            harmonics = model.pitch.harmonics(pitch, voiced)
        output, code, mean, log_variance, voice = model(disguised, batch["reference"], harmonics)
        target, envelope = model.space(mels), slice(model.space.content_size)
        losses = {"spread": global_variance_l1(output[..., envelope], target[..., envelope], mask)}
        if model.guided:
            usual = model.usual_pitch(voice)
            losses["pitch"] = pitch_l1(usual / STEPS_PER_OCTAVE, pitch / STEPS_PER_OCTAVE, voiced)
        if model.adversary and model.training:
            losses["adversary"] = model.adversary(code, batch["speaker"], mask, reversal)
        return Reconstruction(output, target, mask, mean, log_variance, losses)

    def converter(self, model: AdainVC, vocoder: str) -> AnyConverter:
        config, features = self.config, self.features
        plain = Converter(model, features, config.segment_frames, self._vocoder_of_mels(vocoder))
        if vocoder == BEST and model.guided and config.sample_rate == RATE:
            return EnvelopeConverter(model, MelEnvelopes(plain), features, for_words=plain)
        return plain

    def ready(self, model: AdainVC, speech: Speech) -> tuple[Weights, dict[str, Any]]:
        model.space.fit(recording.values for recording in speech.sample(2000))
        encoders = nn.ModuleList([model.speaker, model.content])
        return Weights(layers=[encoders, *model.decoder.layers()]), {}


class OnEncoder(Architecture):
    """From a frozen speech encoder's features to the envelopes of a source-filter vocoder."""

    def segments(self, model: EnvelopeVAE, speech: Speech, starts: np.ndarray | None = None) -> Any:
        frames, rate = self.config.segment_frames, self.features.frames_per_second
        return EnvelopeSegments(speech, model, frames, rate)

    def reconstruct(self, model: EnvelopeVAE, batch: TensorDict, reversal: float) -> Reconstruction:
        features, speeches, strength = [], [], self.config.disguise
        for own, speech in map(unpack_rows, (batch["segment"], batch["reference"])):
            if model.training:
                speech = as_another_voice(speech, batch["disguise"], strength, model.basis)
            features.append(own)
            speeches.append(speech)
        mask, reference_mask = (batch[name].to(model.basis) for name in ("mask", "reference_mask"))
        outputs = model(features, speeches, reference_mask)

        def compared(name: str, speech: Utterance, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            weights = real * (PAUSE_WEIGHT + (1 - PAUSE_WEIGHT) * speech.is_speech)
            return outputs[name] @ model.whitening, speech.envelope @ model.whitening, weights

        adapted = compared("adapted", speeches[0], mask)
        segment = masked_l1(*compared("segment", speeches[0], mask))
        reference = masked_l1(*compared("reference", speeches[1], reference_mask))
        losses = {"unadapted": (segment + reference) / 2}
        return Reconstruction(*adapted, outputs["mean"], outputs["log_variance"], losses)

    def converter(self, model: EnvelopeVAE, vocoder: str) -> AnyConverter:
        features, of_mels = self.features, self._vocoder_of_mels(vocoder)
        revoice = None if vocoder == BEST else lambda wave: of_mels(features(wave))[: len(wave)]
        return EnvelopeConverter(model, PretrainedEnvelopes(model), features, revoice=revoice)

    def ready(self, model: EnvelopeVAE, speech: Speech) -> tuple[Weights, dict[str, Any]]:
        return Weights(frozen=("encoder.",)), {"encoder": model.encoder.assets}


def architecture(config: ConversionSettings) -> Architecture:
    return OnEncoder(config) if config.encoder else OnMels(config)


def make_speech_encoder(name: str, assets: Mapping[str, Any] | None) -> SpeechEncoder:
    """Load the frozen encoder. With an export's `assets` nothing is downloaded."""
    return SpeechEncoder.remake(assets["encoder"]) if assets else SpeechEncoder.load(name)
