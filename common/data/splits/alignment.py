"""Aligning one picture or sequence with another, to tell whether it is an augmented copy.

Descriptors are whole numbers, whose products are exact, and alignments are computed in float64. So
every machine finds the same copies, and holds out the same examples.
"""

from collections.abc import Iterable
from functools import cache
from itertools import product

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks

DESCRIPTOR_NORM = 1000
PAIR_BATCH_SIZE = 256

SIDE, COARSE_SIDE, POINTS = 32, 16, 20
"""In pixels: of the aligned thumbnail, of the described one, and of what is compared."""
RADIUS, RINGS, HARMONICS, ANGLES = 0.6, 4, 4, 32
"""The middle of a picture is described on rings. Its coordinates go from -1 to 1."""
SHIFTS = (-0.36, -0.24, -0.12, 0, 0.12, 0.24, 0.36)
SCALES = (0.7, 0.85, 1.0)
VIEWS = [(x, y, s) for x, y, s in product(SHIFTS, SHIFTS, SCALES) if np.hypot(x, y) < 0.4]
"""Where, and at which scale, a picture's middle is looked for in another."""
ITERATIONS = 4
FILL_WIDTH = 6

LONGEST = 4096
COLUMNS = 8
DESCRIPTOR_VALUES = 256
TREND = 9
MIN_BUSY_STEPS = 6
LEAST_OVERLAP, SHORTEST_OVERLAP = 0.6, 16
"""As a fraction of the shorter sequence, and in time steps."""


class PictureAligner:
    """Finds an affine map by rings around the middle, and refines it (Lucas and Kanade 1981)."""

    close = 0.2
    """A copy's detail correlates with its original's by at least 1 less this."""
    chance = 0.1
    """Neighbours that fail to align make any gap look likely, so its width alone must tell."""

    def __init__(self, pictures: Iterable[np.ndarray]) -> None:
        size = SIDE, SIDE
        small = [
            np.asarray(Image.fromarray(p[..., :3]).resize(size, Image.Resampling.BOX))
            for p in pictures
        ]
        self.thumbnails = np.stack(small).transpose(0, 3, 1, 2)  # (pictures, 3, side, side)
        self._middle = VIEWS.index((0, 0, 1.0))
        self.descriptors = np.concatenate(
            [
                _invariants(self._harmonics(np.array(run), [self._middle]))[:, 0].numpy()
                for run in chunks(len(small), 4 * PAIR_BATCH_SIZE)
            ]
        )

    def _coarse(self, rows: np.ndarray) -> Tensor:
        pixels = F.avg_pool2d(torch.from_numpy(self.thumbnails[rows]).float(), SIDE // COARSE_SIDE)
        return pixels.round().flatten(2) - 128

    def _harmonics(self, rows: np.ndarray, views: slice | list[int]) -> Tensor:
        """Return (rows, views, colours, rings, harmonics, 2): each ring's Fourier series."""
        filters = _ring_filters()[views]
        sums = self._coarse(rows).flatten(0, 1) @ filters.flatten(0, 1).T
        return sums.view(len(rows), 3, len(filters), RINGS, HARMONICS, 2).transpose(1, 2)

    def neighbours(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's likeliest originals, and the view of each that fits."""
        middles = torch.from_numpy(self.descriptors[rows])
        scores = []
        views = []
        for run in chunks(len(rows), 16):
            described = _invariants(self._harmonics(rows[run.start : run.stop], slice(None)))
            best = (described @ middles.T).max(1)
            scores.append(best.values)
            views.append(best.indices)
        nearest = _best_others(torch.cat(scores).T.numpy(), count)
        return rows[nearest], np.take_along_axis(torch.cat(views).T.numpy(), nearest, 1)

    def distances(self, first: np.ndarray, second: np.ndarray, views: np.ndarray) -> np.ndarray:
        """Return 1 less the correlation of the first's detail with that of the aligned second."""
        runs = (slice(run.start, run.stop) for run in chunks(len(first), PAIR_BATCH_SIZE))
        parts = [self._distances(first[run], second[run], views[run]) for run in runs]
        return torch.cat(parts).numpy()

    def _distances(self, first: np.ndarray, second: np.ndarray, views: np.ndarray) -> Tensor:
        points = _points()  # (points, 3), as x, y and 1
        identity = torch.eye(2, 3, dtype=torch.float64).expand(len(first), 2, 3)
        template = _sampled(self._detail(first, with_slopes=True), identity).unflatten(1, (3, 3))
        wanted = _unit(template[:, 0].flatten(1))
        slopes = (
            template[:, 1:]
            / template[:, 0].flatten(1).norm(dim=1).clamp(min=1e-6)[:, None, None, None]
        )
        jacobian = (slopes[:, :, None] * points.T[:, None]).flatten(1, 2).flatten(2)
        hessian = jacobian @ jacobian.mT + 1e-3 * torch.eye(6)
        descent = torch.linalg.solve(hessian, jacobian)  # (pairs, 6, values)

        maps = self._first_maps(first, second, views)
        other = self._detail(second)
        for _ in range(ITERATIONS):  # the inverse compositional form (Baker and Matthews 2004)
            error = _unit(_sampled(other, maps).flatten(1)) - wanted
            change = 1.3 * (descent @ error[..., None]).view(-1, 2, 3).clamp(-0.15, 0.15)
            maps = maps - maps[:, :, :2] @ change
        return (1 - (_unit(_sampled(other, maps).flatten(1)) * wanted).sum(1)).clamp(min=0)

    def _detail(self, rows: np.ndarray, with_slopes: bool = False) -> Tensor:
        """Return the thumbnails without noise and large shapes, and any slopes in x and y."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        pixels = torch.from_numpy(self.thumbnails[distinct]).double()
        is_fill = pixels.amax(1, keepdim=True) <= 2  # the black that turning and shifting leave
        is_fill[..., FILL_WIDTH:-FILL_WIDTH, FILL_WIDTH:-FILL_WIDTH] = False
        weights = 1 - F.max_pool2d(is_fill.double(), 3, 1, 1)
        fine, coarse = (
            blur @ (weights * pixels) @ blur.T / (blur @ weights @ blur.T + 1e-9)
            for blur in (_blur(0.8), _blur(2.5))
        )
        detail = weights * (fine - coarse)
        if with_slopes:
            detail = torch.cat([detail, *torch.gradient(detail, spacing=2 / SIDE, dim=(3, 2))], 1)
        return detail[inverse]

    def _first_maps(self, first: np.ndarray, second: np.ndarray, views: np.ndarray) -> Tensor:
        """Return (pairs, 2, 3) maps, with the turn and the mirroring at which the rings agree."""
        middles = self._harmonics(first, [self._middle])[:, 0]
        others = (self._coarse(second) @ _ring_filters()[views].mT).view(middles.shape)
        middles, others = (
            torch.view_as_complex(h.double().contiguous()) for h in (middles, others)
        )
        both = torch.stack([middles.conj(), middles], 1) * others[:, None]
        angles = torch.arange(ANGLES, dtype=torch.float64) * 2 * torch.pi / ANGLES
        turns = torch.exp(1j * torch.arange(1, HARMONICS)[:, None] * angles)
        best = (both.sum((2, 3))[..., 1:] @ turns).real.flatten(1).argmax(1)
        angle = angles[best % ANGLES]
        sign = 1 - 2 * (best // ANGLES)
        x, y, scale = torch.tensor(VIEWS, dtype=torch.float64)[views].T
        cos = scale * angle.cos()
        sin = scale * angle.sin()
        return torch.stack([cos, -sign * sin, x, sin, sign * cos, y], 1).view(-1, 2, 3)


@cache
def _ring_filters() -> Tensor:
    """Return (views, rings x harmonics x 2, pixels) whole numbers that give the rings' series."""
    angles = np.arange(ANGLES) * 2 * np.pi / ANGLES
    waves = np.exp(-1j * np.arange(HARMONICS)[:, None] * angles)
    centres = (2 * np.arange(COARSE_SIDE) + 1) / COARSE_SIDE - 1
    radii = RADIUS * (np.arange(RINGS)[:, None] + 0.7) / (RINGS - 0.3)
    filters = []
    for x, y, scale in VIEWS:
        across, down = (
            np.exp(-0.5 * ((place[..., None] - centres) / (0.09 * scale)) ** 2)
            for place in (x + scale * radii * np.cos(angles), y + scale * radii * np.sin(angles))
        )
        spots = (down[..., None] * across[..., None, :]).reshape(RINGS, ANGLES, -1)
        series = waves @ (spots / spots.sum(2, keepdims=True)) / ANGLES
        filters.append(np.stack([series.real, series.imag], 2).reshape(-1, COARSE_SIDE**2))
    return torch.from_numpy(np.round(8192 * np.stack(filters))).float()


def _invariants(harmonics: Tensor) -> Tensor:
    """Describe rings by what neither turning nor mirroring changes, nor brightness and contrast."""
    real, imaginary = harmonics.movedim((-1, 0, 1), (0, -2, -1)).contiguous()
    means = real[:, :, 0] - real[:, :, 0].mean(1, keepdim=True)  # (colours, rings, rows, views)
    real = real[:, :, 1:]
    imaginary = imaginary[:, :, 1:]
    sizes = (real.square() + imaginary.square() + 1).sqrt()
    parts = [1.5 * means, sizes - sizes.mean(1, keepdim=True).mean(0, keepdim=True)]
    for axis in (0, 1):  # how far the phases of neighbouring colours, and rings, agree
        products = _neighbour_products(real, axis) + _neighbour_products(imaginary, axis)
        geometric = _neighbour_products(sizes, axis).sqrt()
        parts.append(0.5 * (products / geometric - geometric * 0.7))
    described = torch.cat([part.flatten(0, -3) for part in parts]).movedim(0, -1)
    return (DESCRIPTOR_NORM * _unit(described)).round().float()


def _neighbour_products(values: Tensor, axis: int) -> Tensor:
    count = values.shape[axis] - 1
    return values.narrow(axis, 0, count) * values.narrow(axis, 1, count)


@cache
def _points() -> Tensor:
    """Return the points that are compared: a disc, which the corners of a turned picture miss."""
    line = torch.linspace(-0.72, 0.72, POINTS, dtype=torch.float64)
    points = torch.cartesian_prod(line, line)
    return F.pad(points[points.norm(dim=1) < 0.74], (0, 1), value=1.0)


@cache
def _blur(sigma: float) -> Tensor:
    return torch.from_numpy(scipy.ndimage.gaussian_filter(np.eye(SIDE), (sigma, 0)))


def _sampled(pictures: Tensor, maps: Tensor) -> Tensor:
    """Return (pairs, channels, points) at the places to which the maps send `_points`."""
    grid = (_points() @ maps.mT)[:, None]
    return F.grid_sample(pictures, grid, padding_mode="zeros", align_corners=False)[:, :, 0]


def _unit(values: Tensor) -> Tensor:
    return F.normalize(values, dim=-1, eps=1e-6)


def _best_others(scores: np.ndarray, count: int) -> np.ndarray:
    """Return each row's best columns, without its own."""
    np.fill_diagonal(scores, -np.inf)
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


class SequenceAligner:
    """Aligns series and spectrograms by cross-correlation, forwards and backwards."""

    close = 0.1
    chance = 1e-2

    def __init__(self, sequences: Iterable[np.ndarray]) -> None:
        details = [_sequence_detail(values) for values in sequences]
        self.lengths = np.array([len(detail) for detail in details])
        self.details = details
        self.columns = min(detail.shape[1] for detail in details)
        size = scipy.fft.next_fast_len(int(np.median(self.lengths)) + 1)
        spectra = np.stack([self._spectrum(detail, size) for detail in details])
        spectra = spectra / (spectra.mean(0) + 1e-12) - 1
        spectra -= scipy.ndimage.uniform_filter1d(
            spectra, TREND, axis=1
        )  # which a whole class shares
        described = _unit(torch.from_numpy(spectra).flatten(1))
        self.descriptors = (DESCRIPTOR_NORM * described).round().float().numpy()

    def _spectrum(self, detail: np.ndarray, size: int) -> np.ndarray:
        """Return the magnitudes in a few bands, which neither shifting nor reversing changes."""
        magnitudes = np.abs(scipy.fft.rfft(detail[:, : self.columns], size, axis=0))
        bands = min(len(magnitudes), max(64, DESCRIPTOR_VALUES // self.columns))
        sums = np.add.reduceat(magnitudes, np.arange(bands) * len(magnitudes) // bands)
        return sums / (sums.mean() + 1e-12)

    def neighbours(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's likeliest originals among the others. An alignment needs no start."""
        nearest = _best_others(self.descriptors[rows] @ self.descriptors[rows].T, count)
        return rows[nearest], np.zeros_like(nearest)

    def distances(self, first: np.ndarray, second: np.ndarray, _: np.ndarray) -> np.ndarray:
        """Return 1 less the correlation of the two details, where they overlap best."""
        size = max(1, (1 << 17) // (self.columns * int(self.lengths.max())))
        runs = (slice(run.start, run.stop) for run in chunks(len(first), size))
        return np.concatenate([self._distances(first[run], second[run]) for run in runs])

    def _distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        longest = int(max(self.lengths[first].max(), self.lengths[second].max()))
        size = scipy.fft.next_fast_len(2 * longest)
        lags = np.arange(1 - longest, longest)
        spectra, energies = self._transformed(first, longest, size)
        lengths = self.lengths[first, None], self.lengths[second, None]
        starts = np.broadcast_to(lags.clip(min=0), (len(first), len(lags)))
        stops = np.maximum(starts, np.minimum(lengths[0], lengths[1] + lags))
        least = np.maximum(SHORTEST_OVERLAP, LEAST_OVERLAP * np.minimum(*lengths))
        best = np.zeros(len(first))
        for direction in (1, -1):
            other_spectra, other_energies = self._transformed(second, longest, size, direction)
            products = np.abs(
                scipy.fft.irfft((spectra * other_spectra.conj()).sum(2), size)[:, lags]
            )
            shared = [
                np.take_along_axis(sums, stops - shift, 1)
                - np.take_along_axis(sums, starts - shift, 1)
                for sums, shift in ((energies, 0), (other_energies, lags))
            ]
            # What is left of a sequence outside its one event would match anything.
            has_most = (shared[0] > 0.4 * energies[:, -1:]) & (
                shared[1] > 0.4 * other_energies[:, -1:]
            )
            correlations = products / np.sqrt(shared[0] * shared[1] + 1e-24)
            best = np.maximum(best, (correlations * (has_most & (stops - starts >= least))).max(1))
        return (1 - best).clip(min=0)

    def _transformed(
        self, rows: np.ndarray, longest: int, size: int, direction: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' Fourier transforms, and their energy up to each time step."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        padded = np.zeros((len(distinct), longest, self.columns))
        for row, index in zip(padded, distinct, strict=True):
            row[: self.lengths[index]] = self.details[index][::direction, : self.columns]
        energies = np.pad(np.square(padded).sum(2).cumsum(1), ((0, 0), (1, 0)))
        return scipy.fft.rfft(padded, size, axis=1)[inverse], energies[inverse]


def _sequence_detail(values: np.ndarray) -> np.ndarray:
    """Return (time, columns) without the trend. Only noise tells a copy from a look-alike."""
    values = np.nan_to_num(values.reshape(len(values), -1)[:LONGEST].astype(np.float64))
    columns = min(values.shape[1], COLUMNS)
    values = np.add.reduceat(values, np.arange(columns) * values.shape[1] // columns, axis=1)
    detail = values[:-2] - 2 * values[1:-1] + values[2:]
    squares = np.square(detail / (np.abs(detail).max(initial=0) + 1e-30))
    if squares.sum() ** 2 <= MIN_BUSY_STEPS * np.square(squares).sum():
        return np.zeros((1, columns), np.float32)  # one spike or step is like any other
    return detail.astype(np.float32)
