"""What a model's training series were like, and holding new ones against that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from common.core.errors import UnlikeTraining, first_few

OUTSIDE_FRACTION = 0.05
"""A series is refused if more of its values lie a whole range's width outside the range."""
QUIETEST = 0.2
"""Series are refused if most vary less than this times the quietest one in training."""
LENGTH_FACTOR = 1.25


@dataclass(frozen=True)
class SeriesProfile:
    """Each list has a value for each channel."""

    low: list[float]
    high: list[float]
    may_be_empty: list[bool]
    least_std: float
    """Of a series, as a mean over its channels."""
    lengths: list[int]
    """The shortest and the longest."""
    names: list[str]
    checks_scale: bool
    """False where each series is scaled by itself, so that its unit does not matter."""

    @classmethod
    def of(
        cls, series: Sequence[np.ndarray], names: Sequence[str], checks_scale: bool
    ) -> "SeriesProfile":
        """Measure (time, channels) series, in which only a whole channel can be NaN."""
        lows, highs = (
            np.array([pick(values, axis=0) for values in series]) for pick in (np.min, np.max)
        )
        return cls(
            low=np.nan_to_num(np.fmin.reduce(lows)).tolist(),
            high=np.nan_to_num(np.fmax.reduce(highs)).tolist(),
            may_be_empty=np.isnan(lows).any(0).tolist(),
            least_std=min(map(_std, series)),
            lengths=[min(map(len, series)), max(map(len, series))],
            names=list(names) if all(names) else [],
            checks_scale=checks_scale,
        )

    def check(self, series: Sequence[np.ndarray], names: Sequence[str]) -> None:
        """Refuse series that are unlike those of training."""
        for odd, how in self._problems(series):
            listed = first_few([names[n] for n in odd], 3)
            which = f"{len(odd):,} of {len(series):,} series ({listed}) have"
            raise UnlikeTraining(
                f"{which if len(series) > 1 else f'{listed} has'} {how}. The model's answer would "
                "be a guess. To get it anyway, give --force, or in Python force=True."
            )

    def _problems(self, series: Sequence[np.ndarray]) -> Iterator[tuple[list[int], str]]:
        """Yield the series that are unlike those of training, and how."""
        shortest, longest = self.lengths
        if shortest == longest:
            ratios = np.array([len(values) / longest for values in series])
            if odd := np.flatnonzero(np.maximum(ratios, 1 / ratios) > LENGTH_FACTOR).tolist():
                yield odd, f"a length of {len(series[odd[0]]):,}, and training had {longest:,}"
        for index, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            name = f"the channel {self.names[index] if self.names else index + 1}"
            empty = [n for n, values in enumerate(series) if np.isnan(values[0, index])]
            if empty and not self.may_be_empty[index]:
                yield empty, f"no values in {name}"
            middle = (low + high) / 2
            reach = 1.5 * (high - low)
            outside = [np.mean(np.abs(values[:, index] - middle) > reach) for values in series]
            far = np.flatnonzero(np.array(outside) > OUTSIDE_FRACTION).tolist()
            if far and self.checks_scale and reach:
                found = series[far[0]][:, index]
                yield (
                    far,
                    f"values from {found.min():.3g} to {found.max():.3g} in {name}, where the "
                    f"training range is {low:.3g} to {high:.3g}, so check the units",
                )
        quiet = [n for n, values in enumerate(series) if _std(values) < QUIETEST * self.least_std]
        if self.checks_scale and 2 * len(quiet) > len(series):
            yield quiet, "a far smaller scale than any in training, so check the units"


def _std(values: np.ndarray) -> float:
    return float(np.nan_to_num(values.std(axis=0)).mean())
