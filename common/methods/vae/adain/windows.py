"""Bringing a short clip of log-mels to the length that the networks were trained on."""

import numpy as np

from common.audio.spectrogram import SILENCE


def pad_segment(mels: np.ndarray, frames: int, offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Put a short clip at `offset` in silence, and return it with the mask of its own frames.

    Against silence, instance norm keeps the clip's average spectrum, which is much of a word.
    """
    segment, mask = np.full((frames, mels.shape[1]), SILENCE, np.float32), np.zeros(frames, bool)
    segment[offset : offset + len(mels)], mask[offset : offset + len(mels)] = mels, True
    return segment, mask


def repeat_to_length(mels: np.ndarray, frames: int) -> np.ndarray:
    """Repeat a short clip, which leaves its time average as it is."""
    return mels[np.arange(frames) % len(mels)].astype(np.float32)
