"""A run's headline figure, with its 95 % interval and what chance would give."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
import scipy

MIN_GROUPS = 3
"""Fewer groups cannot show how much groups differ, so the examples are taken as independent."""
MAX_PAIRED = 20_000


@dataclass(frozen=True, eq=False)
class Headline:
    """The one figure that a person should read first. It is the mean of its examples' `scores`."""

    metric: str
    """Its name among the metrics."""
    meaning: str
    """Such as "the accuracy"."""
    scores: Any
    """A number for each example."""
    groups: Sequence[Any] = ()
    """Each example's group, where examples are not independent."""
    names: Sequence[str] = ()
    """What identifies each example, so that two runs can be compared on the same ones."""
    is_share: bool = True
    """Whether the figure lies between 0 and 1."""
    max_count: int | None = None
    """How many examples the figure rests on at most, as an AUROC does on its rarer class."""
    chance: float | None = None
    chance_meaning: str = "by chance"
    noun: str = "examples"
    advice: str = ""
    """What would most likely help."""
    beside: Mapping[str, str] = field(default_factory=dict)
    """Other metrics for the closing summary, each with its meaning."""

    def estimate(self) -> "Estimate":
        """Work out the interval, with whole groups as the units where there are some."""
        scores = np.asarray(self.scores, float)
        keys = np.array(self.names if len(self.names) else range(len(scores)), str)
        groups = np.asarray(self.groups).astype(str).tolist()
        has_groups = len(set(groups) - {""}) >= MIN_GROUPS and len(set(groups)) < len(keys)
        units = np.array([g or f" {i}" for i, g in enumerate(groups)]) if has_groups else keys
        order = np.argsort(keys, kind="stable")
        _, numbers = np.unique(units[order], return_inverse=True)
        if not has_groups:
            numbers = np.arange(len(scores))
        sums = np.bincount(numbers, scores[order])
        sizes = np.bincount(numbers)
        low, high = interval(sums, sizes, self.is_share, self.max_count)
        identity = sha256(repr([keys[order].tolist(), numbers.tolist()]).encode()).hexdigest()[:16]
        is_kept = len(self.names) > 0 and len(sums) <= MAX_PAIRED
        return Estimate(
            metric=self.metric,
            meaning=self.meaning,
            value=float(scores.mean()),
            low=low,
            high=high,
            count=len(scores),
            groups=len(sums) if has_groups else 0,
            noun=self.noun,
            chance=self.chance,
            chance_meaning=self.chance_meaning,
            advice=self.advice,
            beside=dict(self.beside),
            examples=identity if len(self.names) else "",
            sums=sums.round(5).tolist() if is_kept else [],
            sizes=sizes.tolist() if is_kept and has_groups else [],
        )


def scores_of_share(share: float, count: int) -> np.ndarray:
    """Return the scores of so many examples, where only the share that is right is known."""
    return np.arange(count) < round(share * count)


def _standard_error(sums: np.ndarray, sizes: np.ndarray) -> float:
    """Of a mean over examples that come in groups: the sandwich estimate (Liang and Zeger 1986)."""
    residuals = sums - sizes * sums.sum() / sizes.sum()
    return math.sqrt(len(sums) / (len(sums) - 1) * np.square(residuals).sum()) / sizes.sum()


def _quantile(units: int) -> float:
    return float(scipy.special.stdtrit(units - 1, 0.975))


def interval(
    sums: np.ndarray, sizes: np.ndarray, is_share: bool, max_count: int | None = None
) -> tuple[float | None, float | None]:
    """Return the 95 % interval of a mean, from each group's sum and size.

    A share gets Wilson's (1927), at the number of independent examples that would be as sure
    (Korn and Graubard 1998).
    """
    if len(sums) < 2 or not np.isfinite(sums).all():
        return None, None
    mean = float(sums.sum() / sizes.sum())
    error = _standard_error(sums, sizes)
    z = _quantile(len(sums))
    if not is_share:
        return mean - z * error, mean + z * error
    mean = min(1.0, max(0.0, mean))
    count = mean * (1 - mean) / error**2 if error > 1e-12 else min(len(sums), max_count or math.inf)
    count = max(1, min(count, sizes.sum()))
    centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * math.sqrt(mean * (1 - mean) / count + (z / (2 * count)) ** 2) / (1 + z**2 / count)
    return max(0.0, centre - half), min(1.0, centre + half)


@dataclass(frozen=True)
class Estimate:
    """A `Headline` as a run stores it."""

    metric: str
    meaning: str
    value: float
    low: float | None
    high: float | None
    count: int
    groups: int = 0
    noun: str = "examples"
    chance: float | None = None
    chance_meaning: str = ""
    advice: str = ""
    beside: Mapping[str, str] = field(default_factory=dict)
    examples: str = ""
    """A digest of which examples these are."""
    sums: Sequence[float] = ()
    sizes: Sequence[int] = ()
    """Of each group. Without groups, `sums` has each example's score, and this is empty."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def is_like_chance(self) -> bool:
        """Whether the interval does not lie above what chance gives."""
        low = self.value if self.low is None else self.low
        return self.chance is not None and low <= self.chance

    @property
    def width(self) -> float:
        return math.inf if self.low is None or self.high is None else self.high - self.low

    @property
    def range_in_words(self) -> str:
        return "" if self.low is None else f"{self.low:.3f} to {self.high:.3f}"

    def sentence(self, split: str = "") -> str:
        """Say the figure, its interval and chance. `split` is a word such as "test"."""
        examples = " ".join(filter(None, [f"{self.count:,}", split, self.noun]))
        text = f"On {examples}, {self.meaning} is {self.value:.3f}"
        if self.range_in_words:
            by_groups = f", from {self.groups:,} groups" if self.groups else ""
            text += f" (95 % interval {self.range_in_words}{by_groups})"
        if self.chance is not None:
            text += f", against {self.chance:.3f} {self.chance_meaning}"
        return f"{text}."

    def is_within_noise_of(self, other: "Estimate") -> bool:
        """Whether chance could explain the difference, at the 5 % level.

        On the same examples the test is paired, which tells much smaller differences.
        """
        if self.sums and self.examples == other.examples and len(self.sums) > 1:
            gaps = np.subtract(self.sums, other.sums)
            sizes = np.array(self.sizes or [1] * len(gaps))
            error = _standard_error(gaps, sizes)
            # Half an example is allowed for, as in McNemar's test: counts come in whole steps.
            gap = (abs(gaps.sum()) - 0.5 * np.isin(gaps, (-1, 0, 1)).all()) / sizes.sum()
            return bool(gap <= _quantile(len(gaps)) * error)
        lower, higher = sorted((self, other), key=lambda estimate: estimate.value)
        if lower.high is None or higher.low is None:
            return True
        margins = lower.high - lower.value, higher.value - higher.low  # Newcombe (1998)
        return higher.value - lower.value <= math.hypot(*margins)
