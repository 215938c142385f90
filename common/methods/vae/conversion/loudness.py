"""Keeping the source's loudness."""

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

HIGHEST_PEAK = 0.98
RAMP_SAMPLES = 161


def as_loud_as(wave: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Give a wave the source's power and its digital silence."""
    is_sound = maximum_filter1d(source != 0, RAMP_SAMPLES)
    wave = wave * uniform_filter1d(is_sound.astype(np.float32), RAMP_SAMPLES)
    return (wave * (source.std() / (np.sqrt(np.square(wave).mean()) + 1e-12))).astype(np.float32)


def without_clipping(wave: np.ndarray, rate: int) -> np.ndarray:
    """Duck what would clip, within a hundredth of a second."""
    if np.abs(wave).max() <= HIGHEST_PEAK:
        return wave
    ramp = rate // 100 | 1
    excess = maximum_filter1d(np.abs(wave) / HIGHEST_PEAK, ramp).clip(min=1)
    return wave / uniform_filter1d(excess, ramp)
