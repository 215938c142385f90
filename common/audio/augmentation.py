"""Random changes to a log-mel spectrogram of (time, mels)."""

import numpy as np

from common.audio.spectrogram import SILENCE


def spec_augment(mels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Mask two stripes in time and two in frequency (Park et al. 2019), at 1 up to 10 % each."""
    mels = mels.astype(np.float32)
    level = mels.mean()
    for view in (mels, mels.T, mels, mels.T):
        width = int(rng.random() * min(0.1 * strength, 0.5) * len(view))
        start = rng.integers(len(view) - width + 1)
        view[start : start + width] = level
    return mels


def vary_sound(mels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Vary loudness, tilt and pitch: at 1 by up to 10 dB, a few dB and two bands."""
    bands = np.arange(mels.shape[1])
    shifted = (bands + round(2 * strength * rng.uniform(-1, 1))).clip(0, bands[-1])
    gain = strength * (rng.uniform(-0.5, 0.5) + rng.uniform(-0.4, 0.4) * (bands / bands[-1] - 0.5))
    mels = mels.astype(np.float32)[:, shifted]
    return np.where(mels > SILENCE, np.maximum(mels + gain.astype(np.float32), SILENCE), mels)


def mixup(sound: np.ndarray, other: np.ndarray, share: float) -> np.ndarray:
    """Mix in `1 - share` of another clip, looped or cut to fit (Zhang et al. 2018)."""
    looped = other[np.arange(len(sound)) % len(other)]
    return share * sound.astype(np.float32) + (1 - share) * looped.astype(np.float32)
