"""The kernel of a conversion's regression, as training learns it.

Each frame has a key of unit length, which says what sound it is. Frames with near keys are taken to
have near errors. `regression.py` solves the same regression for a whole voice.
"""

import torch
from torch import Tensor, nn

from common.core.devices import full_precision
from common.methods.vae.envelope.regression import NARROW, WIDE, Kernel


class LearnedKernel(nn.Module):
    """A sum of a constant, a linear, a wide and a narrow kernel. Training learns their weights."""

    PACE = 3.0
    """These few weights must move further than the network's, at the same learning rate."""

    def __init__(self) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(4))

    @property
    def weights(self) -> list[Tensor]:
        """The fields of a `Kernel`."""
        factors = (self.PACE * self.log_weights).exp()
        return [usual * factor for usual, factor in zip(Kernel(), factors, strict=True)]

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        linear, wide, narrow, _ = self.weights
        cosine = queries @ keys.mT
        near = wide * torch.exp(WIDE * (cosine - 1)) + narrow * torch.exp(NARROW * (cosine - 1))
        return 1 + linear * cosine + near

    def regress(self, queries: Tensor, keys: Tensor, errors: Tensor, mask: Tensor) -> Tensor:
        """Predict the errors at `queries` from the real frames, differentiably and in batches."""
        with full_precision(keys.device):
            gram = self(keys, keys) * mask[:, None] * mask[..., None]
            gram = gram + self.weights[-1] * torch.eye(
                keys.shape[1], device=keys.device, dtype=keys.dtype
            )
            # This waits for no GPU. A batched LU can also fail on a CPU with several threads.
            lower, _ = torch.linalg.cholesky_ex(gram)
            half = torch.linalg.solve_triangular(lower, errors * mask[..., None], upper=False)
            return self(queries, keys) @ torch.linalg.solve_triangular(lower.mT, half, upper=True)
