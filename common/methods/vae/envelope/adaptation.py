"""Learning what a model gets wrong about one voice, by kernel ridge regression on its recordings.

Each frame has a key of unit length, which says what sound it is. Frames with near keys are taken to
have near errors. Nothing is trained here: the regression is solved anew for each voice.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import chunks, evenly_spaced
from common.core.devices import full_precision

MOST_CENTRES = 2000
"""Beyond so many frames, all are still fitted, but through the keys of only this many."""


class Kernel(nn.Module):
    """A sum of a constant, a linear, a wide and a narrow kernel. Training learns their weights."""

    PACE = 3.0
    """These few weights must move further than the network's, at the same learning rate."""

    def __init__(self) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(4))

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        log_weights = self.log_weights.to(keys.device).to(keys.dtype)  # MPS cannot do both at once
        linear, wide, narrow, _ = (self.PACE * log_weights).exp()
        cosine = queries @ keys.mT
        near = wide * torch.exp(3 * (cosine - 1)) + 0.3 * narrow * torch.exp(15 * (cosine - 1))
        return 1 + linear * cosine + near

    @property
    def ridge(self) -> Tensor:
        return 3 * (self.PACE * self.log_weights[-1]).exp()

    def regress(self, queries: Tensor, keys: Tensor, errors: Tensor, mask: Tensor) -> Tensor:
        """Predict the errors at `queries` from the real frames, differentiably and in batches."""
        with full_precision(keys.device):
            gram = self(keys, keys) * mask[:, None] * mask[..., None]
            gram = gram + self.ridge * torch.eye(
                keys.shape[1], device=keys.device, dtype=keys.dtype
            )
            # This waits for no GPU. A batched LU can also fail on a CPU with several threads.
            lower, _ = torch.linalg.cholesky_ex(gram)
            half = torch.linalg.solve_triangular(lower, errors * mask[..., None], upper=False)
            return self(queries, keys) @ torch.linalg.solve_triangular(lower.mT, half, upper=True)


@dataclass(frozen=True)
class Regression:
    """A solved regression, which is called with keys. It works on the CPU, in double precision."""

    kernel: Kernel
    centres: Tensor
    weights: Tensor

    @classmethod
    def fit(cls, kernel: Kernel, keys: Tensor, errors: Tensor, ridge_share: float) -> "Regression":
        """Fit (frames, size) keys to (frames, bands) errors, by the subset of regressors."""
        centres = keys[np.array(evenly_spaced(len(keys), MOST_CENTRES))].double()
        gram, ridge = kernel(centres, centres), ridge_share * float(kernel.ridge)
        identity = torch.eye(len(centres), dtype=gram.dtype)
        if len(centres) == len(keys):
            return cls(
                kernel, centres, torch.linalg.solve(gram + ridge * identity, errors.double())
            )
        normal, right = ridge * gram + 1e-4 * identity, gram.new_zeros(len(gram), errors.shape[1])
        for run in chunks(len(keys), MOST_CENTRES):
            similar = kernel(keys[run.start : run.stop].double(), centres)
            normal += similar.T @ similar
            right += similar.T @ errors[run.start : run.stop].double()
        return cls(kernel, centres, torch.linalg.solve(normal, right))

    def __call__(self, keys: Tensor) -> Tensor:
        return (self.kernel(keys.double(), self.centres) @ self.weights).to(keys.dtype)
