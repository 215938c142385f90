"""A stretch of speech as the source-filter vocoder sees it, apart from its loudness."""

from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import dct
from scipy.ndimage import maximum_filter1d
from torch import Tensor

from common.audio.speech.f0 import HOP, RATE
from common.audio.speech.source_filter import BANDS, NOISE_HERTZ, analyse, band_hertz, log_level

COLUMNS = BANDS + len(NOISE_HERTZ) + 4
FRAMES_PER_SECOND = RATE // HOP
PIECE_SECONDS = 20
"""A longer recording is worked on in pieces."""
SPEECH_RANGE, QUIETEST_FRAME, QUIETEST_BAND = 3.0, -6.0, -9.0
"""In natural logarithms of amplitude, of which one is 8.7 dB."""


class Utterance(NamedTuple):
    """Tensors of (..., frames), with an even number of frames. Levels are relative to speech's."""

    envelope: Tensor
    """(..., frames, BANDS)."""
    noise: Tensor
    """(..., frames, 8)."""
    octaves: Tensor
    voiced: Tensor
    level: Tensor
    is_speech: Tensor

    @classmethod
    def unpack(cls, packed: Tensor) -> "Utterance":
        return cls(packed[..., :BANDS], packed[..., BANDS:-4], *packed[..., -4:].unbind(-1))

    def pack(self) -> Tensor:
        """Return one tensor of (..., frames, COLUMNS)."""
        return torch.cat([self.envelope, self.noise, torch.stack(self[2:], dim=-1)], dim=-1)


def describe(wave: np.ndarray) -> Utterance:
    """Analyse a wave of at most `PIECE_SECONDS`."""
    frames = analyse(0.05 * wave / (np.sqrt(np.mean(wave**2)) + 1e-9))
    level = log_level(frames.envelope)
    loud = np.quantile(level[frames.voiced] if frames.voiced.any() else level, 0.9)
    above_noise = min(np.quantile(level, 0.05) + 1, loud - 1)
    is_speech = level > max(loud - SPEECH_RANGE, above_noise)
    usual = 0.5 * np.log(np.mean(np.exp(2 * level[is_speech])))
    columns = np.column_stack(
        [
            (frames.envelope - usual).clip(min=QUIETEST_BAND),
            frames.noise,
            frames.octaves,
            frames.voiced,
            (level - usual).clip(min=QUIETEST_FRAME),
            is_speech,
        ]
    )
    columns = np.pad(columns, ((0, len(columns) % 2), (0, 0)), "edge")
    return Utterance.unpack(torch.from_numpy(columns).to(torch.get_default_dtype()))


def pieces_of(wave: np.ndarray) -> list[np.ndarray]:
    return np.array_split(wave, max(1, ceil(len(wave) / (PIECE_SECONDS * RATE))))


def without_long_pauses(wave: np.ndarray) -> np.ndarray:
    """Cut out what lies over 0.3 s from any sound that stands out of the noise."""
    blocks = np.pad(wave, (0, -len(wave) % (2 * HOP))).reshape(-1, 2 * HOP)
    level = blocks.std(axis=1)
    if not (is_sound := level > 1e-4).any():
        return wave[:0]
    loud = np.sort(level)[-min(10, len(level))]
    threshold = min(max(loud / 30, 2.5 * np.quantile(level[is_sound], 0.1)), loud / 3)
    return wave[maximum_filter1d(level > threshold, 31).repeat(2 * HOP)[: len(wave)]]


def warp(envelope: Tensor, log_factor: Tensor) -> Tensor:
    """Move the formants of (batch, frames, BANDS) up by a factor, as a shorter vocal tract does."""
    band = torch.arange(BANDS, device=envelope.device, dtype=envelope.dtype)
    mel_step = float(np.log1p(band_hertz()[1] / 700))
    hertz = 700 * torch.expm1(band * mel_step)
    origin = hertz * torch.exp(-log_factor[:, None] * (1 - (hertz / (RATE / 2)) ** 3))
    place = (torch.log1p(origin / 700) / mel_step).clamp(max=BANDS - 1)
    return envelope @ (1 - (place[:, None, :] - band[:, None]).abs()).clamp(min=0)


@cache
def cepstral_basis() -> np.ndarray:
    """Return the orthonormal matrix that turns envelopes into cepstra, from the right."""
    return dct(np.eye(BANDS), norm="ortho")


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """(batch, frames, channels), (batch, frames) -> (batch, channels). All may weigh nothing."""
    weights = weights + 1e-4
    return (values * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


def in_pairs(frames: Tensor) -> Tensor:
    """Average (..., frames, channels) over pairs of frames, which is the encoders' rate."""
    return frames.unflatten(-2, (-1, 2)).mean(-2)
