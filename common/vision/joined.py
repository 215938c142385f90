"""Two backbones side by side, whose features a linear probe weighs."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from common.vision.encoders import ImageEncoder
from common.vision.files import Framing

JOINED = "joined"
SECOND = "second "
"""What the names of the second backbone's groups begin with."""


class JoinedEncoder(ImageEncoder):
    """Takes pictures as the second backbone does, and resizes them for the first."""

    def __init__(self, first: ImageEncoder, second: ImageEncoder) -> None:
        super().__init__(second.framing, 0, 1)
        self.first = first
        self.second = second
        self.assets: Mapping[str, Any] = {JOINED: [first.assets, second.assets]}
        self.place_count = 1
        self.features = first.features + second.features

    @property
    def members(self) -> list[ImageEncoder]:
        return [self.first, self.second]

    @property
    def text_group(self) -> str | None:
        return SECOND + self.second.text_group if self.second.text_group else self.first.text_group

    def frame(self, framing: Framing) -> None:
        self.framing = framing
        self.second.frame(framing)
        if framing.width:
            width = round(framing.width * self.first.framing.size / framing.size)
            self.first.frame(replace(self.first.framing, width=width))

    def unpooled(self, pixels: Tensor) -> Tensor:
        return torch.cat([member(member.resized(pixels)) for member in self.members], dim=1)[
            :, None
        ]

    def groups(self, pixels: Tensor) -> dict[str, Tensor]:
        first, second = (member.groups(member.resized(pixels)) for member in self.members)
        return first | {SECOND + name: group for name, group in second.items()}

    def layers(self) -> list[nn.Module]:
        """Pair the layers from the output backwards, so that both have the same rates there."""
        pairs = zip_longest(*(member.layers()[::-1] for member in self.members))
        present = ([layer for layer in pair if layer is not None] for pair in reversed(list(pairs)))
        return [nn.ModuleList(layers) for layers in present]
