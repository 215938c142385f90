"""The pitches that are read off log-mels: whole steps above the lowest, so adding transposes."""

from typing import Any

import numpy as np

LOWEST_HERTZ = 60.0
STEPS_PER_OCTAVE = 48
PITCHES = 136  # up to 420 Hz


def to_hertz(pitch: Any) -> Any:
    """Convert steps above the lowest pitch to hertz."""
    return LOWEST_HERTZ * 2 ** (pitch / STEPS_PER_OCTAVE)


def pitch_histogram(pitch: np.ndarray, voiced: np.ndarray) -> np.ndarray:
    """Measure how much clearly voiced speech there is at each pitch."""
    return np.bincount(pitch.ravel(), voiced.ravel() ** 4, PITCHES)


def median_pitch(histogram: np.ndarray) -> int | None:
    """Return the histogram's median, or None where there is hardly any voice."""
    total = histogram.sum()
    return int((histogram.cumsum() < total / 2).sum()) if total >= 0.5 else None
