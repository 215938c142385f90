"""Spectrograms as layers, so that an exported graph can start from the wave."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.encoders import HubAudioEncoder, WhisperAudioEncoder
from common.audio.files import AUDIO
from common.audio.spectrogram import EVERYDAY_SOUND, SILENCE
from common.audio.windows import looping
from common.core.errors import UserError


class SpectrogramLayer(nn.Module):
    """(batch, samples) -> (batch, frames, mels), rounded to half precision as the cache is."""

    basis: Tensor
    filters: Tensor

    def __init__(self, encoder: HubAudioEncoder | None) -> None:
        """Make Whisper's spectrogram for its encoder, or without one that of the small networks."""
        super().__init__()
        self.is_whisper = encoder is not None
        if encoder is None:
            settings = EVERYDAY_SOUND
            self.rate = settings.sample_rate
            self.hop = settings.hop_size
            filters = torch.tensor(settings.filters.T)
            fft_size = settings.fft_size
            size = settings.window_size
        elif isinstance(encoder, WhisperAudioEncoder):
            extractor = encoder.extractor
            self.rate = extractor.sampling_rate
            self.hop = extractor.hop_length
            filters = torch.tensor(extractor.mel_filters)
            fft_size = extractor.n_fft
            size = extractor.n_fft
        else:
            raise UserError("An AST encoder cannot be exported: no graph makes its spectrogram.")
        self.margin = size // 2
        turns = torch.arange(fft_size // 2 + 1)[:, None] * torch.arange(size) % fft_size
        angles = 2 * math.pi * turns.double() / fft_size
        basis = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(size).double()
        self.register_buffer("basis", basis[:, None].float())
        self.register_buffer("filters", filters.float())

    def forward(self, waves: Tensor) -> Tensor:
        padded = F.pad(waves[:, None], (self.margin, self.margin), mode="reflect")
        real, imaginary = F.conv1d(padded, self.basis, stride=self.hop).mT.chunk(2, dim=2)
        power = real.square() + imaginary.square()
        if self.is_whisper:
            mels = (power[:, :-1] @ self.filters).clamp(min=1e-10).log10()
            mels = (torch.maximum(mels, mels.amax((1, 2), keepdim=True) - 8) + 4) / 4
        else:
            mels = (power.sqrt() @ self.filters).clamp(min=10**SILENCE).log10()
        return mels.half().float()

    @property
    def about(self) -> dict[str, Any]:
        return {
            "sample_rate": self.rate,
            "hop": self.hop,
            "extra_frames": int(not self.is_whisper),
            "fewest_samples": self.margin * 2,
            "suffixes": list(AUDIO.suffixes),
        }


class Looping(nn.Module):
    """What `--match-length` does to a short (batch, frames, mels) spectrogram."""

    def __init__(self, window: int, shortest: int) -> None:
        super().__init__()
        self.window = window
        self.shortest = shortest

    def forward(self, mels: Tensor) -> Tensor:
        frames = mels.shape[1]
        edge, length = looping(frames, self.window, self.shortest, torch.sym_max)
        return mels.index_select(1, edge + torch.arange(length) % torch.full((), frames - 2 * edge))
