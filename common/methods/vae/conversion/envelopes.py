"""What a conversion needs of a trained model: an envelope for given words in a given voice.

Each class takes and gives CPU tensors of one utterance, whatever device its model is on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.audio.spectrogram import SILENCE
from common.audio.speech.source_filter import band_hertz, interpolation
from common.methods.vae.conversion.mels import Converter
from common.methods.vae.envelope.adaptation import Kernel
from common.methods.vae.envelope.model import EnvelopeVAE, Summary
from common.methods.vae.envelope.utterance import FRAMES_PER_SECOND, Utterance, in_pairs


@dataclass(frozen=True)
class Encoded:
    speech: Utterance
    content: Tensor
    """A row for each of the model's own steps."""


class Envelopes(Protocol):
    @property
    def kernel(self) -> Kernel: ...

    detail_share: float
    """How much of what the model cannot explain in the source is carried over."""
    source_ridge: float
    """The lower this is, the more of the source's voice is taken out of that detail first."""
    target_ridge: float
    """The lower this is, the closer the output keeps to the target's own frames."""
    level_freedom: float
    """How far the level of speech may part from the source's. One is 8.7 dB."""
    smoothing: float
    """The width, in frames, of a Gaussian that hides the steps of a rough model's regressions."""
    synthesis_tries: int
    """More tries follow the envelope more closely, and so its faults too."""

    def encode(self, wave: np.ndarray, speech: Utterance) -> Encoded: ...

    def summarise(self, pieces: Sequence[Encoded]) -> Any: ...

    def predict(self, piece: Encoded, summary: Any) -> tuple[Tensor, Tensor]:
        """Return the envelope (frames, bands), and a key for each two frames."""


@dataclass
class PretrainedEnvelopes:
    """The model of the `auto` preset."""

    model: EnvelopeVAE
    detail_share: float = 0.4
    source_ridge: float = 1.0
    target_ridge: float = 0.2
    level_freedom: float = 1.5
    smoothing: float = 0.0
    synthesis_tries: int = 2

    @property
    def kernel(self) -> Kernel:
        return self.model.kernel

    def encode(self, wave: np.ndarray, speech: Utterance) -> Encoded:
        return Encoded(
            speech, self.model.content(self.model.features(wave, speech)[None])[0][0].cpu()
        )

    def summarise(self, pieces: Sequence[Encoded]) -> Summary:
        return Summary.of(self._batch(torch.cat([piece.speech.pack() for piece in pieces])))

    def predict(self, piece: Encoded, summary: Summary) -> tuple[Tensor, Tensor]:
        code = piece.content[None].to(self.model.basis)
        envelope, keys = self.model.decode(code, self._batch(piece.speech.pack()), summary)
        return envelope[0].cpu(), keys[0].cpu()

    def _batch(self, packed: Tensor) -> Utterance:
        return Utterance.unpack(packed[None].to(self.model.basis))


@dataclass
class MelEnvelopes:
    """A model of `small` or `demo`, whose log-mels without their harmonics are an envelope."""

    converter: Converter
    detail_share: float = 0.5
    source_ridge: float = 1.0
    target_ridge: float = 0.4
    kernel: Kernel = field(default_factory=lambda: Kernel().requires_grad_(False))
    level_freedom: float = 0.5
    smoothing: float = 0.7
    synthesis_tries: int = 1

    def encode(self, wave: np.ndarray, speech: Utterance) -> Encoded:
        mels = self.converter.features(0.05 * wave / (wave.std() + 1e-9))
        return Encoded(speech, torch.from_numpy(np.maximum(mels, SILENCE)))

    def summarise(self, pieces: Sequence[Encoded]) -> Tensor:
        return self.converter.voice(piece.content.numpy() for piece in pieces).summary

    def predict(self, piece: Encoded, summary: Tensor) -> tuple[Tensor, Tensor]:
        features, speech = self.converter.features, piece.speech
        mels, code = self.converter.smooth_mels(piece.content.numpy(), summary)
        centres = features.filters.argmax(1).numpy() * features.sample_rate / features.fft_size
        columns = np.c_[np.log(10) * mels @ interpolation(centres, band_hertz()), code]
        places = np.arange(len(speech.level)) * features.frames_per_second / FRAMES_PER_SECOND
        frames = np.column_stack([np.interp(places, range(len(mels)), own) for own in columns.T])
        envelope, codes = (
            torch.from_numpy(frames).to(speech.level).tensor_split([len(band_hertz())], 1)
        )
        spoken = speech.is_speech > 0
        envelope += speech.envelope[spoken].mean() - envelope[spoken].mean()
        prosody = torch.stack([speech.voiced, speech.level / 2], dim=1)
        return envelope, F.normalize(in_pairs(torch.cat([F.normalize(codes), 0.5 * prosody], 1)))
