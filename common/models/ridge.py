"""Ridge regression on groups of fixed features, with nothing left to tune.

Each group's weight maximises the marginal likelihood (MacKay 1992), and the penalty minimises the
leave-one-out error, which has a closed form (Allen 1974).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import evenly_spaced

PENALTIES = [10 ** (power / 2) for power in range(-7, 4)]
"""As multiples of the kernel's mean eigenvalue."""
MAX_WEIGHED = 800
"""The groups' weights are found from at most this many rows: each round inverts their kernel."""
ROUNDS = 8
PRIOR_STRENGTH = 3.0
"""How many degrees of freedom the prior weights count for."""
MAX_IN_DOUBLE = 2000
ROWS_IN_A_BAND = 512


@dataclass(frozen=True)
class Ridge:
    """A solution. Its scores are `(features - mean) @ weight.T + bias`."""

    mean: Tensor
    weight: Tensor
    bias: Tensor
    loo_scores: Tensor
    """Each row's scores by the solution without that row's fold."""
    shares: list[float]
    """How much each group of features counts. They sum to 1."""
    factors: Tensor | None = None
    """What the centred features were multiplied by, where all outputs share that."""
    penalty: float = 0.0

    def cpu(self) -> "Ridge":
        """Return a copy on the CPU, which can be sent to processes on other devices."""
        tensors: dict[str, Any] = {
            name: var.cpu() for name, var in vars(self).items() if torch.is_tensor(var)
        }
        return replace(self, **tensors)


class RidgeSolver:
    """Fits (rows, features) to (rows, outputs). `features` is overwritten, to save its memory.

    The features come in groups of `sizes`, which are trusted by `priors` until the data says
    otherwise. Rows with the same number in `folds` are left out together.
    """

    def __init__(
        self,
        features: Tensor,
        sizes: Sequence[int],
        priors: Sequence[float],
        targets: Tensor,
        folds: Tensor | None = None,
    ) -> None:
        self._features = features
        self._folds = folds
        self._mean = features.mean(0)
        self._scale = standardise_groups(features.sub_(self._mean), sizes)
        self._bias = targets.double().mean(0)
        self._centred = targets.double() - self._bias
        rows = evenly_spaced(len(features), MAX_WEIGHED)
        sample = features if len(rows) == len(features) else features[rows]
        kernels = torch.stack([gram(part).double() for part in sample.split(list(sizes), 1)])
        self._shares = _weigh_groups(kernels, self._centred[rows], torch.tensor(priors).to(kernels))
        repeats = torch.tensor(sizes).to(features.device)
        self._factors = self._shares.sqrt().to(self._scale).repeat_interleave(repeats)
        features.mul_(self._factors)
        if len(rows) == len(features):
            self._product = torch.tensordot(self._shares, kernels, 1)
        else:  # the smaller of the two
            self._product = gram(features if len(features) <= len(self._mean) else features.T)
        self._spectrum = _spectrum(features, self._product)
        self._penalty, residuals = _best_penalty(*self._spectrum, self._centred, folds)
        self.loo_scores = targets.double() - residuals
        """Each row's leave-one-out scores."""

    def retarget(self, targets: Tensor) -> None:
        """Fit better targets, which the leave-one-out scores have helped to find."""
        first_scores = self.loo_scores - self._bias
        self._bias = targets.mean(0)
        self._centred = targets - self._bias
        self._penalty, residuals = _best_penalty(*self._spectrum, self._centred, self._folds)
        # A row's label has shaped the others' new targets, so only the first scores are held out.
        agreement = ((self._centred - residuals) * first_scores).sum()
        gain = agreement / first_scores.square().sum().clamp(min=1e-12)
        self.loo_scores = self._bias + gain * first_scores

    def solve(self) -> Ridge:
        """Return the solution. The solver is then used up."""
        del self._spectrum
        weight = _weights(self._features, self._product, self._centred, self._penalty)
        return Ridge(
            mean=self._mean,
            weight=weight * self._factors * self._scale,
            bias=self._bias,
            loo_scores=self.loo_scores,
            shares=self._shares.tolist(),
            factors=self._factors * self._scale,
            penalty=float(self._penalty),
        )


def solve_ridge(
    features: Tensor,
    sizes: Sequence[int],
    priors: Sequence[float],
    targets: Tensor,
    folds: Tensor | None = None,
) -> Ridge:
    """Return `RidgeSolver`'s solution for targets that are taken as they are."""
    return RidgeSolver(features, sizes, priors, targets, folds).solve()


def solve_masked(
    features: Tensor,
    sizes: Sequence[int],
    priors: Sequence[float],
    targets: Tensor,
    folds: Tensor,
    known: Tensor,
) -> Ridge:
    """Like `solve_ridge`, but fit each output only to the rows in which it is `known`."""
    mean = features.mean(0)
    shares = [1 / len(sizes)] * len(sizes)
    weight = features.new_zeros(targets.shape[1], len(mean))
    bias = targets.double().mean(0)
    loo_scores = targets.double().clone()
    patterns, numbers = known.unique(dim=1, return_inverse=True)
    for number, is_known in enumerate(patterns.T):
        rows = is_known.nonzero()[:, 0]
        outputs = (numbers == number).nonzero()[:, 0]
        if len(rows) > 1:
            solution = solve_ridge(
                features[rows], sizes, priors, targets[rows][:, outputs], folds[rows]
            )
            weight[outputs] = solution.weight
            loo_scores[rows[:, None], outputs] = solution.loo_scores
            bias[outputs] = solution.bias + (mean - solution.mean) @ solution.weight.T
            shares = solution.shares
    return Ridge(mean, weight, bias, loo_scores, shares)


def gram(x: Tensor) -> Tensor:
    """Return `x @ x.T` in about half the time, by mirroring the part below the diagonal."""
    product = x.new_empty(len(x), len(x))
    for start in range(0, len(x), ROWS_IN_A_BAND):
        stop = start + ROWS_IN_A_BAND
        band = x[start:stop] @ x[:stop].T
        product[start:stop, :stop] = band
        product[:start, start:stop] = band[:, :start].T
    return product


def prior_shifts(targets: Tensor, folds: Tensor) -> Tensor:
    """Return what each row's held-out scores lose because its fold is missing from the mean.

    Leaving an example out makes its class the rarer one. Where the features say little, that alone
    decides, and always against the example: noise would score 0, not 0.5 (Parker et al. 2007).
    """
    targets = targets.double()
    numbers = folds.unique(return_inverse=True)[1]
    centred = targets - targets.mean(0)
    sizes = numbers.bincount()
    sums = centred.new_zeros(len(sizes), targets.shape[1]).index_add_(0, numbers, centred)
    return (sums / (len(targets) - sizes).clamp(min=1)[:, None])[numbers]


def standardise_groups(centred: Tensor, sizes: Sequence[int]) -> Tensor:
    """Give each group a variance of 1, shared evenly by its features, and return the factors."""
    scales = []
    for part in centred.split(list(sizes), 1):
        std = part.square().mean(0).sqrt()
        # A feature that hardly varies here may vary much in new data, and must not then dominate.
        scale = 1 / (std + 0.02 * std.mean() + 1e-5)
        scale /= (scale * std).norm().clamp(min=1)
        part.mul_(scale)
        scales.append(scale)
    return torch.cat(scales)


def _weigh_groups(kernels: Tensor, targets: Tensor, priors: Tensor) -> Tensor:
    """Return each kernel's share, by MacKay's fixed point: its fit over its degrees of freedom."""
    priors = priors / priors.sum()
    rows = len(targets)
    outputs = max(1, int(torch.linalg.matrix_rank(targets)))
    if len(kernels) == 1 or not targets.any():
        return priors
    identity = torch.eye(rows, dtype=kernels.dtype, device=kernels.device)
    shares = priors
    noise = 0.1
    for _ in range(ROUNDS):
        covariance = torch.tensordot(shares, kernels, 1) + noise * identity + 1  # 1 is the bias
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        dual = precision @ targets
        outer = dual @ dual.T * (rows * outputs / (dual * targets).sum())
        fit = kernels.flatten(1) @ outer.flatten()
        freedom = outputs * kernels.flatten(1) @ precision.flatten()
        pull = PRIOR_STRENGTH * priors
        shares = (shares**2 * fit + pull * priors) / (shares * freedom + pull)
        noise *= float(outer.trace() / (outputs * precision.trace()))
        noise = min(1e3, max(1e-3, noise / float(shares.sum())))
        shares = shares / shares.sum()
    return shares


def _spectrum(features: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    """Return the kernel's eigenvalues and eigenvectors, from it or from the features' product."""
    values, vectors = torch.linalg.eigh(
        product.double() if len(product) <= MAX_IN_DOUBLE else product
    )
    if len(product) == len(features):
        return values, vectors
    kept = values > 1e-7 * values[-1]
    return values[kept], features.to(vectors) @ (vectors[:, kept] / values[kept].sqrt())


def _weights(features: Tensor, product: Tensor, targets: Tensor, penalty: Tensor) -> Tensor:
    """Solve in float64. By way of the eigenvectors, the largest eigenvalue magnifies rounding."""
    system = product.to(torch.float64, copy=True)
    system.diagonal().add_(penalty)
    if len(product) == len(features):
        return torch.linalg.solve(system, targets).T.to(features) @ features
    return torch.linalg.solve(system, (features.T @ targets.to(features)).double()).T.to(features)


def _best_penalty(
    values: Tensor, vectors: Tensor, targets: Tensor, folds: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the best of `PENALTIES`, and its held-out residuals."""
    values, targets, count = values.clamp(min=0), targets.to(vectors), len(targets)
    projected = vectors.T @ targets
    squares = vectors.square()
    folds_by_size = [] if folds is None else _folds_by_size(folds)

    def solve(penalty: Tensor) -> tuple[Tensor, Tensor]:
        kept = values / (values + penalty)
        fitted_residuals = targets - vectors @ (kept[:, None] * projected)
        # 1 / count is the bias's part in the fit: it has no penalty, and is refitted too.
        residuals = fitted_residuals / (1 - 1 / count - squares @ kept)[:, None]
        for rows in folds_by_size:  # (folds, size)
            blocks = -(vectors[rows] * kept @ vectors[rows].mT + 1 / count)
            blocks.diagonal(dim1=1, dim2=2).add_(1)
            residuals[rows] = torch.linalg.solve_ex(blocks, fitted_residuals[rows]).result
        return penalty, residuals

    unit = (values.sum() / count).clamp(min=1e-6)
    solutions = (solve(penalty * unit) for penalty in PENALTIES)
    penalty, residuals = min(
        solutions, key=lambda solution: float(solution[1].square().sum().nan_to_num(torch.inf))
    )
    return penalty, residuals.double()


def _folds_by_size(folds: Tensor) -> list[Tensor]:
    """Stack the rows of equally large folds, to solve them at once. A lone row needs no solve."""
    numbers = folds.cpu()
    by_size: dict[int, list[Tensor]] = {}
    for rows in numbers.argsort(stable=True).split(numbers.bincount().tolist()):
        if 1 < len(rows) < len(folds):
            by_size.setdefault(len(rows), []).append(rows)
    return [torch.stack(members).to(folds.device) for members in by_size.values()]


# A ridge solution on any number of examples, from sums that the processes add up.

MAX_FEATURES = 16_384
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
        """Add some examples to the sums."""
        scaled = F.pad((features.to(self.mean) - self.mean) * self.factors * UNIT, (0, 1), value=1)
        rows = torch.cat([scaled, (targets.to(self.bias) - self.bias) * UNIT], dim=1).round()
        self.products.addmm_(rows[:, : self.size].T, rows)

    def solve(self, penalty: float) -> dict[str, Tensor]:
        """Return `mean`, `weight` and `bias`, as a `Ridge` has them. The sums are used up."""
        system, right = self.products.split([self.size, len(self.bias)], dim=1)
        system.diagonal()[:-1].add_(penalty * UNIT**2)
        solution = torch.cholesky_solve(right, torch.linalg.cholesky(system))
        weight = solution[:-1].T * self.factors
        bias = self.bias + solution[-1] / UNIT
        return {"mean": self.mean, "weight": weight, "bias": bias}
