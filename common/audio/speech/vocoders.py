"""From log-mel spectrograms back to sound: (frames, mels) -> (frames * hop_size,)."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.audio.spectrogram import LogMel
from common.audio.speech.mel_pitch import PitchTracker, to_hertz
from common.core.devices import default_device
from common.core.errors import UserError, first_line, missing_extra
from common.core.storage import expand_home

Vocoder = Callable[[np.ndarray], np.ndarray]

GRIFFIN_LIM = "griffin-lim"


def griffin_lim(features: LogMel, log_mels: np.ndarray, iterations: int = 8) -> np.ndarray:
    """Griffin and Lim (1984), started from a voice's pulses instead of from random phases.

    From random phases a model's smooth spectrogram comes out as a whisper. Each pass rescales the
    spectrum until its mels match, which keeps the harmonics inside a band. Few passes are best:
    more of them wear away the pulses.
    """
    frames = torch.from_numpy(log_mels).float().nan_to_num().clamp(max=3)
    target = 10 ** torch.cat([frames, frames[-1:]]).T
    mel_to_bins = (features.filters / features.filters.sum(dim=0).clamp(min=1e-12)).T
    sizes = features.fft_size, features.hop_size, features.window_size
    wave = _excitation(features, frames)
    for _ in range(1 + iterations):
        spectrum = features.stft(F.pad(wave, (features.fft_size // 2,) * 2))
        spectrum *= mel_to_bins @ (target / (features.filters @ spectrum.abs() + 1e-6))
        wave = torch.istft(spectrum, *sizes, features.window, length=len(wave))
    return wave.numpy()


@cache
def _tracker(features: LogMel) -> PitchTracker:
    return PitchTracker(features).float()


def _excitation(features: LogMel, frames: Tensor) -> Tensor:
    """Make band-limited pulses at the pitch of voiced frames, and noise elsewhere."""
    at = np.arange(len(frames) * features.hop_size) / features.hop_size
    pitch, voicing = _tracker(features)(frames)
    hertz, voiced = (np.interp(at, range(len(frames)), x) for x in (to_hertz(pitch), voicing))
    period = features.sample_rate / hertz
    cycle = (np.cumsum(1 / period) + 0.5) % 1 - 0.5
    pulses = np.sinc(0.98 * cycle * period) * np.sqrt(period)
    noise = np.random.default_rng(0).standard_normal(len(at))
    return torch.from_numpy(voiced * pulses + (1 - 0.9 * voiced) * noise).float()


def load_vocoder(name: str, features: LogMel) -> Vocoder:
    """Return `griffin-lim`, or the SpeechT5 HiFi-GAN of a Hub id or folder."""
    if name == GRIFFIN_LIM:
        return partial(griffin_lim, features)
    if features != LogMel():
        raise UserError(
            f"--vocoder {name} needs SpeechT5's features, which the `small` and `demo` presets "
            "have and this run has not. Leave out --vocoder."
        )
    try:
        from transformers import AutoConfig, SpeechT5HifiGan, SpeechT5HifiGanConfig
    except ImportError:
        raise missing_extra("--vocoder", "transformers", "pretrained") from None
    source = str(expand_home(name))
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        fits = isinstance(config, SpeechT5HifiGanConfig) and (
            (config.model_in_dim, config.sampling_rate, np.prod(config.upsample_rates))
            == (features.mels, features.sample_rate, features.hop_size)
        )
        if not fits:
            raise ValueError("it is not a SpeechT5 HiFi-GAN for 80 mels at 16 kHz")
        network: torch.nn.Module = SpeechT5HifiGan.from_pretrained(
            source, config=config, use_kernels=False
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load --vocoder {name}: {first_line(error)}. Give a Hub "
            f"id such as microsoft/speecht5_hifigan, its folder, or {GRIFFIN_LIM}."
        ) from None
    device = default_device()
    network.requires_grad_(False).eval().to(device)
    return lambda log_mels: network(torch.from_numpy(log_mels).float().to(device)).cpu().numpy()
