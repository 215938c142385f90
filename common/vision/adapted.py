"""A backbone with an adapter on several of its layers, as `moco` makes it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.models.linear_maps import AffineMap, main_axes
from common.models.ridge import solve_ridge, standardise_groups
from common.vision.encoders import ImageEncoder
from common.vision.files import Framing

PROJECTED = 256
HIDDEN = 512
ROWS_FOR_AN_AXIS = 4
ADAPTED = "adapted"


class Projection(AffineMap):
    """Maps a backbone's joined groups to `PROJECTED` numbers. Its weights have a closed form."""

    def __init__(self, backbone: ImageEncoder) -> None:
        sizes = backbone.group_sizes()
        super().__init__(sum(sizes.values()), PROJECTED)
        self.sizes = sizes

    def of(self, backbone: ImageEncoder, inputs: Tensor) -> Tensor:
        """Project pixels of any size, or the backbone's joined groups from a cache."""
        return self(inputs if inputs.ndim == 2 else backbone.joined_groups(inputs))

    def whiten(self, features: Tensor) -> None:
        """Take the main axes, and whiten them by half: further, and the noise takes over."""
        mean = features.mean(0)
        scale = standardise_groups(features.sub_(mean), list(self.sizes.values()))
        # What an earlier adapter has learned counts as much as all the other groups.
        gains = [len(self.sizes) ** 0.5 if ADAPTED in name else 1.0 for name in self.sizes]
        gain = torch.tensor(gains).repeat_interleave(torch.tensor([*self.sizes.values()])).to(scale)
        count = min(PROJECTED, max(1, len(features) // ROWS_FOR_AN_AXIS))
        axes, stds = main_axes(features.mul_(gain), count)
        self.assign(mean, (axes / (stds * stds.mean()).sqrt()).T * scale * gain)

    def regress(self, features: Tensor, targets: Tensor) -> None:
        """Predict targets whose mean is 0, by ridge regression."""
        sizes = list(self.sizes.values())
        ridge = solve_ridge(features, sizes, [1.0] * len(sizes), targets)
        self.assign(ridge.mean, ridge.weight)


class Adapter(nn.Module):
    """An MLP that starts as the first `size` of its inputs."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(PROJECTED, HIDDEN)
        self.output = nn.Linear(HIDDEN, size, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.output.out_features] + self.output(F.silu(self.hidden(x)))


class AdaptedEncoder(ImageEncoder):
    """Keeps all of a backbone's groups, and adds the adapter's output as a further one.

    Its plain features are the projection, which tells single images apart, beside that output.
    """

    def __init__(self, backbone: ImageEncoder, size: int) -> None:
        super().__init__(backbone.framing, 0, 1)
        self.backbone = backbone
        self.size = min(size, PROJECTED)
        self.projection = Projection(backbone)
        self.adapter = Adapter(self.size)
        self.assets: Mapping[str, Any] = {ADAPTED: backbone.assets, "adapter_size": self.size}
        self.place_count = 1
        self.features = PROJECTED + self.size

    @property
    def text_group(self) -> str | None:
        return self.backbone.text_group

    def frame(self, framing: Framing) -> None:
        self.framing = framing
        self.backbone.frame(framing)

    def projected(self, inputs: Tensor) -> Tensor:
        """Return the projection of pixels, or of the backbone's cached features."""
        return self.projection.of(self.backbone, inputs)

    def features_of(self, projected: Tensor) -> Tensor:
        """Return the projection beside the adapter's output, each of unit length."""
        both = [F.normalize(projected), F.normalize(self.adapter(projected).to(projected.dtype))]
        return torch.cat(both, dim=1)

    def unpooled(self, pixels: Tensor) -> Tensor:
        return self.features_of(self.projected(pixels))[:, None]

    def groups(self, pixels: Tensor) -> dict[str, Tensor]:
        groups = self.backbone.groups(pixels)
        projected = self.projection(torch.cat(list(groups.values()), dim=1))
        adapted = F.normalize(self.adapter(projected).to(projected.dtype))
        return groups | {ADAPTED if ADAPTED not in groups else f"{ADAPTED} {len(groups)}": adapted}

    def layers(self) -> list[nn.Module]:
        return [*self.backbone.layers(), self.adapter]

    def adapt(self, pixels: Tensor) -> None:
        self.backbone.adapt(pixels)
