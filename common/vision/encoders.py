"""Networks from pixels to features, which the image recipes share."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.evaluation import evaluating
from common.models.pretrained import pooled_layers
from common.vision.files import Framing


class ImageEncoder(nn.Module):
    """Encodes uint8 (batch, height, width, 3) into (batch, features)."""

    mean: Tensor
    spread: Tensor

    def __init__(
        self, framing: Framing, mean: float | Sequence[float], spread: float | Sequence[float]
    ) -> None:
        super().__init__()
        self.framing = framing
        self.features = self.place_count = 0
        self.is_trained = False
        """Whether its weights come from another run, and so must not be adapted to the data."""
        self.assets: Mapping[str, Any] = {}
        """What it takes to make this encoder again without a download."""
        for name, value in (("mean", mean), ("spread", spread)):
            self.register_buffer(name, 255.0 * torch.tensor(value), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.pool(self.unpooled(pixels))

    def unpooled(self, pixels: Tensor) -> Tensor:
        """Return the features of each place, (batch, places, features)."""
        return self.places(self.normalised(pixels))

    def normalised(self, pixels: Tensor) -> Tensor:
        """Return pixels as the network's (batch, 3, height, width) floats."""
        # The permutation leaves the memory channels-last, in which convolutions are fastest.
        return ((pixels - self.mean) / self.spread).permute(0, 3, 1, 2)

    def groups(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return named groups of (batch, features), for a linear probe."""
        return pooled_layers({0: self.unpooled(pixels)})

    def whole_and_patches(self, pixels: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return groups that sum a picture up, and its (batch, patches, features) row by row."""
        patches = F.layer_norm(places := self.unpooled(pixels), [int(places.shape[2])])
        return {"mean": patches.mean(1)}, patches

    def joined_groups(self, pixels: Tensor) -> Tensor:
        """Return `groups` side by side. Pixels of another size are resized first."""
        return torch.cat(list(self.groups(self.resized(pixels)).values()), dim=1)

    def resized(self, pixels: Tensor) -> Tensor:
        """Return the pixels at this encoder's own size."""
        if pixels.shape[1:] == self.framing.shape:
            return pixels
        x = pixels.permute(0, 3, 1, 2).float()
        shape = self.framing.shape[:2]
        return F.interpolate(x, shape, mode="bilinear", antialias=True).permute(0, 2, 3, 1)

    @property
    def members(self) -> list["ImageEncoder"]:
        """The backbones whose `groups` are this one's, in turn."""
        return [self]

    @property
    def text_group(self) -> str | None:
        """Which of `groups` lies in one space with a text encoder's output, if any does."""
        return None

    def group_sizes(self) -> dict[str, int]:
        """Return how many features each of `groups` has."""
        blank = torch.zeros(1, *self.framing.shape, dtype=torch.uint8, device=self.mean.device)
        with evaluating(self):
            return {name: group.shape[1] for name, group in self.groups(blank).items()}

    def frame(self, framing: Framing) -> None:
        """Set how pictures are resized and cropped for this encoder."""
        self.framing = framing

    def places(self, x: Tensor) -> Tensor:
        """Return the features of each place of normalised pixels, (batch, places, features)."""
        raise NotImplementedError

    def pool(self, places: Tensor) -> Tensor:
        """Sum up the places as (batch, features)."""
        return places.mean(1)

    def layers(self) -> list[nn.Module]:
        """Return the parts from input to output, for `--layer-decay`."""
        raise NotImplementedError

    def adapt(self, pixels: Tensor) -> None:
        """Take what the network needs to know of the training images from a sample of them."""

    def measure(self) -> None:
        """Learn the output's shape from a blank image, once the network is whole."""
        with torch.no_grad():
            blank = torch.zeros(1, *self.framing.shape, dtype=torch.uint8)
            _, self.place_count, self.features = self.eval().unpooled(blank).shape
        self.train()


def pooled_with_middle(states: Mapping[int, Tensor], rows: int) -> dict[str, Tensor]:
    """Take a mean of all places, and the mean and spread of the middle, where a subject is.

    The layers have one shape.
    """
    first = next(iter(states.values()))
    down, across = (_arch(count, first) for count in (rows, int(first.shape[1]) // rows))
    middle = pooled_layers(states, (down[:, None] * across).view(1, -1))
    return middle | {f"layer {depth}/whole": state.mean(1) for depth, state in states.items()}


def _arch(count: int, like: Tensor) -> Tensor:
    return ((torch.arange(count, device=like.device).to(like) + 0.5) * math.pi / count).sin()


class _Stages(ImageEncoder):
    def __init__(self, size: int, stages: Sequence[nn.Module]) -> None:
        super().__init__(Framing(size, size), 0.5, 0.25)
        self.stages = nn.Sequential(*stages)
        self.stages.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.measure()

    def places(self, x: Tensor) -> Tensor:
        return self.stages(x).flatten(2).transpose(1, 2)

    def layers(self) -> list[nn.Module]:
        return list(self.stages)


class SmallResNet(_Stages):
    """Three stages that each halve the image and double the channels, then a residual block.

    Larger images get a further halving for each doubling of 32 pixels. Nothing in it has a corner,
    as ReLU and max-pooling do, at which rounding differences between machines would grow.
    """

    def __init__(self, size: int, width: int) -> None:
        extra = max(0, (size // 24).bit_length() - 1)
        widths = [*[width] * extra, width, 2 * width, 4 * width]
        convs: list[nn.Module] = [WhitenedConv(width)]
        convs += [nn.Conv2d(*sizes, 3, padding=1, bias=False) for sizes in pairwise(widths)]
        stages = [
            nn.Sequential(
                conv, nn.SiLU(), nn.AvgPool2d(2, ceil_mode=True), nn.BatchNorm2d(after), nn.SiLU()
            )
            for conv, after in zip(convs, widths, strict=True)
        ]
        wide = 4 * width
        narrow = 2 * width
        branch = nn.Sequential(_normed(wide, narrow, 3), nn.SiLU(), _normed(narrow, wide, 1))
        super().__init__(size, [*stages, Residual(branch, nn.Identity())])

    def adapt(self, pixels: Tensor) -> None:
        first = next(part for part in self.modules() if isinstance(part, WhitenedConv))
        if not self.is_trained:
            first.fit(self.normalised(pixels))


class WhitenedConv(nn.Module):
    """A 3 x 3 convolution whose filters are learned over whitened patches.

    Neighbouring pixels are so alike that plain filters are slow to find the edges between them.
    """

    whitening: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, 27) / 9)
        self.register_buffer("whitening", torch.eye(27))

    def fit(self, x: Tensor) -> None:
        """Solve the whitening on the patches of some images."""
        patches = F.unfold(x, 3, stride=2).transpose(1, 2).flatten(0, 1).double()
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        self.whitening.copy_(axes / (variances + 0.01).sqrt() @ axes.T)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, (self.weight @ self.whitening).view(-1, 3, 3, 3), padding=1)


class Residual(nn.Module):
    """A branch beside a shortcut."""

    def __init__(self, branch: nn.Module, activation: nn.Module, shortcut: nn.Module | None = None):
        super().__init__()
        self.branch = branch
        self.activation = activation
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.shortcut(x) + self.branch(x))


class ResNet(_Stages):
    """ResNet-18 or -50 (He et al. 2016). Up to 64 pixels the stem keeps the resolution."""

    def __init__(self, size: int, depth: int) -> None:
        stem = nn.Sequential(_normed(3, 64, 3) if size <= 64 else _normed(3, 64, 7, 2), nn.ReLU())
        stages: list[nn.Module] = [stem if size <= 64 else stem.append(nn.MaxPool2d(3, 2, 1))]
        before = 64
        for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
            width = 64 << stage
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                if depth == 18:
                    after = width
                    branch = [
                        _normed(before, width, 3, stride),
                        nn.ReLU(),
                        _normed(width, after, 3),
                    ]
                else:
                    after = 4 * width
                    branch = [
                        _normed(before, width, 1),
                        nn.ReLU(),
                        _normed(width, width, 3, stride),
                    ]
                    branch += [nn.ReLU(), _normed(width, after, 1)]
                fits = before == after and stride == 1
                shortcut = None if fits else _normed(before, after, 1, stride)
                stages.append(Residual(nn.Sequential(*branch), nn.ReLU(), shortcut))
                before = after
        super().__init__(size, stages)


def _normed(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))
