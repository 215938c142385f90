"""Random views of images, made for a whole batch at once with each example's own parameters.

An example's view depends on its own generator alone, never on what else is in the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.devices import Deferred

LUMA = np.array([0.299, 0.587, 0.114])
TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
DRAWS = 19
"""The random numbers that one view takes."""
JITTER_SHARE = 0.8
WIDEST_ASPECT = 4 / 3
ERASED_AREAS = (0.02, 0.3)
BLUR_SIGMAS = (0.1 / 224, 2.0 / 224)
"""As shares of the image's side: SimCLR's range for 224 pixels (Chen et al. 2020)."""


@dataclass(frozen=True)
class Augmentation:
    """Makes random views. `flip`, `greyscale`, `blur` and `erase` are shares of the examples."""

    size: int
    min_crop: float = 1.0
    """The smallest share of the area that a crop keeps."""
    flip: float = 0.0
    warp: float = 0.0
    """At 1, a view is turned by up to 15 degrees, sheared and zoomed by 20 %, shifted by 10 %."""
    jitter: float = 0.0
    """Brightness, contrast and saturation change by up to this, and hue by a quarter of it."""
    greyscale: float = 0.0
    blur: float = 0.0
    erase: float = 0.0
    width: int | None = None
    """For views that are no squares. `size` is then their height."""

    @property
    def is_random(self) -> bool:
        return self != Augmentation(self.size, width=self.width)

    def __call__(
        self, images: np.ndarray, generators: Sequence[np.random.Generator], defer: bool = False
    ) -> Any:
        """uint8 (batch, side, side, 3) -> uint8 (batch, size, size, 3).

        With `defer` only the parameters are drawn here, and the device makes the views.
        """
        draws = np.stack([generator.random(DRAWS) for generator in generators]).T
        maps = self._crops(draws[:5]) @ self._warps(draws[5:11])
        blurred = np.flatnonzero(draws[17] < self.blur)
        taps = _gaussians(np.interp(draws[18, blurred], (0, 1), BLUR_SIGMAS), self.size)
        arrays: tuple[np.ndarray, ...] = (
            images,
            maps[:, :2],
            *self._colours(draws[11:17]),
            blurred,
            taps,
        )
        if self.erase:
            arrays += (self._boxes(np.stack([generator.random(5) for generator in generators]).T),)
        tensors = [torch.from_numpy(array) for array in arrays]
        return Deferred(self._views, tensors) if defer else self._views(*tensors)

    def _views(self, *tensors: Tensor) -> Tensor:
        images, maps, colours, pull, blurred, taps, *boxes = tensors
        x = images.permute(0, 3, 1, 2).float()
        x = _resample(x, maps.float(), self.size, self.width or self.size)
        if self.jitter or self.greyscale:
            threes = [_recolour(three, colours.float(), pull) for three in x.split(3, dim=1)]
            x = threes[0] if len(threes) == 1 else torch.cat(threes, dim=1)
        if len(blurred):
            x[blurred] = _blur(x[blurred], taps.float())
        if boxes:
            x = _erase(x, boxes[0].float())
        return torch.stack(x.round_().clamp_(0, 255).byte().unbind(1), dim=3)

    def _crops(self, draws: np.ndarray) -> np.ndarray:
        """(batch, 3, 3) maps from a view's coordinates to its image's, both from -1 to 1."""
        area = self.min_crop + (1 - self.min_crop) * draws[0]
        aspect = np.minimum(WIDEST_ASPECT, 1 / area) ** (2 * draws[1] - 1)
        width = np.sqrt(area * aspect)
        height = np.sqrt(area / aspect)
        maps = np.tile(np.eye(3), (len(area), 1, 1))
        maps[:, 0, 0] = np.where(draws[4] < self.flip, -width, width)
        maps[:, 1, 1] = height
        maps[:, :2, 2] = ((2 * draws[2:4] - 1) * (1 - np.stack([width, height]))).T
        return maps

    def _boxes(self, draws: np.ndarray) -> np.ndarray:
        """Return (batch, 4) left, top, width and height from 0 to 1. Most may be empty."""
        area = np.interp(draws[1], (0, 1), ERASED_AREAS) * (draws[0] < self.erase)
        aspect = 3 ** (2 * draws[2] - 1)
        extents = np.sqrt(np.stack([area * aspect, area / aspect]))
        return np.concatenate([draws[3:] * (1 - extents), extents]).T

    def _warps(self, draws: np.ndarray) -> np.ndarray:
        turn, shear, wide, tall, right, down = self.warp * (2 * draws - 1)
        cos = np.cos(turn * np.radians(15))
        sin = np.sin(turn * np.radians(15))
        wide = 1.2**wide
        tall = 1.2**tall
        shear = 0.2 * shear
        rows = [
            [wide * cos, tall * (shear * cos - sin), 0.2 * right],
            [wide * sin, tall * (shear * sin + cos), 0.2 * down],
            [0 * cos, 0 * cos, 0 * cos + 1],
        ]
        return np.array(rows).transpose(2, 0, 1)

    def _colours(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return one matrix and one pull towards grey, which hold all changes of colour."""
        strength = self.jitter * (draws[0] < JITTER_SHARE)
        brightness, contrast, saturation = np.maximum(0, 1 + strength * (2 * draws[1:4] - 1))
        hue = 2 * np.pi * strength / 4 * (2 * draws[4] - 1)
        saturation = saturation * (draws[5] >= self.greyscale)
        in_yiq = np.tile(np.eye(3), (len(hue), 1, 1))
        in_yiq[:, 1, 1] = in_yiq[:, 2, 2] = saturation * np.cos(hue)
        in_yiq[:, 2, 1] = saturation * np.sin(hue)
        in_yiq[:, 1, 2] = -saturation * np.sin(hue)
        matrices = np.linalg.inv(TO_YIQ) @ in_yiq @ TO_YIQ * (brightness * contrast)[:, None, None]
        return matrices, brightness * (1 - contrast)


def _centres(count: int, device: torch.device) -> Tensor:
    """Return the middles of so many pixels, from 0 to 1."""
    return (2 * torch.arange(count, dtype=torch.float32, device=device) + 1) / (2 * count)


def _erase(x: Tensor, boxes: Tensor) -> Tensor:
    left, top, width, height = boxes.T[..., None, None, None]
    columns = _centres(x.shape[3], x.device)
    rows = _centres(x.shape[2], x.device)[:, None]
    is_inside = (left < columns) & (columns < left + width) & (top < rows) & (rows < top + height)
    return x.masked_fill_(is_inside, 128)


def _resample(x: Tensor, maps: Tensor, height: int, width: int) -> Tensor:
    rows, columns = (2 * _centres(count, x.device) - 1 for count in (height, width))
    by = maps[:, :, None, None]  # (batch, 2, 1, 1, 3)
    grid = by[..., 0] * columns + (by[..., 1] * rows[:, None] + by[..., 2])
    return F.grid_sample(x, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def _recolour(x: Tensor, matrices: Tensor, pull: Tensor) -> Tensor:
    # Plain products and sums: a batched matrix product rounds differently with the batch's size.
    means = x.mean((2, 3), dtype=torch.float64).unbind(1)
    grey = sum(share * mean for share, mean in zip(LUMA.tolist(), means, strict=True))
    by = matrices[..., None, None]
    result = by[:, :, 0] * x[:, :1]
    result += by[:, :, 1] * x[:, 1:2]
    result += by[:, :, 2] * x[:, 2:]
    return result.add_((pull * grey).float()[:, None, None, None])


def _gaussians(sigmas: np.ndarray, size: int) -> np.ndarray:
    """Return blur kernels, (taps, batch)."""
    radius = math.ceil(3 * BLUR_SIGMAS[1] * size)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (size * sigmas[:, None])) ** 2)
    return (taps / taps.sum(axis=1, keepdims=True)).T


def _blur(x: Tensor, weights: Tensor) -> Tensor:
    shape = x.shape
    x = F.pad(x, [len(weights) // 2] * 4, mode="replicate")
    for axis in (2, 3):
        total = torch.zeros_like(x.narrow(axis, 0, shape[axis]))
        for index, weight in enumerate(weights):
            total += weight[:, None, None, None] * x.narrow(axis, index, shape[axis])
        x = total
    return x
