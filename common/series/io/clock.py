"""A logger's time column: reading it, and finding its gaps and its rate."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from common.core.errors import UserError
from common.data.cells import is_number

GAP_FACTOR = 2.5
"""A step this many times the usual one is a gap, and not a logger's jitter."""
RATE_TOLERANCE = 1.1


def read_times(
    cells: Sequence[str], places: Sequence[str], read: Callable[[str, str], float]
) -> np.ndarray:
    """Read numbers as they are, and dates or times of day as seconds."""
    if all(map(is_number, cells)):
        times = np.array([read(cell, place) for cell, place in zip(cells, places, strict=True)])
    else:
        times = _seconds(cells)
    if (unread := np.flatnonzero(~np.isfinite(times))).size:
        at = unread[0]
        raise UserError(
            f"{places[at]} has {cells[at][:40]!r} where a time belongs. Write a number or a time "
            "such as 2024-01-31T12:00:00.25, or name another --time-column."
        )
    return times


def _seconds(cells: Sequence[str]) -> np.ndarray:
    """Return the reading that understands the most cells, and of those the most compact."""
    import pandas as pd

    column, start = pd.Series(list(cells)), pd.Timestamp(0, tz="UTC")
    readings = [pd.to_datetime(column, errors="coerce", utc=True, format="ISO8601") - start]
    if readings[0].isna().any():
        readings.append(pd.to_timedelta(column, errors="coerce"))
        with warnings.catch_warnings(action="ignore"):  # of guessing the format
            for day_first in (False, True):
                dates = pd.to_datetime(column, errors="coerce", utc=True, dayfirst=day_first)
                readings.append(dates - start)
    best = min(readings, key=lambda own: (own.isna().sum(), own.max() - own.min()))
    return best.dt.total_seconds().to_numpy()


def usual_step(times: np.ndarray) -> float | None:
    """Return the median step of sorted times. A coarse clock's tick is shared among its rows."""
    ticks, counts = np.unique(times, return_counts=True)
    return float(np.median(np.diff(ticks)) / np.median(counts)) if len(ticks) > 1 else None


def find_gaps(times: np.ndarray) -> np.ndarray:
    """Return the rows of sorted times that follow a gap."""
    steps = np.diff(times)
    ticks = steps[steps > 0]
    return 1 + np.flatnonzero(steps > GAP_FACTOR * (np.median(ticks) if ticks.size else np.inf))
