"""A head for one example of each class, where no example can be left out to guide or calibrate it.

A ridge head on augmented views tells look-alikes apart, but leans on details that another camera
or background changes. So it is averaged with the cosine to each class's prototype (Snell et al.
2017) in the encoder's own summary of a picture.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from common.models.ridge import Ridge

PROTOTYPE_SHARE = 0.55


def with_prototypes(
    ridge: Ridge, features: Tensor, sizes: Mapping[str, int], targets: Tensor
) -> Ridge:
    """Average the head with one of prototypes. `features` has each view's rows in turn.

    A training example then scores about 1 more for its own class than for the others.
    """
    targets = targets.to(features).repeat(len(features) // len(targets), 1)

    def with_unit_margin(weight: Tensor) -> Tensor:
        scores = (features - ridge.mean) @ weight.T
        return weight / ((scores * targets).sum(1) - scores.mean(1)).mean().clamp(min=1e-12)

    weight = with_unit_margin(ridge.weight)
    bias = torch.zeros_like(ridge.bias)
    summaries = [name for name in sizes if name == "output" or name.endswith("/class")]
    if summaries:
        groups = torch.arange(features.shape[1]).split(list(sizes.values()))
        columns = groups[list(sizes).index("output" if "output" in sizes else summaries[-1])]
        origin = ridge.mean[columns] / 2  # other photographs share little of these ones' mean
        prototypes = torch.zeros_like(weight)
        prototypes[:, columns] = F.normalize(targets.T @ (features[:, columns] - origin))
        prototypes = PROTOTYPE_SHARE * with_unit_margin(prototypes)
        weight = (1 - PROTOTYPE_SHARE) * weight + prototypes
        bias = (prototypes[:, columns] @ origin).to(bias)
    return replace(ridge, weight=weight, bias=bias - bias.mean())


def assumed_scores(targets: Tensor, smoothed: Tensor) -> Tensor:
    """Return stand-ins for leave-one-out scores, on which calibration ends at a usual scale.

    That scale grows with the classes. It was measured on products, satellite images and CIFAR-10.
    """
    scale = 4 + 2.2 * math.log(targets.shape[1])
    margin = math.log(float(smoothed.max()) / max(float(smoothed.min()), 1e-4))
    return targets.double() * margin / scale
