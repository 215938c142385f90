"""The captioner's own cache of encoded clips. `CachedEncoder` serves every recipe."""

from collections.abc import Sequence

from torch import Tensor

from common.methods.captioning.model import Captioner
from common.models.feature_cache import FeatureCache


class Memory(FeatureCache):
    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model, self.heard = model, self.known

    def listen(
        self, clips: Sequence[int] | Tensor, sound: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        features = self.of([int(clip) for clip in clips], self.model.encode_one, sound, mask)
        inputs = self.model.inputs_from_features(features)
        return inputs["sound"], inputs["mask"]
