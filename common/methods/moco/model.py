"""MoCo's two encoders and its queue (He et al. 2020), with v2's MLP head (Chen et al. 2020)."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.methods.moco.grouped_norm import GroupedNorm1d, allow_groups, in_groups
from common.vision.encoders import ImageEncoder

FEWEST_FOR_STATISTICS = 8


class QueueModel(nn.Module):
    """A query encoder, a key encoder that follows it, and the newest keys."""

    encoder: Any
    key: Any
    queue: Tensor
    """(queue size, key size), the oldest first."""

    def add_queue(self, length: int, size: int) -> None:
        self.register_buffer("queue", F.normalize(torch.randn(length, size)))

    def layers(self) -> list[nn.Module]:
        return self.encoder.layers()

    def leaders(self) -> list[nn.Parameter]:
        """Return the weights that those of the key encoder follow."""
        raise NotImplementedError

    @torch.no_grad()
    def momentum_update(self, momentum: float) -> None:
        """Set key = momentum x key + (1 - momentum) x query, for each weight."""
        leaders: list[Tensor] = [*self.leaders()]
        torch._foreach_lerp_(list(self.key.parameters()), leaders, 1 - momentum)

    def enqueue(self, keys: Tensor) -> None:
        self.queue.copy_(torch.cat([self.queue, keys])[-len(self.queue) :])


class MoCo(QueueModel):
    def __init__(
        self,
        encoder: ImageEncoder,
        head_width: int,
        size: int,
        queue_size: int,
        group_size: int,
        head_norm: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.group_size = encoder, group_size
        self.head = nn.Sequential(
            _Standardise(encoder.features, affine=False) if head_norm else nn.Identity(),
            nn.Linear(encoder.features, head_width),
            nn.SiLU() if head_norm else nn.ReLU(),
            nn.Linear(head_width, size),
        )
        self.key = deepcopy(nn.Sequential(encoder, self.head)).requires_grad_(False)
        self.add_queue(queue_size, size)
        self._takes_groups = allow_groups(self)

    def forward(self, query_views: Tensor, key_views: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit queries and keys. BatchNorm sees groups of `group_size`, as one GPU's did."""
        groups = max(1, len(query_views) // self.group_size)
        size, rest = divmod(len(query_views), groups)
        # A CPU is faster group by group, within its caches.
        if (
            self._takes_groups
            and not (query_views.is_cpu or rest)
            and size >= FEWEST_FOR_STATISTICS
        ):
            with in_groups(self, groups):
                query, key = self.head(self.encoder(query_views)), self.key(key_views)
            return F.normalize(query), F.normalize(key)
        queries = [self.head(self.encoder(views)) for views in query_views.tensor_split(groups)]
        keys = [self.key(views) for views in key_views.tensor_split(groups)]
        return F.normalize(torch.cat(queries)), F.normalize(torch.cat(keys))

    def layers(self) -> list[nn.Module]:
        return [*self.encoder.layers(), self.head]

    def leaders(self) -> list[nn.Parameter]:
        return [*self.encoder.parameters(), *self.head.parameters()]


class _Standardise(GroupedNorm1d):
    """A BatchNorm that uses its running statistics where a batch is too small to have its own."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) < FEWEST_FOR_STATISTICS:
            assert self.running_mean is not None and self.running_var is not None
            return (x - self.running_mean) / (self.running_var + self.eps).sqrt()
        return super().forward(x)
