"""The VAE's two models behind one interface. No other module asks which of them a run has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import soxr
import torch
from torch import nn

from common.audio.spectrogram import SILENCE, LogMel
from common.audio.speech.encoders import SpeechEncoder
from common.audio.speech.f0 import RATE
from common.audio.speech.vocoders import load_vocoder
from common.methods.vae import envelope_model as on_encoder
from common.methods.vae import mel_model as on_mels
from common.methods.vae.conversion.converter import Converter
from common.methods.vae.data.speech import Speech
from common.methods.vae.envelope_model import EnvelopeVAE
from common.methods.vae.envelope_segments import EnvelopeSegments
from common.methods.vae.mel_model import AdainVC
from common.methods.vae.mel_segments import Segments
from common.methods.vae.settings import ConversionSettings, make_features
from common.models.exported import Exported
from common.models.network import as_network
from common.models.portable import Graph
from common.training.task import Weights

BEST = "auto"
"""The vocoder that suits a model best."""


class Architecture(ABC):
    """What differs between the two models, outside the script."""

    def __init__(self, config: ConversionSettings) -> None:
        self.config = config

    @cached_property
    def features(self) -> LogMel:
        return make_features(self.config)

    @abstractmethod
    def segments(self, model: Any, speech: Speech, starts: np.ndarray | None = None) -> Any:
        """Return the examples in some speech: `load`, `prepare`, `name_of` and `preview`."""

    @abstractmethod
    def parts(self, model: Any) -> dict[str, nn.Module]:
        """Return the modules that a conversion calls."""

    @abstractmethod
    def graphs(self, model: Any, waves: Sequence[np.ndarray]) -> list[Graph]:
        """Describe those for an export, with samples from some speech at 16 kHz."""

    @abstractmethod
    def about(self, model: Any) -> dict[str, Any]:
        """Return the JSON values that a `Converter` needs beside them."""

    @abstractmethod
    def ready(self, model: Any, speech: Speech) -> tuple[Weights, dict[str, Any]]:
        """Give a new model any statistics of the training data. Return its parts and its assets."""

    def converter(self, model: Any, vocoder: str = BEST, digest: str = "") -> Converter:
        """Return what converts recordings with this model."""
        networks = {name: as_network(part) for name, part in self.parts(model).items()}
        chosen = None if vocoder == BEST else load_vocoder(vocoder, self.features)
        return Converter.of(self.about(model) | {"model": digest}, networks, chosen)


class OnMels(Architecture):
    """AdaIN-VC, whose networks read and write log-mels."""

    def segments(self, model: AdainVC, speech: Speech, starts: np.ndarray | None = None) -> Any:
        return Segments(speech, self.config.segment_frames, self.config.reference, starts)

    def parts(self, model: AdainVC) -> dict[str, nn.Module]:
        return on_mels.parts(model)

    def graphs(self, model: AdainVC, waves: Sequence[np.ndarray]) -> list[Graph]:
        mels = self.features(soxr.resample(np.concatenate(waves), RATE, self.config.sample_rate))
        return on_mels.graphs(
            model, torch.tensor(mels.clip(min=SILENCE)), self.config.segment_frames
        )

    def about(self, model: AdainVC) -> dict[str, Any]:
        return {"features": asdict(self.features), "window_frames": self.config.segment_frames}

    def ready(self, model: AdainVC, speech: Speech) -> tuple[Weights, dict[str, Any]]:
        model.space.fit(recording.values for recording in speech.sample(2000))
        encoders = nn.ModuleList([model.speaker, model.content])
        return Weights(layers=[encoders, *model.decoder.layers()]), {}


class OnEncoder(Architecture):
    """From a frozen speech encoder's features to the envelopes of a source-filter vocoder."""

    def segments(self, model: EnvelopeVAE, speech: Speech, starts: np.ndarray | None = None) -> Any:
        frames = self.config.segment_frames
        rate = self.features.frames_per_second
        return EnvelopeSegments(speech, model, frames, rate)

    def parts(self, model: EnvelopeVAE) -> dict[str, nn.Module]:
        return on_encoder.parts(model)

    def graphs(self, model: EnvelopeVAE, waves: Sequence[np.ndarray]) -> list[Graph]:
        return on_encoder.graphs(model, waves)

    def about(self, model: EnvelopeVAE) -> dict[str, Any]:
        kernel = [weight.item() for weight in model.kernel.weights]
        return {"features": asdict(self.features), "kernel": kernel}

    def ready(self, model: EnvelopeVAE, speech: Speech) -> tuple[Weights, dict[str, Any]]:
        return Weights(frozen=("encoder.",)), {"encoder": model.encoder.assets}


def architecture(config: ConversionSettings) -> Architecture:
    """Return the architecture of the settings' mode."""
    return OnEncoder(config) if config.encoder else OnMels(config)


def open_converter(saved: Exported[ConversionSettings], vocoder: str = BEST) -> Converter:
    """Return what converts recordings with a trained run."""
    return architecture(saved.config).converter(saved.model, vocoder, saved.digest)


def make_speech_encoder(name: str, assets: Mapping[str, Any] | None) -> SpeechEncoder:
    """Load the frozen encoder. With an export's `assets` nothing is downloaded."""
    return SpeechEncoder.remake(assets["encoder"]) if assets else SpeechEncoder.load(name)
