"""An image encoder with what retrieval puts behind it."""

from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from common.models.affine import AffineMap
from common.vision.encoders import ImageEncoder

Pooling = Literal["backbone", "flatten", "layers"]


class Embedder(nn.Module):
    """Embeds uint8 (batch, height, width, 3) as (batch, size), not yet of unit length."""

    def __init__(self, encoder: ImageEncoder, size: int, attention: bool, pooling: Pooling) -> None:
        super().__init__()
        self.encoder, self.attends, self.flattens = encoder, attention, pooling == "flatten"
        self.attention = SelfAttention(encoder.features) if attention else nn.Identity()
        self.size = size
        places = encoder.place_count if self.flattens else 1
        self.whitening = None
        if pooling == "layers":
            self.whitening = AffineMap(sum(encoder.group_sizes().values()), size)
        self.projection = nn.Linear(size if self.whitening else places * encoder.features, size)
        if self.whitening:  # so that training starts from the closed form
            nn.init.eye_(self.projection.weight)
            nn.init.zeros_(self.projection.bias)

    def forward(self, values: Tensor | None = None, *, features: Tensor | None = None) -> Tensor:
        """Embed a batch of pixels, or the `features` that `encode` has made of them."""
        x = self.encode(values) if features is None else features
        if self.whitening:
            return self.projection(self.whitening(x))
        return self.projection(self._pool(self.attention(x)) if self.attends else x)

    def encode(self, pixels: Any) -> Tensor:
        """Compute all that depends on the backbone's weights alone."""
        if self.whitening:
            return self.encoder.joined_groups(pixels)
        places = self.encoder.unpooled(pixels)
        return places if self.attends else self._pool(places)

    def _pool(self, places: Tensor) -> Tensor:
        return places.flatten(1) if self.flattens else self.encoder.pool(places)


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
