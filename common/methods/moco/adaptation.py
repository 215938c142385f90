"""Momentum contrast for an adapter on a frozen backbone, with neighbours as the positives."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.methods.moco.model import QueueModel
from common.vision.adapted import PROJECTED, AdaptedEncoder


class Adaptation(QueueModel):
    """Only the adapter learns, and only it has a copy that follows it."""

    def __init__(self, encoder: AdaptedEncoder, queue_size: int) -> None:
        super().__init__()
        self.encoder, self.key = encoder, deepcopy(encoder.adapter).requires_grad_(False)
        self.add_queue(queue_size, encoder.size + PROJECTED)

    def forward(self, query_views: Tensor, key_views: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit queries, and each unit key with the frozen features that it was made of."""
        frozen = self.encoder.projected(key_views)
        queries = self.encoder.adapter(self.encoder.projected(query_views))
        keys = [F.normalize(self.key(frozen).to(frozen.dtype)), F.normalize(frozen)]
        return F.normalize(queries), torch.cat(keys, dim=1)

    def leaders(self) -> list[nn.Parameter]:
        return list(self.encoder.adapter.parameters())
