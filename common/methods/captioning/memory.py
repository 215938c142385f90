"""Hearing a clip only once, where the encoder is frozen and nothing is augmented."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.methods.captioning.model import Captioner
from common.models.feature_cache import Encodings


class Memory(Encodings):
    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model, self.heard = model, self.known

    def listen(
        self, clips: Sequence[int] | Tensor, sound: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What `Captioner.listen` gives. `clips` holds a number for each recording."""
        rows = self.of([int(clip) for clip in clips], self._one, sound, mask)
        real = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
        return pad_sequence(rows, batch_first=True), pad_sequence(real, batch_first=True)

    def _one(self, sound: Tensor, mask: Tensor) -> Tensor:
        return self.model.listen(sound[mask][None], mask[mask][None])[0]
