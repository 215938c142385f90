"""WiSE-FT (Wortsman et al. 2022): a linear probe on weights between pretrained and fine-tuned ones.

A few hundred pictures are soon overfitted. Half way back to its pretrained weights, an encoder
keeps what it has gained on them, and is still robust to other light and backgrounds.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from common.core.evaluation import Evaluator
from common.models.pretrained import freeze

DROPOUT = 0.2
HEAD_GAIN = 10.0
"""Under Adam, the new head learns so many times as fast as the encoder."""


class TunedCopy(nn.Module):
    """A copy of a probe's encoder, which learns beneath a linear head of its own.

    The original is frozen. Only it is evaluated and exported.
    """

    def __init__(self, original: Any, outputs: int) -> None:
        super().__init__()
        self.encoder = deepcopy(original)
        self.dropout = nn.Dropout(DROPOUT)
        self.head = nn.Linear(original.features, outputs)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self._pretrained = deepcopy(original.state_dict())
        freeze(original)

    def forward(self, values: Tensor) -> Tensor:
        return HEAD_GAIN * self.head(self.dropout(self.encoder(values)))

    @property
    def has_learned(self) -> bool:
        """Whether it has had an update."""
        return bool(self.head.bias.any())

    def interpolated(self, share: float) -> dict[str, Tensor]:
        """Return the weights that lie this far from the pretrained ones towards its own."""
        return {
            name: torch.lerp(self._pretrained[name].to(tuned), tuned, share)
            for name, tuned in self.encoder.state_dict().items()
            if tuned.is_floating_point()
        }


def solve_again(
    model: Any, weights: dict[str, Tensor], start: Callable[[Evaluator], None], evaluator: Evaluator
) -> None:
    """Give a probe's encoder these weights, and every process the head that `start` then solves."""
    model.encoder.load_state_dict(weights, strict=False)

    def move_probe(device: torch.device) -> None:
        for part in filter(None, (model.head, model.mixer, model.noise)):
            part.to(device)
        for name, buffer in list(model.named_buffers(recurse=False)):
            setattr(model, name, buffer.to(device))

    def probe_weights() -> dict[str, Tensor]:
        tensors = model.state_dict().items()
        return {n: t.cpu() for n, t in tensors if not n.startswith(("encoder.", "tuned."))}

    move_probe(torch.device("cpu"))  # where a run's start finds it
    try:
        start(evaluator)
        model.load_state_dict(evaluator.once(probe_weights), strict=False)
    finally:
        move_probe(evaluator.device)
