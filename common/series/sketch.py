"""The fixed features of series, folded into few enough to be compared and indexed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.keys import key
from common.encoding.modality import joined_groups
from common.models.linear_maps import mean_and_scale, tamed
from common.models.masked import pad_batch
from common.series.features import FixedFeatures

SIZE = 2048
SERIES_AT_ONCE = 8


class SketchedFeatures(nn.Module):
    """Adds the standardised features up with random signs (Charikar et al. 2002).

    That keeps the distances between all series. Main axes would keep only those of the kinds that
    training has seen.
    """

    mean: Tensor
    scale: Tensor
    """With the sign."""

    def __init__(self, features: FixedFeatures) -> None:
        super().__init__()
        self.fixed = features
        count = sum(features.group_sizes().values())
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("scale", torch.zeros(count))

    @torch.no_grad()
    def adapt(self, examples: Sequence[np.ndarray], seed: int) -> None:
        """Take each feature's mean and spread from some series, and draw the signs."""
        runs = chunks(len(examples), SERIES_AT_ONCE)
        batches = (pad_batch(examples[run.start : run.stop]) for run in runs)
        mean, scale = mean_and_scale(torch.cat([joined_groups(self.fixed, **b) for b in batches]))
        generator = torch.Generator().manual_seed(key(seed, "sketch"))
        self.mean.copy_(mean)
        self.scale.copy_(scale * (2 * torch.randint(2, scale.shape, generator=generator) - 1))

    def groups(self, values: Tensor, **mask: Tensor) -> dict[str, Tensor]:
        """Return the one group, (batch, `SIZE`)."""
        x = tamed((joined_groups(self.fixed, values, **mask) - self.mean) * self.scale)
        folds = math.ceil(len(self.mean) / SIZE)
        return {"sketch": F.pad(x, (0, -len(self.mean) % SIZE)).reshape(-1, folds, SIZE).sum(1)}

    def group_sizes(self) -> dict[str, int]:
        return {"sketch": SIZE}

    def layers(self) -> list[nn.Module]:
        return []
