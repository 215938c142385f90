"""Bringing a conversion nearer the target, by the statistics and the detail of its frames."""

from typing import NamedTuple

import numpy as np
import scipy

from common.methods.vae.conversion.levels import TYPICAL_GAIN, trust
from common.methods.vae.conversion.utterance import (
    FRAMES_PER_SECOND,
    Utterance,
    cepstral_basis,
    weighted_mean,
)

# A voice's habits as statistics of its frames, and giving them to a conversion.

LEVEL_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
MIN_FRAMES = 20
LEAST_SYLLABLE_DB, CLEAR_NOTE = 13, -3.5
"""Read speech moves about 40 dB, and 18 in noise that is 10 dB below it. Music moves about 11."""
FORMANTS = slice(1, 30)
"""The cepstra whose covariance is matched."""


class SpeakerStatistics(NamedTuple):
    """What is typical of a speaker's frames: their covariance, levels and breathiness."""

    seconds: float
    """Of speech, without the pauses."""
    covariance: np.ndarray
    """Of the cepstra."""
    levels: np.ndarray
    """The `LEVEL_QUANTILES` of unvoiced and of voiced speech, where there is enough of it."""
    breathiness: np.ndarray
    """The usual share of noise in voiced sound."""
    syllable_db: float
    """How far the level usually moves within a second."""

    @property
    def is_no_voice(self) -> bool:
        """Whether the sound has no syllables, and is not one clear note at a time either."""
        is_steady = self.seconds > 2 and self.syllable_db < LEAST_SYLLABLE_DB
        return is_steady and self.breathiness[1:3].mean() > CLEAR_NOTE

    @classmethod
    def of(cls, speech: Utterance) -> "SpeakerStatistics":
        """Measure them on some speech."""
        is_speech = speech.is_speech > 0
        levels = np.full((2, len(LEVEL_QUANTILES)), np.nan)
        for voiced in (0, 1):
            if (
                len(frame_levels := speech.level[is_speech & (speech.voiced == voiced)])
                > MIN_FRAMES
            ):
                levels[voiced] = np.quantile(frame_levels, LEVEL_QUANTILES)
        level = scipy.ndimage.uniform_filter1d(speech.level, 3)
        swings = scipy.ndimage.morphological_gradient(level, FRAMES_PER_SECOND)
        return cls(
            float(is_speech.sum() / FRAMES_PER_SECOND),
            _covariance(speech.envelope[is_speech] @ cepstral_basis()),
            levels,
            weighted_mean(speech.noise, speech.voiced * speech.is_speech),
            8.7 * float(np.median(swings[is_speech])),
        )


def with_dynamics(
    speech: Utterance, source: SpeakerStatistics, target: SpeakerStatistics
) -> np.ndarray:
    """Return the source's levels, moved to the quantiles of the target's. Pauses stay."""
    shifts = np.zeros_like(speech.level)
    for voiced, (known, wanted) in enumerate(zip(source.levels, target.levels, strict=True)):
        if np.isfinite(wanted - known).all():
            levels = speech.level[speech.voiced == voiced]
            points = np.r_[known[0] - 1, known], np.r_[0, wanted - known]
            shifts[speech.voiced == voiced] = np.interp(levels, *points)
    return speech.level + trust(
        min(source.seconds, target.seconds)
    ) * scipy.ndimage.gaussian_filter1d(shifts, 1.5)


def sharpened(envelope: np.ndarray, is_speech: np.ndarray, target: SpeakerStatistics) -> np.ndarray:
    """Give the cepstra the target's covariance, since a predicted envelope is too smooth.

    The formants go half of the way by optimal transport, as in MKL-VC (Lobashev et al. 2025).
    """
    cepstra = envelope @ cepstral_basis()
    seconds = min(is_speech.sum() / FRAMES_PER_SECOND, target.seconds)
    mean = cepstra[is_speech].mean(0)
    cepstra -= mean
    covariance, wanted = (
        c[FORMANTS, FORMANTS] for c in (_covariance(cepstra[is_speech]), target.covariance)
    )
    root = _power(covariance, 0.5)
    inverse_root = _power(covariance, -0.5)
    transport = inverse_root @ _power(root @ wanted @ root, 0.5) @ inverse_root
    cepstra[:, FORMANTS] @= _power(transport, 0.5 * trust(seconds / 2))

    ratios = np.sqrt(target.covariance.diagonal() / _covariance(cepstra[is_speech]).diagonal())
    measured = np.exp(scipy.ndimage.gaussian_filter1d(np.log(ratios), 1.5).clip(-0.1, 0.6))
    gain = trust(seconds) * measured + (1 - trust(seconds)) * TYPICAL_GAIN
    gain[:2] = 1  # the level and the tilt belong to the words
    return (mean + cepstra * gain) @ cepstral_basis().T


def _covariance(cepstra: np.ndarray) -> np.ndarray:
    """The floor keeps a steady sound, which varies in hardly any way, from being blown up."""
    centred = cepstra - cepstra.mean(0)
    return centred.T @ centred / len(centred) + 0.003 * np.eye(cepstra.shape[1])


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(min=1e-12) ** exponent) @ vectors.T


# Borrowing detail from the target's own frames, as kNN-VC does (Baas et al. 2023).
#
# The model and its regression give the average of a sound. What they miss in the target's nearest
# frames is how that speaker really said it.

NEIGHBOURS = 4
MAX_STEPS = 15_000
SMOOTHING_FRAMES = 2
"""Neighbours change from step to step, which would sound rough."""


class TargetFrames(NamedTuple):
    """A row for each 20 ms, in half precision, of at most five minutes."""

    keys: np.ndarray
    detail: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, detail: np.ndarray) -> "TargetFrames":
        """Keep runs of ten seconds, spread over all of the target."""
        runs = np.arange(len(keys)) // 500
        count = runs[-1] + 1
        limit = MAX_STEPS // 500
        is_kept = np.isin(runs, np.arange(limit) * count // limit)
        return cls(keys[is_kept].astype(np.float16), detail[is_kept].astype(np.float16))

    def detail_for(self, keys: np.ndarray) -> np.ndarray:
        """Return (frames, bands) for the keys of consecutive steps."""
        similar = keys.astype(np.float32) @ self.keys.astype(np.float32).T
        in_context = similar.copy()
        in_context[1:, 1:] += 0.5 * similar[:-1, :-1]
        in_context[:-1, :-1] += 0.5 * similar[1:, 1:]
        count = min(NEIGHBOURS, len(self.keys))
        nearest = in_context.argpartition(-count, axis=1)[:, -count:]
        detail = self.detail[nearest].mean(1, dtype=np.float32).repeat(2, axis=0)
        return scipy.ndimage.gaussian_filter1d(detail, SMOOTHING_FRAMES, axis=0)
