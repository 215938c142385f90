"""What a conversion needs of a trained model: an envelope for given words in a given voice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from common.audio.spectrogram import SILENCE
from common.audio.speech.source_filter import band_hertz, interpolation
from common.methods.vae.conversion.mels import MelConverter
from common.methods.vae.conversion.utterance import (
    FRAMES_PER_SECOND,
    Summary,
    Utterance,
    for_encoder,
    in_pairs,
)
from common.models.network import Network

# Learning what a model gets wrong about one voice, by kernel ridge regression on its frames.
#
# Nothing is trained here: the regression is solved anew for each voice.

WIDE, NARROW = 3, 15
"""How quickly the two local kernels fall with the distance between keys."""
MAX_CENTRES = 2000
"""Beyond so many frames, all are still fitted, but through the keys of only this many."""


class Kernel(NamedTuple):
    """The weights of a linear, a wide and a narrow kernel beside a constant one, and the ridge."""

    linear: float = 1.0
    wide: float = 1.0
    narrow: float = 0.3
    ridge: float = 3.0

    def __call__(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        cosine = queries.astype(np.float64) @ keys.T.astype(np.float64)
        wide, narrow = (np.exp(rate * (cosine - 1)) for rate in (WIDE, NARROW))
        return 1 + self.linear * cosine + self.wide * wide + self.narrow * narrow


class Regression(NamedTuple):
    """A kernel ridge regression from a frame's key to the model's error there."""

    centres: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(
        cls, kernel: Kernel, keys: np.ndarray, values: np.ndarray, ridge: float
    ) -> "Regression":
        """Fit (frames, size) keys to (frames, columns) values, by the subset of regressors.

        `ridge` is a factor of the kernel's own.
        """
        count = min(len(keys), MAX_CENTRES)
        centres = keys[np.arange(count) * len(keys) // count]
        ridge = ridge * kernel.ridge
        gram = kernel(centres, centres)
        if count == len(keys):
            normal = gram + ridge * np.eye(count)
            right = values
        else:
            normal = ridge * gram + 1e-4 * np.eye(count)
            right = np.zeros((count, values.shape[1]))
            for start in range(0, len(keys), count):
                similar = kernel(keys[start : start + count], centres)
                normal += similar.T @ similar
                right += similar.T @ values[start : start + count]
        return cls(centres, np.linalg.solve(normal, right).astype(np.float32))

    def predict(self, kernel: Kernel, keys: np.ndarray) -> np.ndarray:
        """Return the errors to expect at these keys."""
        return (kernel(keys, self.centres) @ self.weights).astype(np.float32)


# What a conversion needs of a trained model: an envelope for given words in a given voice.


@dataclass(frozen=True)
class Encoded:
    """A piece of speech, with its content code."""

    speech: Utterance
    content: np.ndarray
    """A row for each of the model's own steps."""


class Envelopes(Protocol):
    """What a conversion needs of a model that predicts envelopes."""

    kernel: Kernel
    detail_share: float
    """How much of what the model cannot explain in the source is carried over."""
    source_ridge: float
    """The lower this is, the more of the source's voice is taken out of that detail first."""
    target_ridge: float
    """The lower this is, the closer the output keeps to the target's own frames."""
    level_freedom: float
    """How far the level of speech may part from the source's. One is 8.7 dB."""
    match_share: float
    """How much is taken of what it misses in the target's nearest frames, once smoothed."""
    synthesis_tries: int
    """More tries follow the envelope more closely, and so its faults too."""

    def encode(self, wave: np.ndarray, speech: Utterance) -> Encoded: ...

    def summarise(self, pieces: Sequence[Encoded]) -> np.ndarray: ...

    def predict(self, piece: Encoded, summary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the envelope (frames, bands), and a key for each two frames."""

    def matching_keys(self, piece: Encoded, keys: np.ndarray) -> np.ndarray:
        """Return rows whose products say how alike the sounds of two steps are."""


@dataclass
class PretrainedEnvelopes:
    """The model of the `auto` preset."""

    networks: Mapping[str, Network]
    kernel: Kernel
    detail_share: float = 0.7
    source_ridge: float = 1.0
    target_ridge: float = 0.2
    level_freedom: float = 1.5
    match_share: float = 0.8
    synthesis_tries: int = 2

    def encode(self, wave: np.ndarray, speech: Utterance) -> Encoded:
        (code,) = self.networks["content"](*for_encoder(wave, speech))
        return Encoded(speech, code[0])

    def summarise(self, pieces: Sequence[Encoded]) -> np.ndarray:
        return np.concatenate(Summary.of(joined(pieces)))

    def predict(self, piece: Encoded, summary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = piece.content, piece.speech.pack(), summary
        envelope, keys = self.networks["model"](*(array[None] for array in inputs))
        return envelope[0], keys[0]

    def matching_keys(self, piece: Encoded, keys: np.ndarray) -> np.ndarray:
        return np.c_[keys, _unit(piece.content)]


@dataclass
class MelEnvelopes:
    """A model of `small` or `demo`, whose log-mels without their harmonics are an envelope."""

    converter: MelConverter
    kernel: Kernel
    detail_share: float = 0.8
    source_ridge: float = 1.0
    target_ridge: float = 0.4
    level_freedom: float = 0.5
    match_share: float = 0.0
    synthesis_tries: int = 1

    def encode(self, wave: np.ndarray, speech: Utterance) -> Encoded:
        mels = self.converter.features(0.05 * wave / (wave.std() + 1e-9))
        return Encoded(speech, np.maximum(mels, SILENCE))

    def summarise(self, pieces: Sequence[Encoded]) -> np.ndarray:
        return self.converter.voice_of_mels(piece.content for piece in pieces).summary

    def predict(self, piece: Encoded, summary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = self.converter.features
        speech = piece.speech
        mels, code = self.converter.smooth_mels(piece.content, summary)
        centres = features.filters.argmax(1) * features.sample_rate / features.fft_size
        columns = np.c_[np.log(10) * mels @ interpolation(centres, band_hertz()), code]
        places = np.arange(len(speech.level)) * features.frames_per_second / FRAMES_PER_SECOND
        frames = np.column_stack(
            [np.interp(places, range(len(mels)), column) for column in columns.T]
        )
        envelope, codes = np.split(frames.astype(np.float32), [len(band_hertz())], axis=1)
        spoken = speech.is_speech > 0
        envelope += speech.envelope[spoken].mean() - envelope[spoken].mean()
        prosody = np.column_stack([speech.voiced, speech.level / 2])
        return envelope, _unit(in_pairs(np.c_[_unit(codes), 0.5 * prosody]))

    def matching_keys(self, piece: Encoded, keys: np.ndarray) -> np.ndarray:
        return keys


def joined(pieces: Sequence[Encoded]) -> Utterance:
    """Join the speech of some pieces."""
    return Utterance.unpack(np.concatenate([piece.speech.pack() for piece in pieces]))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
