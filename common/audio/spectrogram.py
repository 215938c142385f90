"""The short-time Fourier transform, its inverse, and log-mel spectrograms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from common.audio.files import LONGEST_HOURS, in_pieces, stream_audio

# The short-time Fourier transform and its inverse, in numpy. Spectra are (frames, bins).


def hann(size: int, fft_size: int) -> np.ndarray:
    """Return a periodic Hann window in the middle of `fft_size` samples."""
    before = (fft_size - size) // 2
    window = np.hanning(size + 1)[:-1].astype(np.float32)
    return np.pad(window, (before, fft_size - size - before))


def stft(padded: np.ndarray, window: np.ndarray, hop: int) -> np.ndarray:
    """Transform each whole frame. Half a window of padding centres the first on sample 0."""
    return scipy.fft.rfft(
        np.lib.stride_tricks.sliding_window_view(padded, len(window))[::hop] * window
    )


def istft(spectra: np.ndarray, window: np.ndarray, hop: int, samples: int) -> np.ndarray:
    """Return the wave whose centred frames are nearest to these, by least squares."""
    frames = scipy.fft.irfft(spectra, len(window)) * window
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


# Log-mel spectrograms.

SILENCE = -5.0
"""The log10 level of 16-bit rounding noise. What lies below it is not sound."""


def is_silent(log_mels: np.ndarray) -> np.ndarray:
    """(frames, mels) -> which frames have no band 10 dB above `SILENCE`."""
    return log_mels.max(axis=1) < SILENCE + 0.5


def _hertz_to_mel(hertz: float) -> float:
    """Slaney's scale: linear up to 1 kHz, logarithmic above."""
    return hertz * 3 / 200 if hertz < 1000 else 15 + 27 * np.log(hertz / 1000) / np.log(6.4)


def _mel_to_hertz(mel: np.ndarray) -> np.ndarray:
    return np.where(mel < 15, mel * 200 / 3, 1000 * 6.4 ** ((mel - 15) / 27))


def hertz_between(low: float, high: float, fractions: np.ndarray) -> np.ndarray:
    """Return the frequencies that lie these fractions of the way up a mel scale."""
    return _mel_to_hertz(
        _hertz_to_mel(low) + fractions * (_hertz_to_mel(high) - _hertz_to_mel(low))
    )


@dataclass(frozen=True)
class LogMel:
    """log10 of the mel-filtered STFT magnitude. The defaults are SpeechT5's features."""

    sample_rate: int = 16_000
    mels: int = 80
    fft_size: int = 1024
    hop_size: int = 256
    window_size: int = 1024
    min_hertz: float = 80.0
    max_hertz: float = 7600.0

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop_size

    @cached_property
    def filters(self) -> np.ndarray:
        """Triangles of equal area, (mels, fft_size / 2 + 1)."""
        limits = _hertz_to_mel(self.min_hertz), _hertz_to_mel(self.max_hertz)
        edges = _mel_to_hertz(np.linspace(*limits, self.mels + 2))[:, None]
        low = edges[:-2]
        centre = edges[1:-1]
        high = edges[2:]
        hertz = np.fft.rfftfreq(self.fft_size, 1 / self.sample_rate)
        triangles = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
        return (triangles.clip(min=0) * 2 / (high - low)).astype(np.float32)

    def __call__(self, wave: np.ndarray) -> np.ndarray:
        """(samples,) -> (1 + samples // hop_size, mels)."""
        padded = np.pad(wave.astype(np.float32), self.fft_size // 2, mode="reflect")
        block = 4096 * self.hop_size  # an hour's full STFT would take gigabytes
        mels = [
            np.abs(self.stft(padded[start : start + block + self.fft_size - 1])) @ self.filters.T
            for start in range(0, len(padded) - self.fft_size + 1, block)
        ]
        return np.log10(np.concatenate(mels).clip(min=1e-10))

    @cached_property
    def window(self) -> np.ndarray:
        return hann(self.window_size, self.fft_size)

    def stft(self, padded: np.ndarray) -> np.ndarray:
        return stft(padded, self.window, self.hop_size)


EVERYDAY_SOUND = LogMel(mels=64, hop_size=320, window_size=640, min_hertz=40, max_hertz=8000)
"""For sounds of any kind: 50 frames a second."""
EVERYDAY_IDENTITY = f"sound 2 {EVERYDAY_SOUND}"
"""For the cache: all that `log_mels` of `EVERYDAY_SOUND` depends on, its version included."""


def log_mels(features: LogMel, content: bytes, slow_down: int = 1) -> np.ndarray:
    """Decode a file into (frames, mels) in half precision, as the cache holds them."""
    blocks = stream_audio(content, features.sample_rate * slow_down, LONGEST_HOURS)
    return in_pieces(
        blocks,
        lambda wave: np.maximum(features(wave), SILENCE).astype(np.float16),
        features.hop_size,
    )
