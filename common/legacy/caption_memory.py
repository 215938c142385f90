"""The captioner's own cache of encoded clips."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.legacy.feature_cache import FeatureCache
from common.methods.captioning.model import Captioner


class Memory(FeatureCache):
    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model, self.heard = model, self.known

    def listen(
        self, clips: Sequence[int] | Tensor, sound: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        features = self.of([int(clip) for clip in clips], self._encode_one, sound, mask)
        masks = [row.new_ones(len(row), dtype=torch.bool) for row in features]
        return pad_sequence(features, batch_first=True), pad_sequence(masks, batch_first=True)

    def _encode_one(self, sound: Tensor, mask: Tensor) -> Tensor:
        return self.model.encode(sound[mask][None], mask[mask][None])[0]
