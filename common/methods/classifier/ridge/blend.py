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
    has_label_noise: bool


class NoisyLabels(nn.Module):
    """Turns the logits of the true class into those of the label that would be written.

    Nothing tells a wrong label from an outcome that is partly chance, and only this is right for
    both. Training learns the true class, so it applies in evaluation mode alone.
    """

    chances: Tensor
    """For each class, that a label is drawn at random and names it. All are 0 for clean labels."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("chances", torch.zeros(classes))

    def forward(self, logits: Tensor) -> Tensor:
        if self.training:
            return logits
        rate = self.chances.sum()
        written = ((1 - rate) * logits.softmax(1) + self.chances).clamp(min=1e-30).log()
        return torch.where(rate > 0, written, logits)


class Blend(nn.Module):
    """Gives the logits of a batch, as `Classifier` does."""

    held_out: Tensor
    """The head's scores for each training example, had it been solved without that example."""

    def __init__(self, encoder: Any, shape: BlendShape, network: Classifier | None) -> None:
        super().__init__()
        self.noise = NoisyLabels(shape.outputs) if shape.has_label_noise else None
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
            logits = self.mixer([scores])
        else:
            own = self.network(values, **mask)
            logits = self.mixer([scores, own.detach()])
            if for_mixer is not None:
                logits = torch.where(for_mixer[:, None], logits, own.to(logits.dtype))
        return self.noise(logits) if self.noise else logits
