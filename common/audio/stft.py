"""The short-time Fourier transform and its inverse, in numpy. Spectra are (frames, bins)."""

import numpy as np
from scipy.fft import irfft, rfft


def hann(size: int, fft_size: int) -> np.ndarray:
    """Return a periodic Hann window in the middle of `fft_size` samples."""
    before = (fft_size - size) // 2
    window = np.hanning(size + 1)[:-1].astype(np.float32)
    return np.pad(window, (before, fft_size - size - before))


def stft(padded: np.ndarray, window: np.ndarray, hop: int) -> np.ndarray:
    """Transform each whole frame. Half a window of padding centres the first on sample 0."""
    return rfft(np.lib.stride_tricks.sliding_window_view(padded, len(window))[::hop] * window)


def istft(spectra: np.ndarray, window: np.ndarray, hop: int, samples: int) -> np.ndarray:
    """Return the wave whose centred frames are nearest to these, by least squares."""
    frames = irfft(spectra, len(window)) * window
    weights = overlap_add(np.broadcast_to(window**2, frames.shape), hop)
    return (overlap_add(frames, hop) / weights.clip(min=1e-6))[len(window) // 2 :][:samples]


def overlap_add(frames: np.ndarray, hop: int) -> np.ndarray:
    """Add up (frames, size) pieces that start `hop` samples apart."""
    count, size = frames.shape
    rows = np.zeros((count + size // hop + 1, hop), frames.dtype)
    for row, start in enumerate(range(0, size, hop)):
        columns = frames[:, start : start + hop]
        rows[row : row + count, : columns.shape[1]] += columns
    return rows.ravel()
