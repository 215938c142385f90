"""Learning what a model gets wrong about one voice, by kernel ridge regression on its frames.

Nothing is trained here: the regression is solved anew for each voice.
"""

from typing import NamedTuple

import numpy as np

WIDE, NARROW = 3, 15
"""How quickly the two local kernels fall with the distance between keys."""
MOST_CENTRES = 2000
"""Beyond so many frames, all are still fitted, but through the keys of only this many."""


class Kernel(NamedTuple):
    """The weights of a linear, a wide and a narrow kernel beside a constant one, and the ridge."""

    linear: float = 1.0
    wide: float = 1.0
    narrow: float = 0.3
    ridge: float = 3.0

    def __call__(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        cosine = queries.astype(np.float64) @ keys.T.astype(np.float64)
        wide, narrow = (np.exp(rate * (cosine - 1)) for rate in (WIDE, NARROW))
        return 1 + self.linear * cosine + self.wide * wide + self.narrow * narrow


class Regression(NamedTuple):
    centres: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(
        cls, kernel: Kernel, keys: np.ndarray, values: np.ndarray, ridge: float
    ) -> "Regression":
        """Fit (frames, size) keys to (frames, columns) values, by the subset of regressors.

        `ridge` is a factor of the kernel's own.
        """
        count = min(len(keys), MOST_CENTRES)
        centres, ridge = keys[np.arange(count) * len(keys) // count], ridge * kernel.ridge
        gram = kernel(centres, centres)
        if count == len(keys):
            normal, right = gram + ridge * np.eye(count), values
        else:
            normal, right = ridge * gram + 1e-4 * np.eye(count), np.zeros((count, values.shape[1]))
            for start in range(0, len(keys), count):
                similar = kernel(keys[start : start + count], centres)
                normal += similar.T @ similar
                right += similar.T @ values[start : start + count]
        return cls(centres, np.linalg.solve(normal, right).astype(np.float32))

    def predict(self, kernel: Kernel, keys: np.ndarray) -> np.ndarray:
        return (kernel(keys, self.centres) @ self.weights).astype(np.float32)
