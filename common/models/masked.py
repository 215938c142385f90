"""Layers for sequences of unequal length, whose output does not depend on the padding.

Tensors are (batch, channels, bands, time), and a mask is (batch, time) or None where all is real.
Padding is held at zero, which is just what a convolution sees beyond the end of a lone sequence.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import is_free_to_read

SHARPNESS = 4
"""Of the soft maximum over time."""


def pad_batch(sequences: Sequence[np.ndarray], coarsely: bool = False) -> dict[str, Tensor]:
    """Stack (time, channels) arrays into `values`, with a `mask` if their lengths differ.

    `coarsely` pads those that differ to one of four lengths in an octave. That is for a compiled
    network that halves time, which torch would compile again for almost every length.
    """
    lengths = np.array([len(sequence) for sequence in sequences])
    length = int(lengths.max())
    if coarsely and lengths.min() < length:
        length += -length % 2 ** max(0, length.bit_length() - 3)
    values = np.zeros((len(sequences), length, sequences[0].shape[1]), np.float32)
    for row, sequence in zip(values, sequences, strict=True):
        row[: len(sequence)] = sequence
    batch = {"values": torch.from_numpy(values)}
    if lengths.min() < length:
        batch["mask"] = torch.from_numpy(np.arange(length) < lengths[:, None])
    return batch


def unpad_batch(values: Tensor, mask: Tensor | None = None) -> list[np.ndarray]:
    """Undo `pad_batch`: return each example without its padding."""
    return [(row if mask is None else row[mask[i]]).numpy() for i, row in enumerate(values)]


def is_all_real(mask: Tensor) -> bool:
    """Whether the mask hides nothing, for a shortcut. On a GPU it is False: asking would stall."""
    return is_free_to_read(mask) and bool(mask.all())


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Set the padding of a batch to 0."""
    return x if mask is None else x * mask[:, None, None]


def halve_mask(mask: Tensor | None) -> Tensor | None:
    """Return the mask after a stride of 2."""
    return None if mask is None else mask[:, ::2]


class MaskedNorm(nn.BatchNorm2d):
    """BatchNorm whose statistics come from real frames only."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if not self.training or x[:, 0].numel() == 1:
            statistics = self.running_mean, self.running_var
            return zero_padding(
                F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps), mask
            )
        if mask is None:
            return super().forward(x)
        if not is_free_to_read(mask):
            return self._by_weights(x, mask)
        frames = x.permute(0, 3, 2, 1).flatten(0, 1)  # (batch x time, bands, channels)
        real = mask.flatten().nonzero()[:, 0]
        normed = super().forward(frames.index_select(0, real)[None].permute(0, 3, 1, 2))
        frames = torch.zeros_like(frames).index_copy(0, real, normed.permute(0, 2, 3, 1)[0])
        return frames.unflatten(0, mask.shape).permute(0, 3, 2, 1)

    def _by_weights(self, x: Tensor, mask: Tensor) -> Tensor:
        """Normalise without picking the real frames out, whose count the host would wait for."""
        wide = x.to(self.weight.dtype)
        count = x.shape[2] * mask.sum().to(wide.dtype)
        mean = zero_padding(wide, mask).sum((0, 2, 3)) / count
        centred = zero_padding(wide - mean[:, None, None], mask)
        variance = centred.square().sum((0, 2, 3)) / count
        assert self.running_mean is not None and self.running_var is not None and self.momentum
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(variance.detach() * count / (count - 1).clamp(min=1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return zero_padding(centred * scale[:, None, None] + self.bias[:, None, None], mask).to(
            x.dtype
        )


class NormedConv(nn.Module):
    """A convolution and a norm that padding does not disturb."""

    def __init__(self, before: int, after: int, kernel: tuple[int, int], stride: int = 1) -> None:
        super().__init__()
        padding = (kernel[0] // 2, kernel[1] // 2)
        self.conv = nn.Conv2d(before, after, kernel, stride, padding, bias=False)
        self.norm = MaskedNorm(after)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """`mask` is that of the output."""
        return self.norm(self.conv(x), mask)


def pool_over_time(frames: Tensor, mask: Tensor | None) -> Tensor:
    """Reduce (batch, time, features) to each feature's mean over time and its soft maximum."""
    if mask is None:
        mask = frames.new_ones(frames.shape[:2], dtype=torch.bool)
    real = mask[..., None]
    shares = (SHARPNESS * frames).masked_fill(~real, -torch.inf).softmax(1)
    return torch.cat([(frames * real).sum(1) / real.sum(1), (frames * shares).sum(1)], dim=1)


def is_long(values: Tensor, mask: Tensor | None, limit: int) -> bool:
    """Whether to encode sequences a part at a time. An exported graph takes them whole."""
    return mask is None and not torch.compiler.is_compiling() and values.shape[1] > limit


def pool_parts(parts: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
    """Return `pool_over_time` of a sequence that comes in parts, each of frames and their mask."""
    pooled = []
    log_weights = []
    for frames, mask in parts:
        frames = frames if mask is None else frames[:, mask[0]]
        pooled.append(pool_over_time(frames, None))
        log_count = torch.full_like(frames[:, 0], math.log(frames.shape[1]))
        log_weights.append(torch.cat([log_count, (SHARPNESS * frames).logsumexp(1)], dim=1))
    return (torch.stack(pooled) * torch.stack(log_weights).softmax(0)).sum(0)


def missing_to_multiple(length: int, size: int) -> int:
    """Return the padding that makes a length a multiple of `size`, in a way that exports."""
    return (size - length % size) % size
