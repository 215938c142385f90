"""An image encoder with what retrieval puts behind it."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from common.vision.encoders import ImageEncoder

Pooling = Literal["backbone", "flatten"]


class Embedder(nn.Module):
    """uint8 (batch, height, width, 3) -> (batch, size), not yet of unit length."""

    def __init__(self, encoder: ImageEncoder, size: int, attention: bool, pooling: Pooling) -> None:
        super().__init__()
        self.encoder, self.attends, self.flattens = encoder, attention, pooling == "flatten"
        self.attention = SelfAttention(encoder.features) if attention else nn.Identity()
        places = encoder.place_count if self.flattens else 1
        self.projection = nn.Linear(places * encoder.features, size)
        self.seen_size = encoder.features * (encoder.place_count if attention else places)

    def forward(self, pixels: Tensor, seen: bool = False) -> Tensor:
        """With `seen`, `pixels` is from `see`."""
        x = pixels if seen else self.see(pixels)
        return self.projection(self._pool(self.attention(x)) if self.attends else x)

    def see(self, pixels: Tensor) -> Tensor:
        """As far as the encoder's weights alone decide."""
        places = self.encoder.unpooled(pixels)
        return places if self.attends else self._pool(places)

    def _pool(self, places: Tensor) -> Tensor:
        return places.flatten(1) if self.flattens else self.encoder.pool(places)


class SelfAttention(nn.Module):
    """Every place looks at all others (Wang et al. 2018). It starts out changing nothing."""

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
