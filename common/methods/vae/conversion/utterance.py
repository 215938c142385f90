"""A segment of speech as the source-filter vocoder sees it, apart from its loudness."""

from functools import cache
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import scipy

from common.audio.speech.f0 import HOP, RATE
from common.audio.speech.source_filter import BANDS, NOISE_HERTZ, analyse, log_level

COLUMNS = BANDS + len(NOISE_HERTZ) + 4
FRAMES_PER_SECOND = RATE // HOP
PIECE_SECONDS = 20
"""A longer recording is worked on in pieces."""
SPEECH_RANGE, QUIETEST_FRAME, QUIETEST_BAND = 3.0, -6.0, -9.0
"""In natural logarithms of amplitude, of which one is 8.7 dB."""


Array = Any
"""A tensor in training, and a numpy array in a conversion, which needs no torch."""


class Utterance(NamedTuple):
    """Arrays of (..., frames), with an even number of frames. Levels are relative to speech's."""

    envelope: Array
    """(..., frames, BANDS)."""
    noise: Array
    """(..., frames, 8)."""
    octaves: Array
    voiced: Array
    level: Array
    is_speech: Array

    @classmethod
    def unpack(cls, packed: Array) -> "Utterance":
        """Undo `pack`."""
        columns = (packed[..., column] for column in range(-4, 0))
        return cls(packed[..., :BANDS], packed[..., BANDS:-4], *columns)

    def pack(self) -> np.ndarray:
        """Return one array of (frames, COLUMNS)."""
        return np.column_stack(self).astype(np.float32)


class Summary(NamedTuple):
    """A voice as time averages, (..., channels) each."""

    envelope: Array
    voiced_envelope: Array
    octave: Array

    @classmethod
    def of(cls, speech: Utterance, mask: Array = 1.0) -> "Summary":
        """Sum up the real frames of some speech."""
        weights = speech.is_speech * mask
        voiced = speech.voiced * weights
        return cls(
            weighted_mean(speech.envelope, weights),
            weighted_mean(speech.envelope, voiced),
            weighted_mean(speech.octaves[..., None], voiced),
        )


def describe(wave: np.ndarray, is_song: bool = False) -> Utterance:
    """Analyse a wave of at most `PIECE_SECONDS`."""
    frames = analyse(0.05 * wave / (np.sqrt(np.mean(wave**2)) + 1e-9), is_song)
    level = log_level(frames.envelope)
    loud = np.quantile(level[frames.voiced] if frames.voiced.any() else level, 0.9)
    above_noise = min(np.quantile(level, 0.05) + 1, loud - 1)
    is_speech = level > max(loud - SPEECH_RANGE, above_noise)
    typical_level = 0.5 * np.log(np.mean(np.exp(2 * level[is_speech])))
    columns = np.column_stack(
        [
            (frames.envelope - typical_level).clip(min=QUIETEST_BAND),
            frames.noise,
            frames.octaves,
            frames.voiced,
            (level - typical_level).clip(min=QUIETEST_FRAME),
            is_speech,
        ]
    )
    columns = np.pad(columns, ((0, len(columns) % 2), (0, 0)), "edge")
    return Utterance.unpack(columns.astype(np.float32))


def for_encoder(wave: np.ndarray, speech: Utterance) -> tuple[np.ndarray, np.ndarray]:
    """Return batches of one: the standardised wave in whole steps, and which steps are speech."""
    wave = (wave - wave.mean()) / (wave.std() + 1e-7)
    wave = np.pad(wave, (0, len(speech.level) * HOP - len(wave)))
    return wave[None].astype(np.float32), speech.is_speech[None, ::2]


def pieces_of(wave: np.ndarray) -> list[np.ndarray]:
    """Cut a long wave into even pieces."""
    return np.array_split(wave, max(1, ceil(len(wave) / (PIECE_SECONDS * RATE))))


def without_long_pauses(wave: np.ndarray) -> np.ndarray:
    """Cut out what lies over 0.3 s from any sound that stands out of the noise."""
    blocks = np.pad(wave, (0, -len(wave) % (2 * HOP))).reshape(-1, 2 * HOP)
    level = blocks.std(axis=1)
    if not (is_sound := level > 1e-4).any():
        return wave[:0]
    loud = np.sort(level)[-min(10, len(level))]
    threshold = min(max(loud / 30, 2.5 * np.quantile(level[is_sound], 0.1)), loud / 3)
    return wave[scipy.ndimage.maximum_filter1d(level > threshold, 31).repeat(2 * HOP)[: len(wave)]]


def warp_origins(hertz: Array, factor: Array) -> Array:
    """Return where frequencies were before the formants rose, as in a shorter vocal tract."""
    return hertz * factor ** ((hertz / (RATE / 2)) ** 3 - 1)


@cache
def cepstral_basis() -> np.ndarray:
    """Return the orthonormal matrix that turns envelopes into cepstra, from the right."""
    return scipy.fft.dct(np.eye(BANDS), norm="ortho")


def weighted_mean(values: Array, weights: Array) -> Array:
    """(..., frames, channels), (..., frames) -> (..., channels). All may weigh nothing."""
    weights = weights[..., None] + 1e-4
    return (values * weights).sum(-2) / weights.sum(-2)


def in_pairs(frames: Array) -> Array:
    """Average (..., frames, channels) over pairs of frames, which is the encoders' rate."""
    return (frames[..., ::2, :] + frames[..., 1::2, :]) / 2
