"""An encoder with what retrieval puts behind it: a pooling or a whitening, and a projection."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.errors import UserError
from common.data.examples import ExampleSet
from common.encoding.modality import Modality, joined_groups
from common.models.linear_maps import AffineMap, exact_main_axes
from common.series.modality import SeriesModality
from common.vision.encoders import ImageEncoder
from common.vision.text import text_columns_of

# An encoder with what retrieval puts behind it.

Pooling = Literal["backbone", "flatten", "layers"]


KEPT_LENGTH = 1.5
"""Of the backbone's own embedding, beside the learned one of length 1."""
CORRECTED_FROM = 256


class TextSpace(NamedTuple):
    """The text tower that a model's embeddings can be searched by."""

    features: int
    is_backbones: bool
    """Whether it belongs to the model's own backbone, and that is frozen."""


class Embedder(nn.Module):
    """Embeds a batch of pixels, log-mels or series as (batch, size), not yet of unit length.

    On a frozen SigLIP, that backbone's own embedding is the last part, so any text can find it.
    """

    def __init__(
        self,
        encoder: Any,
        size: int,
        attention: bool,
        pooling: Pooling,
        text: TextSpace | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.attends = attention
        self.flattens = pooling == "flatten"
        self.attention = SelfAttention(encoder.features) if attention else nn.Identity()
        self.size = size
        self.text = AffineMap(text.features, size) if text else None
        """Maps a text tower's output to a query."""
        self.kept: slice | None = None
        """The backbone's own output among its features, where the embedding ends with that."""
        if self.text and text and text.is_backbones and size > text.features:
            self.kept = text_columns_of(encoder)
            size -= text.features
            self.text.weight[size:] = torch.eye(text.features)
        places = encoder.place_count if self.flattens else 1
        self.whitening = None
        if pooling == "layers":
            self.whitening = AffineMap(sum(encoder.group_sizes().values()), size)
        self.projection = nn.Linear(size if self.whitening else places * encoder.features, size)
        if self.whitening:  # so that training starts from the closed form
            nn.init.eye_(self.projection.weight)
            nn.init.zeros_(self.projection.bias)

    def forward(
        self, values: Tensor | None = None, *, features: Tensor | None = None, **mask: Tensor
    ) -> Tensor:
        """Embed a batch of `values`, or the `features` that `encode` has made of them."""
        x = self.encode(values, **mask) if features is None else features
        if self.whitening is not None and self.kept:
            learned = F.normalize(self.projection(self.whitening(x)))
            return torch.cat(
                [learned, KEPT_LENGTH * F.normalize(x[:, self.kept]).to(learned)], dim=1
            )
        if self.whitening is not None:
            return self.projection(self.whitening(x))
        return self.projection(self._pool(self.attention(x)) if self.attends else x)

    def encode(self, values: Tensor | None, **mask: Tensor) -> Tensor:
        """Compute all that depends on the backbone's weights alone."""
        if self.whitening is not None:
            return joined_groups(self.encoder, values, **mask)
        if not (self.attends or self.flattens):
            return self.encoder(values, **mask)
        places = self.encoder.unpooled(values)
        return places if self.attends else self._pool(places)

    def _pool(self, places: Tensor) -> Tensor:
        return places.flatten(1) if self.flattens else self.encoder.pool(places)


class Standardised(nn.Module):
    """An encoder behind the layer that brings its inputs to one scale."""

    def __init__(self, standardise: nn.Module, network: Any) -> None:
        super().__init__()
        self.standardise = standardise
        self.network = network
        self.features = network.features

    def forward(self, values: Tensor, **mask: Tensor) -> Tensor:
        return self.network(self.standardise(values), **mask)

    def layers(self) -> list[nn.Module]:
        return self.network.layers()


def make_encoder(config: Any, modality: Modality, train: ExampleSet | None = None) -> Any:
    """Return the modality's encoder. A new one takes its statistics from `train`."""
    if config.pooling == "layers" and isinstance(modality, SeriesModality):
        return modality.sketched_features(train, config.seed)
    if config.pooling == "layers" or config.captions:
        return modality.fixed_features(train, config.seed)
    standardise, network = modality.networks(train)
    if config.pooling == "flatten" and not isinstance(network, ImageEncoder):
        raise UserError(f"--pooling flatten is for images, and this data is {modality.noun}.")
    return network if isinstance(standardise, nn.Identity) else Standardised(standardise, network)


class CaptionEmbedder(nn.Module):
    """A frozen SigLIP's embeddings of pictures and of texts, each with a linear correction."""

    def __init__(self, encoder: ImageEncoder) -> None:
        super().__init__()
        if not encoder.text_group:
            raise UserError("--captions needs a SigLIP backbone. Leave out --backbone.")
        self.encoder = encoder
        self.kept = text_columns_of(encoder)
        self.size = self.kept.stop - self.kept.start
        features = sum(encoder.group_sizes().values())
        self.whitening = AffineMap(features, CORRECTED_FROM)
        """The main axes of all layers' features, which the pictures' correction reads."""
        self.projection = nn.Linear(CORRECTED_FROM, self.size)
        self.text = Corrected(self.size)
        nn.init.zeros_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(self, values: Tensor | None = None, *, features: Tensor | None = None) -> Tensor:
        """Embed a batch of pixels, or the `features` that `encode` has made of them."""
        x = self.encode(values) if features is None else features
        return F.normalize(x[:, self.kept]) + self.projection(self.whitening(x))

    def encode(self, pixels: Any) -> Tensor:
        """Compute all that depends on the backbone's weights alone."""
        return self.encoder.joined_groups(pixels)


class Corrected(nn.Linear):
    """A linear layer beside a shortcut, which starts as the identity."""

    def __init__(self, features: int) -> None:
        super().__init__(features, features)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SelfAttention(nn.Module):
    """A self-attention block over places (Wang et al. 2018), which starts as the identity."""

    def __init__(self, features: int) -> None:
        super().__init__()
        inner = max(16, features // 8)
        self.norm = nn.LayerNorm(features)
        self.inputs = nn.Linear(features, 3 * inner, bias=False)
        self.output = nn.Linear(inner, features, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, places: Tensor) -> Tensor:
        queries, keys, values = self.inputs(self.norm(places))[:, None].chunk(3, dim=-1)
        return places + self.output(F.scaled_dot_product_attention(queries, keys, values)[:, 0])


# A closed-form embedding: whitening within classes, then the main directions that remain.
#
# What varies among pictures of one thing, such as pose and light, is shrunk. Classes never seen
# vary in the same ways, so they gain too (Mikolajczyk and Matas 2007; Radenovic, Tolias and Chum
# 2019).

FIRST_SCALE = 12
LEAST_RATIO = 0.1
"""As a fraction of the mean one. A feature that is of no use now may be for unseen classes."""


def _residuals(x: Tensor, labels: Tensor) -> Tensor:
    members = F.one_hot(labels.unique(return_inverse=True)[1]).to(x)
    return x - members @ (members.T @ x / members.sum(0)[:, None])


def fisher_weights(x: Tensor, labels: Tensor, count: int) -> Tensor:
    """Weigh standardised features by how well each tells the classes apart. `count` are not 0."""
    total = x.var(0)
    freedom = len(x) - len(labels.unique()) + 1
    within = (_residuals(x, labels).square().sum(0) + total) / freedom + 1e-4
    ratios = (total / within - 1).clamp(min=0)
    weights = ((ratios + LEAST_RATIO * ratios.mean() + 1e-3) / within).sqrt()
    dropped = weights.argsort(descending=True, stable=True)[count:]
    return weights.index_fill(0, dropped, 0)


def within_class_whitening(
    x: Tensor, labels: Tensor, shrinkage: float
) -> Callable[[Tensor], Tensor]:
    """Return the symmetric map that shrinks the directions in which `x` varies within a class.

    A direction is shrunk if that variance is large beside `shrinkage` times the mean one.
    """
    residuals = _residuals(x, labels)
    variances, axes = exact_main_axes(residuals)
    floor = shrinkage * residuals.square().mean().clamp(min=1e-6)
    shrunk = (1 + variances / floor).rsqrt() - 1
    return lambda rows: rows + (rows @ axes.T * shrunk) @ axes


def principal_axes(x: Tensor, count: int) -> Tensor:
    """Return (count, features). Where the rows give too few, random ones sketch what they miss."""
    if (is_used := x.any(0)).sum() <= count:  # nothing need be lost
        return F.one_hot(is_used.nonzero()[:, 0], x.shape[1]).to(x)
    directions = exact_main_axes(x)[1][:count]
    if spare := count - len(directions):
        generator = torch.Generator().manual_seed(0)
        sketch = torch.randn(spare, x.shape[1], generator=generator, dtype=torch.float32).to(x)
        sketch -= sketch @ directions.T @ directions
        directions = torch.cat([directions, sketch / max(spare, len(directions)) ** 0.5])
    return directions


@torch.no_grad()
def start_at_class_means(head: nn.Linear, embeddings: Tensor, labels: Tensor) -> None:
    """Start a classification head as the cosine to each class's mean, times `FIRST_SCALE`."""
    standardised = F.batch_norm(embeddings.cpu(), None, None, training=True)
    sums = torch.zeros(head.weight.shape).index_add_(0, labels.cpu(), standardised)
    head.weight.copy_(F.normalize(sums) * FIRST_SCALE / head.in_features**0.5)
