"""Borrowing detail from the target's own frames, as kNN-VC does (Baas et al. 2023).

The model and its regression give the average of a sound. What they miss in the target's nearest
frames is how that speaker really said it.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

NEIGHBOURS, MOST_STEPS = 4, 15_000
SMOOTHING_FRAMES = 2
"""Neighbours change from step to step, which would sound rough."""


class TargetFrames(NamedTuple):
    """A row for each 20 ms, in half precision, of at most five minutes."""

    keys: np.ndarray
    detail: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, detail: np.ndarray) -> "TargetFrames":
        """Keep runs of ten seconds, spread over all of the target."""
        runs = np.arange(len(keys)) // 500
        count, most = runs[-1] + 1, MOST_STEPS // 500
        is_kept = np.isin(runs, np.arange(most) * count // most)
        return cls(keys[is_kept].astype(np.float16), detail[is_kept].astype(np.float16))

    def detail_for(self, keys: np.ndarray) -> np.ndarray:
        """Return (frames, bands) for the keys of consecutive steps."""
        similar = keys.astype(np.float32) @ self.keys.astype(np.float32).T
        in_context = similar.copy()
        in_context[1:, 1:] += 0.5 * similar[:-1, :-1]
        in_context[:-1, :-1] += 0.5 * similar[1:, 1:]
        count = min(NEIGHBOURS, len(self.keys))
        nearest = in_context.argpartition(-count, axis=1)[:, -count:]
        detail = self.detail[nearest].mean(1, dtype=np.float32).repeat(2, axis=0)
        return gaussian_filter1d(detail, SMOOTHING_FRAMES, axis=0)
