"""A logger's time: reading it, and finding its rate and its gaps."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from common.data.tables.large import Column

GAP_FACTOR = 2.5
"""A step this many times the usual one is a gap, and not a logger's jitter."""
RATE_TOLERANCE = 1.1
OF_TIME = re.compile(
    r"time|zeit|temps|tiempo|tijd|czas|clock|epoch|elapsed|stamp|tick|millis|micros"
    r"|(^|[_(\[])(s|secs?|seconds|ms|us|µs|ns|min)[)\]]?$"
)
"""What the name of a clock may hold."""
DAY = 86_400
WRAPS = (DAY, 1000 * DAY, 2**16, 2**32)
"""Where a clock starts again: at midnight, or when its counter is full."""


def read_seconds(column: Column) -> np.ndarray:
    """Read dates or times of day as seconds, with NaN for what is neither.

    Of the ways to read them, it takes the one that understands most, and of those the most compact.
    """
    import pandas as pd

    def as_dates(cells: Any, **options: Any) -> Any:
        return pd.to_datetime(cells, errors="coerce", utc=True, **options) - pd.Timestamp(
            0, tz="UTC"
        )

    def as_times(cells: Any) -> Any:
        return pd.to_timedelta(cells.str.replace(",", "."), errors="coerce")

    def misfit(read: Callable[[Any], Any]) -> tuple[int, Any]:
        times = read(pd.Series(column.sample, dtype=str))
        return times.isna().sum(), times.max() - times.min()

    read: Callable[[Any], Any] = partial(as_dates, format="ISO8601")
    with warnings.catch_warnings(action="ignore"):  # of guessing the format
        if misfit(read)[0]:
            ways: list[Any] = [read, as_times, as_dates, partial(as_dates, dayfirst=True)]
            read = min(ways, key=misfit)
        seconds = read(column.cells.to_pandas()).dt.total_seconds().to_numpy()
    return seconds % DAY if is_time_of_day(column) and seconds.min() > 2 * DAY else seconds


def is_time_of_day(column: Column) -> bool:
    """Whether a column's cells look like times of day."""
    return all(re.match(r"\d\d?:\d\d", cell) for cell in column.sample)


def unwrapped(times: np.ndarray) -> np.ndarray:
    """Let time go on where the clock starts again."""
    for wrap in sorted(WRAPS):
        if times.min() >= 0 and times.max() < wrap < 2 * np.ptp(times):
            longer = np.unwrap(times, period=wrap)
            is_steady = (np.diff(longer) >= 0).all() and not len(find_gaps(longer))
            if is_steady or 2 * np.ptp(longer) < np.ptp(times):
                return longer
    return times


def typical_step(times: np.ndarray) -> float | None:
    """Return the median step of sorted times. A coarse clock's tick is shared among its rows."""
    if len(times) > 1 and (steps := np.diff(times)).all():
        return float(np.median(steps))
    ticks, counts = np.unique(times, return_counts=True)
    return float(np.median(np.diff(ticks)) / np.median(counts)) if len(ticks) > 1 else None


def find_gaps(times: np.ndarray, factor: float = GAP_FACTOR) -> np.ndarray:
    """Return the rows of sorted times that follow a step of over `factor` times the usual one."""
    steps = np.diff(times)
    ticks = steps[steps > 0]
    if not ticks.size or ticks.max() <= factor * ticks.min():
        return np.zeros(0, np.int64)
    return 1 + np.flatnonzero(steps > factor * np.median(ticks))
