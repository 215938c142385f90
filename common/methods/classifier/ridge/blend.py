"""A head that is solved in closed form on fixed features, blended with any trained network."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.core.devices import full_precision
from common.methods.classifier.model import Classifier


class RidgeHead(nn.Module):
    """A linear layer whose weights come from `solve_ridge`, and not from gradients."""

    mean: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("weight", torch.zeros(outputs, features))
        self.register_buffer("bias", torch.zeros(outputs))

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features.device):
            return (features.to(self.mean.dtype) - self.mean) @ self.weight.T + self.bias


class Mixer(nn.Module):
    """Scales each member's scores and adds them up, which also calibrates them.

    Exclusive classes share one scale and have a fixed bias, so that few examples are enough.
    """

    bias: Tensor

    def __init__(self, members: int, outputs: int, is_exclusive: bool) -> None:
        super().__init__()
        self.log_scales = nn.Parameter(torch.zeros(members * (1 if is_exclusive else outputs)))
        self.bias = (nn.Buffer if is_exclusive else nn.Parameter)(torch.zeros(outputs))

    def forward(self, scores: list[Tensor]) -> Tensor:
        scales = self.log_scales.exp().view(len(scores), 1, -1)
        return (scales * torch.stack([own.to(scales.dtype) for own in scores])).sum(0) + self.bias


@dataclass(frozen=True)
class BlendShape:
    features: int
    outputs: int
    is_exclusive: bool


class Blend(nn.Module):
    """Gives the logits of a batch, as `Classifier` does."""

    held_out: Tensor
    """The head's scores for each training example, had it been solved without that example."""

    def __init__(self, encoder: Any, shape: BlendShape, network: Classifier | None) -> None:
        super().__init__()
        self.encoder, self.network = encoder, network
        self.head = RidgeHead(shape.features, shape.outputs)
        self.mixer = Mixer(2 if network else 1, shape.outputs, shape.is_exclusive)

    def features(self, values: Tensor | None, **mask: Tensor) -> Tensor:
        return torch.cat(list(self.encoder.groups(values, **mask).values()), dim=1)

    def forward(
        self,
        values: Tensor | None = None,
        *,
        scores: Tensor | None = None,
        places: Tensor | None = None,
        for_mixer: Tensor | None = None,
        **mask: Tensor,
    ) -> Tensor:
        """Return (batch, outputs) logits.

        Given the head's `scores`, or training examples' `places` in `held_out`, no features are
        computed. Rows that are not `for_mixer` get the network's own logits, which alone teach it.
        """
        if places is not None:
            scores = self.held_out[places]
        if scores is None:
            scores = self.head(self.features(values, **mask))
        if self.network is None:
            return self.mixer([scores])
        own = self.network(values, **mask)
        logits = self.mixer([scores, own.detach()])
        if for_mixer is None:
            return logits
        return torch.where(for_mixer[:, None], logits, own.to(logits.dtype))
