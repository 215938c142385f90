"""The query encoder, the key encoder and the queue, in each of MoCo's three modes."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from common.methods.moco.settings import ViewSettings
from common.models.pretrained import freeze
from common.vision import auto as vision
from common.vision.adapted import PROJECTED, AdaptedEncoder, Projection
from common.vision.backbones import load_pretrained
from common.vision.banded import BandedEncoder
from common.vision.encoders import ImageEncoder

# BatchNorm over several groups of a batch in one pass, which a GPU needs to stay busy.


class GroupedNorm(_BatchNorm):
    """Gives a BatchNorm the results and the statistics of `groups` passes, one after the other.

    It lays the groups side by side, as if they were more channels (Hoffer et al. 2017).
    """

    groups = 1

    def forward(self: Any, x: Tensor) -> Tensor:
        groups = self.groups
        channels = x.shape[1]
        if groups == 1 or not self.training:
            return super().forward(x)
        last = x.movedim(1, -1).unflatten(0, (groups, -1))  # (groups, batch, ..., channels)
        wide = last.movedim(0, -2).flatten(-2).movedim(-1, 1)
        gain, bias = (
            parameter if parameter is None else parameter.repeat(groups)
            for parameter in (self.weight, self.bias)
        )
        mean, variance = self.running_mean.new_zeros(2, groups * channels)
        normed = F.batch_norm(wide, mean, variance, gain, bias, True, 1.0, self.eps)
        kept = (1 - self.momentum) ** groups
        shares = self._shares(mean)
        with torch.no_grad():
            self.running_mean.addmv_(mean.view(groups, channels).T, shares, beta=kept)
            self.running_var.addmv_(variance.view(groups, channels).T, shares, beta=kept)
        apart = normed.movedim(1, -1).unflatten(-1, (groups, channels)).movedim(-2, 0)
        return apart.flatten(0, 1).movedim(-1, 1)

    def _shares(self: Any, like: Tensor) -> Tensor:
        """Return how much of each group's statistics is left in the running ones at the end."""
        if (key := (self.groups, like.device)) not in vars(self).setdefault("_known_shares", {}):
            ages = torch.arange(self.groups - 1, -1, -1, device=like.device, dtype=like.dtype)
            self._known_shares[key] = self.momentum * (1 - self.momentum) ** ages
        return self._known_shares[key]


class GroupedNorm1d(GroupedNorm, nn.BatchNorm1d):
    """For (batch, channels)."""


class GroupedNorm2d(GroupedNorm, nn.BatchNorm2d):
    """For (batch, channels, height, width)."""


def allow_groups(model: nn.Module) -> bool:
    """Let the plain BatchNorms take groups. Return whether the model has no other kind."""
    norms = [part for part in model.modules() if isinstance(part, _BatchNorm)]
    for norm in norms:
        if type(norm) is nn.BatchNorm2d and norm.momentum and norm.track_running_stats:
            norm.__class__ = GroupedNorm2d
    return all(isinstance(norm, GroupedNorm) for norm in norms)


@contextmanager
def in_groups(model: nn.Module, groups: int) -> Iterator[None]:
    """Have the model's BatchNorms treat a batch as so many groups, within this block."""
    norms = [part for part in model.modules() if isinstance(part, GroupedNorm)]
    for norm in norms:
        norm.groups = groups
    try:
        yield
    finally:
        for norm in norms:
            norm.groups = 1


# MoCo's two encoders and its queue (He et al. 2020), with v2's MLP head (Chen et al. 2020).

MIN_FOR_STATISTICS = 8


class QueueModel(nn.Module):
    """A query encoder, a key encoder that follows it, and the newest keys."""

    encoder: Any
    key: Any
    queue: Tensor
    """(queue size, key size), the oldest first."""

    def add_queue(self, length: int, size: int) -> None:
        """Give the model a queue of random unit keys."""
        self.register_buffer("queue", F.normalize(torch.randn(length, size)))

    def layers(self) -> list[nn.Module]:
        """Return the parts from input to output, for `--layer-decay`."""
        return self.encoder.layers()

    def online_parameters(self) -> list[nn.Parameter]:
        """Return the weights that those of the key encoder follow."""
        raise NotImplementedError

    @torch.no_grad()
    def momentum_update(self, momentum: float) -> None:
        """Set key = momentum x key + (1 - momentum) x query, for each weight."""
        online_parameters: list[Tensor] = [*self.online_parameters()]
        torch._foreach_lerp_(list(self.key.parameters()), online_parameters, 1 - momentum)

    def enqueue(self, keys: Tensor) -> None:
        """Add a batch's keys to the queue, and drop the oldest."""
        self.queue.copy_(torch.cat([self.queue, keys])[-len(self.queue) :])


class MoCo(QueueModel):
    """A query encoder with an MLP head, and a key encoder that follows both."""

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
        self.encoder = encoder
        self.group_size = group_size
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
        if self._takes_groups and not (query_views.is_cpu or rest) and size >= MIN_FOR_STATISTICS:
            with in_groups(self, groups):
                query = self.head(self.encoder(query_views))
                key = self.key(key_views)
            return F.normalize(query), F.normalize(key)
        queries = [self.head(self.encoder(views)) for views in query_views.tensor_split(groups)]
        keys = [self.key(views) for views in key_views.tensor_split(groups)]
        return F.normalize(torch.cat(queries)), F.normalize(torch.cat(keys))

    def layers(self) -> list[nn.Module]:
        return [*self.encoder.layers(), self.head]

    def online_parameters(self) -> list[nn.Parameter]:
        return [*self.encoder.parameters(), *self.head.parameters()]


class _Standardise(GroupedNorm1d):
    """A BatchNorm that uses its running statistics where a batch is too small to have its own."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) < MIN_FOR_STATISTICS:
            assert self.running_mean is not None and self.running_var is not None
            return (x - self.running_mean) / (self.running_var + self.eps).sqrt()
        return super().forward(x)


# Momentum contrast for an adapter on a frozen backbone, with neighbours as the positives.


class Adaptation(QueueModel):
    """Only the adapter learns, and only it has a copy that follows it."""

    def __init__(self, encoder: AdaptedEncoder, queue_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.key = deepcopy(encoder.adapter).requires_grad_(False)
        self.add_queue(queue_size, encoder.size + PROJECTED)

    def forward(self, query_views: Tensor, key_views: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit queries, and each unit key with the frozen features that it was made of."""
        frozen = self.encoder.projected(key_views)
        queries = self.encoder.adapter(self.encoder.projected(query_views))
        keys = [F.normalize(self.key(frozen).to(frozen.dtype)), F.normalize(frozen)]
        return F.normalize(queries), torch.cat(keys, dim=1)

    def online_parameters(self) -> list[nn.Parameter]:
        return list(self.encoder.adapter.parameters())


# A frozen teacher in the key encoder's place (Fang et al. 2021).


class Teacher(nn.Module):
    """Gives the main axes of several of an encoder's layers."""

    def __init__(self, backbone: ImageEncoder) -> None:
        super().__init__()
        self.backbone = backbone
        self.projection = Projection(backbone)
        freeze(self)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.projection.of(self.backbone, inputs)


def make_teacher(config: ViewSettings, student: Any) -> Teacher | None:
    """Load `--teacher` at its own size or, as DINOv2 takes any, at about the student's."""
    if not config.teacher:
        return None
    size = None
    if config.teacher in vision.DINOV2:
        size = next((size for size in vision.SIZES if size >= student.framing.size), None)
    teacher = load_pretrained(config.teacher, size, flag="--teacher")
    if student.framing.bands and not teacher.framing.bands:
        teacher = BandedEncoder(teacher, student.framing.bands)
    return Teacher(teacher)


class Distillation(QueueModel):
    """A student as the query encoder, and a frozen teacher as the key encoder."""

    def __init__(self, student: AdaptedEncoder, teacher: Teacher, queue_size: int) -> None:
        super().__init__()
        self.encoder = student
        self.key = teacher
        self.add_queue(queue_size, PROJECTED)

    def forward(self, query_views: Tensor, key_views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the student's unit queries, and the teacher's unit keys."""
        queries = self.encoder.adapter(self.encoder.projected(query_views))
        return F.normalize(queries), F.normalize(self.key(key_views))

    def momentum_update(self, momentum: float) -> None:
        """Do nothing: a teacher follows no one."""
