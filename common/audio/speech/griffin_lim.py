"""Griffin and Lim (1984), started from a voice's pulses instead of from random phases.

From random phases a model's smooth spectrogram comes out as a whisper. Each pass rescales the
spectrum until its mels match, which keeps the harmonics inside a band. Few passes are best: more of
them wear away the pulses.
"""

from collections.abc import Callable

import numpy as np

from common.audio.spectrogram import LogMel, istft
from common.audio.speech.pitch_steps import to_hertz
from common.models.network import Network

Vocoder = Callable[[np.ndarray], np.ndarray]
"""(frames, mels) -> (frames * hop_size,)."""

PASSES = 9


def griffin_lim(features: LogMel, track_pitch: Network, log_mels: np.ndarray) -> np.ndarray:
    """Turn log-mels into a wave. `track_pitch` runs a `PitchTracker`."""
    frames = np.nan_to_num(log_mels.astype(np.float32)).clip(max=3)
    target = 10 ** np.concatenate([frames, frames[-1:]])
    mels_to_bins = features.filters / features.filters.sum(0).clip(min=1e-12)
    pitch, voicing = track_pitch(frames[None])
    wave = _excitation(features, to_hertz(pitch[0]), voicing[0])
    for _ in range(PASSES):
        spectra = features.stft(np.pad(wave, features.fft_size // 2))
        spectra *= (target / (np.abs(spectra) @ features.filters.T + 1e-6)) @ mels_to_bins
        wave = istft(spectra, features.window, features.hop_size, len(wave))
    return wave


def _excitation(features: LogMel, hertz: np.ndarray, voicing: np.ndarray) -> np.ndarray:
    """Make band-limited pulses at the pitch of voiced frames, and noise elsewhere."""
    index = np.arange(len(hertz) * features.hop_size) / features.hop_size
    hertz, voiced = (np.interp(index, range(len(track)), track) for track in (hertz, voicing))
    period = features.sample_rate / hertz
    cycle = (np.cumsum(1 / period) + 0.5) % 1 - 0.5
    pulses = np.sinc(0.98 * cycle * period) * np.sqrt(period)
    noise = np.random.default_rng(0).standard_normal(len(index))
    return (voiced * pulses + (1 - 0.9 * voiced) * noise).astype(np.float32)
