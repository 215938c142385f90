"""The mixer of a blend: where it starts, and the examples that teach it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from common.core.batches import shuffled_batch
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.ridge.blend import Blend

SCALES = [2 ** (power / 4) for power in range(-4, 25)]
MIXER_STRIDE, VALIDATING_STRIDE = 8, 5
"""One example in so many is kept from the network: to teach the mixer, or to validate as well."""


@torch.no_grad()
def start_mixer(
    model: Blend,
    scheme: LabelScheme,
    class_weights: Tensor,
    loss: Callable[[Tensor], Tensor],
    scales: Sequence[float] = SCALES,
) -> None:
    """Start at the scale whose held-out logits have the lowest `loss`. A network counts half."""
    mixer, scale = model.mixer, 1.0
    if scheme.mode != "regression":
        middle = 0.5 if scheme.mode == "multi" else 0.0
        shift = class_weights.clamp(min=1e-6).log()
        scale = min(scales, key=lambda s: float(loss(s * (model.held_out - middle) + shift)))
        mixer.bias.copy_(shift - scale * middle)
    mixer.log_scales.fill_(math.log(0.5))
    mixer.log_scales.view(2 if model.network else 1, -1)[0] = math.log(scale)


class BlendBatches:
    """Batches for a blend with a network, which the examples `for_mixer` are kept from.

    Neither member has then learned those, so they show the mixer how far to trust each.
    """

    def __init__(self, train_size: int, for_mixer: list[int], batch_size: int, seed: int) -> None:
        self.for_mixer = for_mixer
        self.for_network = sorted(set(range(train_size)) - set(for_mixer))
        self.batch_size, self.seed = batch_size, seed

    def __call__(self, step: int) -> list[int]:
        few = max(1, self.batch_size // MIXER_STRIDE)
        parts = (self.for_network, max(1, self.batch_size - few)), (self.for_mixer, few)
        return [
            rows[at]
            for rows, size in parts
            for at in shuffled_batch(len(rows), size, self.seed, step)
        ]
