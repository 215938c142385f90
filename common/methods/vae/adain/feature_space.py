"""The normalised features in which a speech model reads, writes and is scored."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor, nn

WHITENING = 0.6
"""Each cepstral coefficient is divided by its spread to this power; 1 would make all equal."""


class FeatureSpace(nn.Module):
    """An invertible linear map of log-mel frames, fitted to the training data.

    With `cepstra` = 0 it only standardises the mels. Otherwise it turns them into partly whitened
    cepstra: loudness holds most of the variance of mels, and drowns the formants that tell words
    and voices apart. The first `cepstra` coefficients hold the envelope without the pitch.
    """

    mean: Tensor
    matrix: Tensor
    inverse: Tensor

    def __init__(self, mels: int, cepstra: int) -> None:
        super().__init__()
        self.size, self.content_size, self.cepstra = mels, cepstra or mels, cepstra
        self.register_buffer("mean", torch.zeros(mels))
        self.register_buffer("matrix", torch.eye(mels))
        self.register_buffer("inverse", torch.eye(mels))

    def fit(self, recordings: Iterable[np.ndarray]) -> None:
        basis = dct(np.eye(self.size), norm="ortho") if self.cepstra else np.eye(self.size)
        count, total, squares = 0, np.zeros(self.size), np.zeros(self.size)
        for mels in recordings:
            frames = mels[:: 1 + len(mels) // 2000].astype(np.float64) @ basis
            count += len(frames)
            total += frames.sum(axis=0)
            squares += (frames**2).sum(axis=0)
        # The floor keeps an empty band, as above 4 kHz in telephone speech, from being blown up.
        std = np.sqrt((squares / count - (total / count) ** 2).clip(min=1e-4))
        gain = std**-WHITENING if self.cepstra else 1 / std.clip(min=0.2)
        gain /= np.sqrt(np.mean((gain * std) ** 2))
        self.mean.copy_(torch.from_numpy(basis @ total / count))
        self.matrix.copy_(torch.from_numpy(basis * gain))
        self.inverse.copy_(torch.from_numpy((basis / gain).T))

    def forward(self, mels: Tensor) -> Tensor:
        if not self.cepstra:
            return (mels - self.mean) * self.matrix.diagonal().contiguous()
        with torch.autocast(mels.device.type, enabled=False):  # bf16 would round off the detail
            return (mels - self.mean) @ self.matrix

    def to_mels(self, features: Tensor) -> Tensor:
        return features @ self.inverse + self.mean
