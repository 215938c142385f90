"""The pitch of a conversion: the source's melody in the target's range, or as the user says."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common.core.errors import WrongInput
from common.methods.vae.conversion.levels import trust
from common.methods.vae.conversion.utterance import FRAMES_PER_SECOND, Utterance

QUANTILES = (0.03, 0.16, 0.5, 0.84, 0.97)
MEDIAN = 2
STRETCH_LIMITS = 0.4, 2.5
"""Without a limit, the wobble of a monotone source would become the target's whole range."""
BINS = np.arange(5.0, 10.5, 1 / 96)
"""In octaves above 1 Hz."""
MAX_SEMITONES = 24


@dataclass(frozen=True)
class PitchControl:
    """How the user wants the pitch: shifted, or with the source's melody kept."""

    semitones: float = 0.0
    keeps_melody: bool = False
    """Leave every note as the source has it, as a song needs. `semitones` still transposes."""

    def __post_init__(self) -> None:
        if not abs(self.semitones) <= MAX_SEMITONES:
            raise WrongInput(
                f"The pitch shift is {self.semitones:g}. Expected semitones from "
                f"-{MAX_SEMITONES} to {MAX_SEMITONES}."
            )


def count_pitches(speech: Utterance) -> np.ndarray:
    """Return how many frames of voiced speech lie in each of the `BINS`."""
    return np.histogram(speech.octaves, BINS, weights=speech.voiced * speech.is_speech)[0]


class Transposed(NamedTuple):
    """A conversion's pitch, and how far it was moved."""

    octaves: np.ndarray
    interval: float
    """From the source's median to the target's, in octaves."""


def transposed(octaves: np.ndarray, source: np.ndarray, target: np.ndarray) -> Transposed:
    """Move a melody to the target's median and towards its quantiles, given both voices' counts."""
    if not (source.any() and target.any()):
        return Transposed(octaves, 0.0)
    known = _quantiles(source)
    wanted = _quantiles(target)
    seconds = min(source.sum(), target.sum()) / FRAMES_PER_SECOND
    segment = ((np.diff(wanted) + 0.01) / (np.diff(known) + 0.01)).clip(*STRETCH_LIMITS)
    moved = np.r_[0, np.cumsum(np.diff(known) * segment ** (0.85 * trust(seconds)))]
    moved += wanted[MEDIAN] - moved[MEDIAN]
    shifts = np.interp(octaves, known, moved - known).astype(np.float32)
    return Transposed((octaves + shifts).clip(5.6, 9.6), float(wanted[MEDIAN] - known[MEDIAN]))


def _quantiles(counts: np.ndarray) -> np.ndarray:
    return BINS[1:][(counts.cumsum() / counts.sum()).searchsorted(QUANTILES)]
