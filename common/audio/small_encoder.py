"""A small convolutional network over log-mel spectrograms."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from common.models.masked import (
    NormedConv,
    halve_mask,
    is_long,
    pool_over_time,
    pool_parts,
    zero_padding,
)

MEAN, STD = -2.5, 1.25
"""Where log10 mel magnitudes of everyday sound lie."""
PART, REACH = 16_384, 64
"""A longer recording is encoded in parts, with a margin. In frames of the spectrogram."""


class SoundEncoder(nn.Module):
    """Four layers that each halve time and frequency, then one over all bands at once."""

    def __init__(self, mels: int, width: int) -> None:
        super().__init__()
        widths = (1, width // 2, width, 2 * width, 3 * width)
        self.stages = nn.ModuleList(NormedConv(*sizes, (3, 3), 2) for sizes in pairwise(widths))
        self.frame_features = 4 * width
        self.mixer = NormedConv(widths[-1] * -(-mels // 16), self.frame_features, (1, 3))
        self.features = 2 * self.frame_features

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, time, mels) -> (batch, features)."""
        if self.training or not is_long(values, mask, PART):
            return pool_over_time(*self.frames(values, mask))
        return pool_parts((self._part(values, at), None) for at in range(0, values.shape[1], PART))

    def _part(self, values: Tensor, start: int) -> Tensor:
        """Return the frames of one part, which hear as far into its neighbours as they would."""
        before = min(start, REACH)
        frames, _ = self.frames(values[:, start - before : start + PART + REACH])
        return frames[:, before // 16 :][:, : PART // 16]

    def frames(self, values: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return (batch, time / 16, frame features), and its mask."""
        x = (values.to(self.mixer.conv.weight.dtype) - MEAN) / STD
        x = zero_padding(x.transpose(1, 2).contiguous()[..., None].permute(0, 3, 1, 2), mask)
        for stage in self.stages:
            mask = halve_mask(mask)
            x = F.silu(stage(x, mask))
        x = F.silu(self.mixer(x.flatten(1, 2)[:, :, None], mask))
        return x[:, :, 0].transpose(1, 2), mask

    def layers(self) -> list[nn.Module]:
        return [*self.stages, self.mixer]
