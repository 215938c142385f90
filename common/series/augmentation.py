"""Random changes to a series."""

import numpy as np

KNOTS = 5


def distort(values: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Vary a series. At 1, the pace and each channel's size vary by 10 %, with a little noise."""
    count = len(values)
    pace = np.exp(0.1 * strength * rng.standard_normal(KNOTS))
    clock = np.interp(np.linspace(0, KNOTS - 1, count), np.arange(KNOTS), pace).cumsum()
    first, last = np.minimum(0.025 * strength, 0.25) * rng.random(2) * (1, -1) + (0, 1)
    places = np.interp(clock, clock[[0, -1]], (first * (count - 1), last * (count - 1)))
    left = places.astype(int)
    right, share = np.minimum(left + 1, count - 1), (places - left)[:, None]
    values = values[left] * (1 - share) + values[right] * share
    # Around each channel's own mean, so that an offset such as a baseline count is left alone.
    mean = values.mean(axis=0)
    gain = np.exp(0.1 * strength * rng.standard_normal(values.shape[1]))
    noise = 0.03 * strength * rng.random() * values.std(axis=0) * rng.standard_normal(values.shape)
    return mean + gain * (values - mean) + noise
