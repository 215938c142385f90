"""A ridge solution on any number of examples, from sums that the processes add up."""

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_FEATURES = 16_384
"""Their products then take 2 GB."""
UNIT = 2.0**17
"""Values count in whole parts of 1 / UNIT. Sums of whole numbers are exact in float64, so they
have the same bits in any order, and on any number of processes."""


class RidgeSums:
    """Takes the features' `mean` and `factors`, and the targets' `bias`, from a sample."""

    def __init__(self, mean: Tensor, factors: Tensor, bias: Tensor, device: torch.device) -> None:
        self.mean, self.factors, self.bias = (t.to(device).double() for t in (mean, factors, bias))
        self.size = len(mean) + 1  # the last feature is a constant, for the bias
        self.products = self.mean.new_zeros(self.size, self.size + len(bias))
        """Of each feature with each feature, and then with each target."""

    def add(self, features: Tensor, targets: Tensor) -> None:
        scaled = F.pad((features.to(self.mean) - self.mean) * self.factors * UNIT, (0, 1), value=1)
        rows = torch.cat([scaled, (targets.to(self.bias) - self.bias) * UNIT], dim=1).round()
        self.products.addmm_(rows[:, : self.size].T, rows)

    def solve(self, penalty: float) -> dict[str, Tensor]:
        """Return `mean`, `weight` and `bias`, as a `Ridge` has them. The sums are used up."""
        system, right = self.products.split([self.size, len(self.bias)], dim=1)
        system.diagonal()[:-1].add_(penalty * UNIT**2)
        solution = torch.cholesky_solve(right, torch.linalg.cholesky(system))
        weight, bias = solution[:-1].T * self.factors, self.bias + solution[-1] / UNIT
        return {"mean": self.mean, "weight": weight, "bias": bias}
