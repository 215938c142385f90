"""Three kinds of fixed filter for series, and how each one's responses are pooled.

Where the papers count responses beyond a threshold, the count here rises over a narrow ramp. So
rounding cannot flip a feature, and a GPU or an exported graph gives what the CPU gave.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import is_captured

# What the banks of fixed filters share: dilated windows of a series, and sums over them.
#
# A series is (batch, time, channels) with zeros after its end, and `lengths` is (batch,).

RESPONSES_IN_CACHE = 1 << 17
"""A CPU works on about this many responses at a time, so that they stay in its cache."""
MAX_SORTED = 256


@dataclass(frozen=True)
class BankShape:
    """The sizes of a bank: `count` filters, each over `channels` channels."""

    count: int
    channels: int
    dilation: int
    stride: int


class Bank(nn.Module):
    """Filters of one dilation on a few channels. `forward` gives a tensor for each pooling."""

    taps = 9
    channels: Tensor
    weight: Tensor

    def __init__(self, shape: BankShape, extra_inputs: int) -> None:
        super().__init__()
        self.shape = shape
        self.span = shape.dilation * (self.taps - 1)
        self.register_buffer("channels", torch.arange(shape.channels))
        inputs = shape.channels * self.taps + extra_inputs
        self.register_buffer("weight", torch.zeros(inputs, shape.count))

    def draw(self, series: Tensor, lengths: Tensor, generator: torch.Generator) -> None:
        """Draw the filters at random, and take their thresholds from these examples."""
        raise NotImplementedError

    def starts(self, series: Tensor) -> Tensor:
        return torch.arange(0, series.shape[1], self.shape.stride, device=series.device)

    def windows(self, series: Tensor, before: int) -> Tensor:
        """Return (batch, places, channels, taps). Each begins `before` points before its place."""
        padded = F.pad(series.index_select(2, self.channels), (0, 0, before, self.span - before))
        starts = range(0, self.span + 1, self.shape.dilation)
        taps = [padded[:, i : (i - self.span) or None : self.shape.stride] for i in starts]
        return torch.stack(taps, dim=3)

    def in_parts(self, pool: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply `pool` to (batch, places, ...) inputs, on a CPU to a few examples at a time."""
        if inputs[0].device.type != "cpu" or is_captured():
            return pool(*inputs)
        size = max(1, RESPONSES_IN_CACHE // (inputs[0].shape[1] * self.shape.count))
        parts = zip(*(tensor.split(size) for tensor in inputs), strict=True)
        return torch.cat([pool(*part) for part in parts])


def shares_of(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a (batch, places) mask into weights that average over its places."""
    weights = mask.to(dtype)
    return weights / weights.sum(1, keepdim=True).clamp(min=1)


def masked_quantiles(values: Tensor, mask: Tensor, levels: Tensor) -> Tensor:
    """Return a quantile of each row of (rows, places), among the places that `mask` keeps."""
    stride = -(-values.shape[1] // MAX_SORTED)
    values = values[:, ::stride]
    mask = mask[:, ::stride]
    ordered = values.masked_fill(~mask, torch.inf).sort(1).values
    return ordered.gather(1, (levels * mask.sum(1)).long()[:, None])[:, 0]


# Three kinds of fixed filter for series, and how each one's responses are pooled.

RAMP = 0.1
"""The ramp's width, as a share of the responses' standard deviation or of a threshold."""
FLAT = 1e-4
"""A variance, on the training data's scale, below which a window counts as flat."""
BARRED = -1e6


def _random_kernels(inputs: int, count: int, taps: int, generator: torch.Generator) -> Tensor:
    """Return (inputs, count) Gaussian weights that sum to zero over each channel's taps."""
    weights = torch.randn(inputs // taps, taps, count, generator=generator, dtype=torch.float32)
    return (weights - weights.mean(1, keepdim=True)).flatten(0, 1)


class RocketBank(Bank):
    """Random kernels whose thresholds are quantiles of their responses to training examples.

    `share` is the share of responses above the threshold (MiniRocket; Dempster et al. 2021).
    `place` says where those lie and `run` how long they last (after MultiRocket; Tan et al. 2022).
    """

    def __init__(self, shape: BankShape, with_runs: bool) -> None:
        super().__init__(shape, extra_inputs=1)
        self.with_runs = with_runs

    def draw(self, series: Tensor, lengths: Tensor, generator: torch.Generator) -> None:
        count = self.shape.count
        windows = self.windows(series, self.span // 2).flatten(2)
        kernels = _random_kernels(windows.shape[2], count, self.taps, generator).to(series)
        # The kernels are shared out evenly, so that each example's responses are one product.
        by_example = kernels.T.unflatten(0, (len(series), -1))
        responses = (by_example @ windows.transpose(1, 2)).flatten(0, 1)  # (kernels, places)
        real = (self.starts(series) < lengths[:, None]).repeat_interleave(count // len(series), 0)
        levels = torch.rand(count, generator=generator, dtype=torch.float32)
        thresholds = masked_quantiles(responses, real, levels)
        variances = (responses.square() * shares_of(real, series.dtype)).sum(1)
        widths = RAMP * (variances + FLAT).sqrt()
        self.weight.copy_(torch.cat([kernels / widths, 0.5 - (thresholds / widths)[None]]))

    def forward(self, series: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        windows = F.pad(self.windows(series, self.span // 2).flatten(2), (0, 1), value=1.0)
        places = self.starts(series)
        ends = lengths[:, None]
        everywhere = shares_of(places < ends, series.dtype)
        is_inside = (places >= self.span // 2) & (places < ends - self.span // 2)
        position = (2 * places + 1).to(series.dtype) / ends - 1  # from -1 to 1
        weights = [
            everywhere,
            shares_of(is_inside, series.dtype),
            everywhere * position,
            everywhere * (position.square() - 1 / 3),
        ]
        pooled = self.in_parts(self._pool, windows, torch.stack(weights, dim=2))
        share = pooled[:, 0]
        half = self.shape.count // 2
        one_place = everywhere[:, :1]
        features = {
            "share": torch.cat([share[:, :half], pooled[:, 1, half:]], dim=1),
            "place": torch.cat([pooled[:, 2, :half], pooled[:, 3, half:]], 1) / (share + one_place),
        }
        if self.with_runs:
            features["run"] = share / (share - pooled[:, 4] + one_place)
        return features

    def _pool(self, windows: Tensor, weights: Tensor) -> Tensor:
        above = (windows @ self.weight).clamp_(0, 1)
        sums = weights.transpose(1, 2) @ above
        if not self.with_runs:
            return sums
        continued = weights[:, 1:, :1].transpose(1, 2) @ (above[:, 1:] * above[:, :-1])
        return torch.cat([sums, continued], dim=1)


class HydraBank(Bank):
    """Groups of random kernels that compete at each place (Hydra; Dempster et al. 2023).

    A kernel's features are its summed response where it is the highest of its group, and how often
    it is the lowest.
    """

    group_size = 8

    def __init__(self, shape: BankShape) -> None:
        super().__init__(shape, extra_inputs=0)

    def draw(self, series: Tensor, lengths: Tensor, generator: torch.Generator) -> None:
        windows = self.windows(series, self.span // 2).flatten(2)
        kernels = _random_kernels(windows.shape[2], self.shape.count, self.taps, generator)
        kernels = (kernels / kernels.abs().sum(0)).to(series)
        responses = windows[self.starts(series) < lengths[:, None]] @ kernels[:, : self.group_size]
        self.weight.copy_(kernels / (RAMP * responses.abs().median() + FLAT))

    def forward(self, series: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        windows = self.windows(series, self.span // 2).flatten(2)
        weights = shares_of(self.starts(series) < lengths[:, None], series.dtype)
        means = self.in_parts(self._pool, windows, weights)
        return {"wins": (means.relu() + 1e-4).sqrt()}

    def _pool(self, windows: Tensor, weights: Tensor) -> Tensor:
        products = windows @ self.weight
        responses = products.reshape(*products.shape[:2], self.group_size, -1)
        highest = lowest = responses
        for _ in range(self.group_size.bit_length() - 1):  # faster than reducing a middle axis
            highest = torch.maximum(*highest.chunk(2, 2))
            lowest = torch.minimum(*lowest.chunk(2, 2))
        wins = (responses - (highest - 1)).relu_().mul_(RAMP * highest)
        losses = ((lowest + 1) - responses).relu_()
        sums = [weights[:, None] @ counts.flatten(2) for counts in (wins, losses)]
        return torch.cat(sums, dim=2)[:, 0]


class ShapeletBank(Bank):
    """Generated shapes, to which every window is compared (after Guillaume et al. 2022).

    A shapelet's features are the distance of its best match, and how often it is matched closely.
    The paper cuts shapelets from training examples, which anyone could then read from the weights.
    """

    taps = 11
    thresholds: Tensor

    def __init__(self, shape: BankShape, normalises: bool) -> None:
        super().__init__(shape, extra_inputs=3)
        self.normalises = normalises
        self.register_buffer("thresholds", torch.ones(shape.count))

    def _windows(self, series: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the windows, and which lie inside their series. The first always counts."""
        windows = self.windows(series, 0)
        places = self.starts(series)
        if not is_captured():  # spare the windows that end beyond every series
            count = max(1, -((self.span - series.shape[1]) // self.shape.stride))
            windows = windows[:, :count]
            places = places[:count]
        inside = (places < lengths[:, None] - self.span) | (places == 0)
        return self._normalised(windows).flatten(2), inside

    def _normalised(self, windows: Tensor) -> Tensor:
        if not self.normalises:
            return windows
        windows = windows - windows.mean(-1, keepdim=True)
        return windows * (windows.square().mean(-1, keepdim=True) + FLAT).rsqrt()

    def _generated(self, windows: Tensor, generator: torch.Generator) -> Tensor:
        """Draw shapelets from a stationary Gaussian process with the windows' autocovariance.

        All that they know of the (windows, channels, taps) is an average over every time step.
        """
        mean = windows.double().mean((0, 2), keepdim=True)
        centred = (windows - mean).flatten(1)
        shape = windows.shape[1:]
        covariance = (centred.T @ centred / len(centred)).view(*shape, *shape)
        lags = torch.arange(self.taps)[:, None] - torch.arange(self.taps)
        has_same_lag = (lags[:, :, None, None] == lags).double() / self.taps
        stationary = torch.einsum("aibj,ijkl->akbl", covariance, has_same_lag)
        values, vectors = torch.linalg.eigh(stationary.flatten(2).flatten(0, 1))
        root = vectors * (values.clamp(min=0) + FLAT).sqrt() @ vectors.T
        noise = torch.randn(self.shape.count, len(root), generator=generator, dtype=torch.float32)
        shapelets = mean + (noise.double() @ root).view(-1, *shape)
        return self._normalised(shapelets).flatten(1).to(windows.dtype)

    def draw(self, series: Tensor, lengths: Tensor, generator: torch.Generator) -> None:
        windows, inside = self._windows(series, lengths)
        count = self.shape.count
        examples = len(series)
        shapelets = self._generated(windows[inside].unflatten(1, (-1, self.taps)), generator)
        levels = 0.05 + 0.05 * torch.rand(count, generator=generator, dtype=torch.float32)
        distances = torch.cdist(shapelets.unflatten(0, (examples, -1)), windows).square()
        inside = inside.repeat_interleave(count // examples, 0)
        thresholds = masked_quantiles(distances.flatten(0, 1), inside, levels)
        self.thresholds.copy_(thresholds.clamp(min=0.01))
        # One product with [window, its squared norm, 1, whether it is outside] gives the ramp.
        ones = torch.ones_like(self.thresholds)
        offsets = self.thresholds * (1 + RAMP / 2) - shapelets.square().sum(1)
        rows = torch.cat([2 * shapelets.T, torch.stack([-ones, offsets, BARRED * ones])])
        self.weight.copy_(rows / (RAMP * self.thresholds))

    def forward(self, series: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        windows, inside = self._windows(series, lengths)
        norms = windows.square().sum(2)
        extra = torch.stack([norms, torch.ones_like(norms), (~inside).to(norms.dtype)], dim=2)
        inputs = torch.cat([windows, extra], dim=2)
        pooled = self.in_parts(self._pool, inputs, shares_of(inside, series.dtype))
        squared_distances = self.thresholds * (1 + RAMP / 2 - RAMP * pooled[:, 0])
        distances = (squared_distances.relu() + 0.01).sqrt()
        return {"match": torch.cat([distances, pooled[:, 1]], dim=1)}

    def _pool(self, inputs: Tensor, weights: Tensor) -> Tensor:
        closeness = inputs @ self.weight
        best = closeness.amax(1, keepdim=True)
        return torch.cat([best, weights[:, None] @ closeness.clamp_(0, 1)], dim=1)
