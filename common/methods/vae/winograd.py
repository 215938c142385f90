"""Convolution over time with fewer multiplications (Lavin and Gray 2016, arXiv:1509.09308).

Five taps give four outputs from 8 products, and not 20: a tile of inputs and the taps are both
taken to 8 points, multiplied there, and taken back. That pays on a CPU, for wide layers.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.devices import convolves_faster_than_it_multiplies

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""The eighth is infinity."""
OUTPUTS, TAPS, TILE = 4, 5, 8
MOST_TAPS = OUTPUTS + TAPS


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


OF_INPUTS = torch.from_numpy(np.linalg.inv(_powers(TILE)).T)
OF_TAPS, OF_OUTPUTS = torch.from_numpy(_powers(TAPS)), torch.from_numpy(_powers(OUTPUTS).T)


def is_faster(taps: int) -> bool:
    """On AMD's CPUs with AVX-512, matrix products are so much slower that nothing is gained."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return 3 <= taps <= MOST_TAPS and not (has_avx512 and convolves_faster_than_it_multiplies())


def tiles_of(x: Tensor, before: int, spare: int = 0) -> Tensor:
    """(batch, frames, channels) -> (points, batch, tiles, channels), from `before` frames earlier.

    The tiles give an output for each frame, and there are `spare` more.
    """
    count = -(-x.shape[1] // OUTPUTS) + spare
    padded = F.pad(x, (0, 0, before, OUTPUTS * (count + 1) - x.shape[1] - before))
    fours = padded.unflatten(1, (count + 1, OUTPUTS)).permute(2, 0, 1, 3)
    return torch.tensordot(OF_INPUTS.to(x), torch.cat([fours[:, :, :-1], fours[:, :, 1:]]), 1)


def convolve(tiles: Tensor, weight: Tensor) -> Tensor:
    """Return (batch, frames, outputs) for an (outputs, taps, channels) weight.

    More than five taps are two convolutions, a tile apart, and use up a spare tile.
    """
    if weight.shape[1] > TAPS:
        first, second = weight.split([OUTPUTS, weight.shape[1] - OUTPUTS], dim=1)
        products = _products(tiles, first)[:, :, :-1] + _products(tiles, second)[:, :, 1:]
    else:
        products = _products(tiles, weight)
    return torch.tensordot(OF_OUTPUTS.to(products), products, 1).permute(1, 2, 0, 3).flatten(1, 2)


def _products(tiles: Tensor, weight: Tensor) -> Tensor:
    at_points = torch.tensordot(OF_TAPS[:, : weight.shape[1]].to(weight), weight, ([1], [1]))
    return torch.bmm(tiles.flatten(1, 2), at_points.mT).unflatten(1, tiles.shape[1:3])
