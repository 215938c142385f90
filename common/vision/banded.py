"""A backbone for red, green and blue, on pictures with any number of bands."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from common.vision.encoders import ImageEncoder
from common.vision.files import Bands, Framing

BANDED = "banded"


class BandedEncoder(ImageEncoder):
    """Encodes each three bands with the same backbone, and puts their features side by side."""

    def __init__(self, backbone: ImageEncoder, bands: Bands) -> None:
        super().__init__(replace(backbone.framing, bands=bands), 0, 1)
        self.backbone = backbone
        self.is_trained = backbone.is_trained
        self.assets: Mapping[str, Any] = {BANDED: backbone.assets, "bands": asdict(bands)}
        self.place_count = 1
        self.features = backbone.features * bands.channels // 3

    def frame(self, framing: Framing) -> None:
        self.framing = framing
        self.backbone.frame(replace(framing, bands=None))

    def unpooled(self, pixels: Tensor) -> Tensor:
        return self._side_by_side(self.backbone(self._as_batch(pixels)))[:, None]

    def groups(self, pixels: Tensor) -> dict[str, Tensor]:
        groups = self.backbone.groups(self._as_batch(pixels))
        return {name: self._side_by_side(group) for name, group in groups.items()}

    def whole_and_patches(self, pixels: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        groups, patches = self.backbone.whole_and_patches(self._as_batch(pixels))
        patches = patches.unflatten(0, (-1, self.framing.shape[2] // 3)).transpose(1, 2).flatten(2)
        return {name: self._side_by_side(group) for name, group in groups.items()}, patches

    def layers(self) -> list[nn.Module]:
        return self.backbone.layers()

    def adapt(self, pixels: Tensor) -> None:
        self.backbone.adapt(self._as_batch(pixels))

    def _as_batch(self, pixels: Tensor) -> Tensor:
        """(batch, height, width, 3 x threes) -> (batch x threes, height, width, 3)."""
        return torch.stack(pixels.split(3, dim=3), dim=1).flatten(0, 1)

    def _side_by_side(self, features: Tensor) -> Tensor:
        return features.reshape(-1, features.shape[1] * self.framing.shape[2] // 3)
