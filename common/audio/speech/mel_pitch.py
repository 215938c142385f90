"""Reading pitch off log-mel spectrograms, by matching them with combs of harmonics."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.spectrogram import LogMel
from common.audio.speech.pitch_steps import PITCHES, to_hertz

RESOLVED_HERTZ = 2000
"""Above this, mel bands are too wide to show single harmonics."""


class PitchTracker(nn.Module):
    """Finds each frame's pitch. It learns nothing: its tables follow from the features."""

    combs: Tensor
    ripple_of: Tensor
    patterns: Tensor

    def __init__(self, features: LogMel) -> None:
        super().__init__()
        hertz = torch.fft.rfftfreq(features.fft_size, 1 / features.sample_rate)
        bands = F.normalize(torch.from_numpy(features.filters).to(hertz), p=1, dim=1)
        base = to_hertz(torch.arange(PITCHES))[:, None]
        off_harmonic = (hertz + base / 2) % base - base / 2
        lobe_hertz = 0.85 * features.sample_rate / features.window_size  # of a Hann window
        spectra = torch.exp(-0.5 * (off_harmonic / lobe_hertz) ** 2) * (hertz > base / 2) + 0.05
        combs = ((spectra @ bands.T).clamp(min=0.05) / spectra.mean(1, keepdim=True)).log10()

        band = torch.arange(features.mels)
        blur = torch.exp(-0.5 * ((band[:, None] - band) / (3 * features.mels / 80)) ** 2)
        taper = (1 - (bands @ hertz / RESOLVED_HERTZ) ** 2).clamp(min=0)
        ripple_of = (torch.eye(features.mels) - blur / blur.sum(0)) * taper  # removes the envelope
        tables = {
            "combs": combs,
            "ripple_of": ripple_of,
            "patterns": F.normalize(combs @ ripple_of),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        """(..., frames, mels) -> each frame's pitch, and how voiced it is, from 0 to 1."""
        ripple = mels @ self.ripple_of
        floor = 0.3 * (mels.shape[-1] / 80) ** 0.5  # a faint ripple is no evidence
        match = ripple / (ripple.norm(dim=-1, keepdim=True) + floor) @ self.patterns.T
        # Pitch moves slowly, so two frames on each side vote for the pitches near their own.
        near = F.pad(F.max_pool1d(match, 5, stride=1, padding=2), (0, 0, 2, 2))
        votes = 0.7 * (near[..., 1:-3, :] + near[..., 3:-1, :])
        votes += 0.4 * (near[..., :-4, :] + near[..., 4:, :])
        pitch = (match + votes).argmax(-1)
        strength = match.gather(-1, pitch.unsqueeze(-1)).squeeze(-1)
        return pitch, ((strength - 0.3) / 0.2).clamp(0, 1)

    def harmonics(self, pitch: Tensor, voiced: Tensor) -> Tensor:
        """Return what that pitch adds to a smooth log-mel envelope: (..., frames, mels)."""
        return self.combs[pitch.clamp(0, PITCHES - 1)] * voiced.unsqueeze(-1)
