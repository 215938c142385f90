"""How unlike all that was learned an input is, by the features that the head is given.

Two signs are joined, both after whitening within classes: the distance to the nearest class's mean
(Lee et al. 2018), which tells input of another kind, and the angle to it, which tells a new class.
Series get a third, the highest output of a ridge classifier, and their signs are added up.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import full_precision
from common.encoding.modality import Modality
from common.methods.classifier.drift import HeldOutScores
from common.methods.classifier.settings import InputSettings
from common.models.linear_maps import AffineMap, mean_and_scale

FLAGGED = 0.05
"""The fraction of ordinary inputs that count as unknown."""
MAX_FEATURES = 4096
AXES = 64
MIN_CENTRES = 16
MAX_CENTRES = 256
MIN_EXAMPLES = 10
MAX_EXAMPLES = 800
FOLDS = 5
MINOR_AXES = 400
"""The variance that the main axes leave is taken to be spread over at most so many others."""
ANGLE_WEIGHT = 2
RIDGE_PENALTY = 0.1
"""As a fraction of the examples' mean squared length."""


def subsampled(features: Tensor) -> Tensor:
    """Keep evenly spaced features. Of very many, a part says as much about distances."""
    return features[:, :: math.ceil(int(features.shape[1]) / MAX_FEATURES)]


class Novelty(nn.Module):
    """Subsampled (batch, features) -> (batch,), which is above 0 for an unknown input."""

    mean: Tensor
    scale: Tensor
    axes: Tensor
    centres: Tensor
    usual: Tensor
    inverse_spread: Tensor
    threshold: Tensor

    def __init__(self, features: int, classes: int, has_ridge: bool = False) -> None:
        super().__init__()
        size = subsampled(torch.empty(0, features)).shape[1]
        centres = min(MAX_CENTRES, max(MIN_CENTRES, classes))
        shapes = {"mean": [size], "scale": [size], "axes": [AXES, size], "centres": [centres, size]}
        signs = 3 if has_ridge else 2
        shapes |= {"usual": [signs], "inverse_spread": [signs], "threshold": []}
        self.ridge = AffineMap(size, centres, has_bias=True) if has_ridge else None
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.held_out_scores = HeldOutScores()

    @property
    def is_fitted(self) -> bool:
        return bool(self.inverse_spread.any())

    def forward(self, features: Tensor) -> Tensor:
        return self.joined(self.ood_scores(features)) - self.threshold

    def embed(self, features: Tensor) -> Tensor:
        """Return the features, whitened within the classes."""
        with full_precision(features.device):
            return self._whitened((features.to(self.mean.dtype) - self.mean) * self.scale)

    def ood_scores(self, features: Tensor) -> Tensor:
        """Return (batch, signs): the least log distance, and 1 less the best cosine and output."""
        x = self.embed(features)
        with full_precision(features.device):
            products = x @ self.centres.T
        squared_norms = x.square().sum(1, keepdim=True)
        centre_norms = self.centres.square().sum(1)
        distances = (squared_norms + centre_norms - 2 * products).amin(1).clamp(min=1e-6)
        cosines = (products / (squared_norms * centre_norms + 1e-12).sqrt()).amax(1)
        signs = [distances.log(), 1 - cosines]
        if self.ridge:
            signs.append(1 - self.ridge(features).amax(1).clamp(max=1))
        return torch.stack(signs, dim=1)

    def joined(self, ood_scores: Tensor) -> Tensor:
        """Take a soft maximum, so that either of two signs is enough, or the mean of three."""
        z = (ood_scores - self.usual) * self.inverse_spread
        return z.mean(1) if self.ridge else z.logsumexp(1)

    def _whitened(self, x: Tensor) -> Tensor:
        return x - x @ self.axes.T @ self.axes

    def fit(
        self, features: Tensor, classes: Sequence[int], folds: np.ndarray, new: Tensor | None = None
    ) -> Tensor:
        """Learn the classes, and set the threshold by `new` examples, or else by leaving out folds.

        Return the novelty of those held-out examples, which is 0 if there are too few to tell.
        """
        features = features.to(self.mean)
        labels = self._centre_numbers(features, classes).to(features.device)
        if new is not None:
            self._learn(features, labels)
            ood_scores = self.ood_scores(new.to(self.mean))
        elif len(features) >= MIN_EXAMPLES and len(np.unique(folds)) > 1:
            ood_scores = features.new_zeros(len(features), len(self.usual))
            parts = torch.from_numpy(stratified_group_folds(folds, classes, FOLDS)).to(
                features.device
            )
            for part in parts.unique():
                self._learn(features[parts != part], labels[parts != part])
                ood_scores[parts == part] = self.ood_scores(features[parts == part])
            self._learn(features, labels)
        else:
            return torch.zeros(len(features))
        self.usual.copy_(ood_scores.median(0).values)
        spread = (ood_scores.quantile(0.9, dim=0) - self.usual).clamp(min=1e-3)
        weights = [1, 1, 1] if self.ridge else [1, ANGLE_WEIGHT]
        self.inverse_spread.copy_(torch.tensor(weights).to(spread) / spread)
        scores = self.joined(ood_scores)
        self.threshold.copy_(conformal_threshold(scores))
        self.held_out_scores.keep(scores - self.threshold)
        return (scores - self.threshold).cpu()

    def _centre_numbers(self, features: Tensor, classes: Sequence[int]) -> Tensor:
        """Return the classes or, of too many, the nearest of some evenly spaced examples."""
        if len(set(classes)) <= len(self.centres):
            return torch.tensor(classes)
        x = (features - features.mean(0)) / (features.std(0) + 1e-5)
        return torch.cdist(x, x[:: math.ceil(len(x) / len(self.centres))]).argmin(1)

    def _learn(self, features: Tensor, labels: Tensor) -> None:
        features = features[:: math.ceil(len(features) / MAX_EXAMPLES)]
        labels = labels[:: math.ceil(len(labels) / MAX_EXAMPLES)]
        members = F.one_hot(labels.unique(return_inverse=True)[1]).to(features)
        count, classes = members.shape
        self.mean.copy_(features.mean(0))
        x = features - self.mean
        with full_precision(x.device):
            means = members.T @ x / members.sum(0)[:, None]
            residuals = x - members @ means
            total = x.square().mean(0).sqrt()
            within = ((residuals.square().sum(0) + total.square()) / (count - classes + 1)).sqrt()
            within += 0.02 * total.mean() + 1e-5
            # A feature counts the more, the better it tells the classes apart.
            self.scale.copy_((((total / within).square() - 1).clamp(min=0) + 0.05).sqrt() / within)
            residuals *= self.scale
            values, vectors = torch.linalg.eigh((residuals @ residuals.T).cpu().double())
            kept = min(AXES, (count - classes) // 2, x.shape[1] // 2)
            values = values.flip(0).clamp(min=1e-9)
            vectors = vectors.flip(1)[:, :kept]
            floor = values[kept:].sum() / min(count, x.shape[1], MINOR_AXES)
            removed = 1 - (1 + values[:kept] / floor).rsqrt()
            self.axes.zero_()
            self.axes[:kept] = (vectors * (removed / values[:kept]).sqrt()).T.to(x) @ residuals
            repeated = torch.arange(len(self.centres), device=x.device) % classes
            self.centres.copy_(self._whitened(means * self.scale)[repeated])
            if self.ridge:
                _fit_ridge(self.ridge, features, members[:, repeated])


def _fit_ridge(ridge: AffineMap, features: Tensor, targets: Tensor) -> None:
    mean, scale = mean_and_scale(features)
    x = ((features - mean) * scale).nan_to_num()  # one example has no spread
    kernel = (x @ x.T).cpu().double()
    penalty = RIDGE_PENALTY * kernel.diagonal().mean() + 1e-6
    centred = (targets - targets.mean(0)).cpu().double()
    duals = torch.linalg.solve(kernel + penalty * torch.eye(len(x)), centred).to(x)
    ridge.assign(mean, duals.T @ x * scale.nan_to_num(), targets.mean(0))


def conformal_threshold(scores: Tensor) -> Tensor:
    """Return the held-out score that new ordinary inputs exceed at a rate of at most `FLAGGED`."""
    rank = min(len(scores), math.ceil((len(scores) + 1) * (1 - FLAGGED)))
    return scores.sort().values[rank - 1]


def stratified_group_folds(folds: np.ndarray, classes: Sequence[int], parts: int) -> np.ndarray:
    """Deal whole folds out to so many parts, class by class, and return each example's part."""
    _, firsts, numbers = np.unique(folds, return_index=True, return_inverse=True)
    by_class = np.argsort(np.asarray(classes)[firsts], kind="stable")
    return by_class.argsort()[numbers] % parts


def add_novelty(config: InputSettings, model: Any, modality: Modality) -> Any:
    """Give a model with a `head` the part that tells unknown inputs. Training fills it in."""
    if config.flag_unknown:
        classes, features = model.head.weight.shape
        has_ridge = config.unknown_by_ridge and modality.name == "series"
        model.novelty = Novelty(features, classes, has_ridge)
    return model


def fitted_novelty(model: nn.Module) -> Novelty | None:
    """Return the model's out-of-distribution detector, or None if it has none that is fitted."""
    novelty = getattr(model, "novelty", None)
    return novelty if novelty and novelty.is_fitted else None


@contextmanager
def head_inputs(model: Any) -> Iterator[list[Tensor]]:
    """Collect the subsampled features that this thread's calls of the model give its head."""
    found = []
    thread = threading.get_ident()

    def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:
            found.append(subsampled(inputs[0]))

    with model.head.register_forward_pre_hook(keep):
        yield found
