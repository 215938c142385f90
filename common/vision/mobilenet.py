"""MobileNetV3-Large (Howard et al. 2019), with the weights that Ross Wightman trained for timm.

It is written out here because timm needs a torchvision of the same build as torch.
"""

from pathlib import Path

import huggingface_hub
import torch
from torch import Tensor, nn

from common.models import pretrained
from common.models.exported import WEIGHTS, read_weights
from common.vision.encoders import ImageEncoder, pooled_with_middle
from common.vision.files import Framing

NAME = "mobilenet"
SOURCE = "timm/mobilenetv3_large_100.ra_in1k"
# Each block's kernel, expanded channels, output channels, stride, and squeezed channels if any.
STAGES = (
    [(3, 16, 16, 1, 0), (3, 64, 24, 2, 0), (3, 72, 24, 1, 0)],
    [(5, 72, 40, 2, 24), (5, 120, 40, 1, 32), (5, 120, 40, 1, 32)],
    [(3, 240, 80, 2, 0), (3, 200, 80, 1, 0), (3, 184, 80, 1, 0), (3, 184, 80, 1, 0)],
    [(3, 480, 112, 1, 120), (3, 672, 112, 1, 168)],
    [(5, 672, 160, 2, 168), (5, 960, 160, 1, 240), (5, 960, 160, 1, 240)],
)
RELU_STAGES = 2
LAST_CHANNELS = 960


def _normed(
    before: int, after: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(after)]


class SqueezeExcite(nn.Sequential):
    """Scales each channel by a function of all channels' means (Hu et al. 2018)."""

    def __init__(self, channels: int, squeezed: int) -> None:
        down = nn.Conv2d(channels, squeezed, 1)
        up = nn.Conv2d(squeezed, channels, 1)
        super().__init__(down, nn.ReLU(), up, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.mean((2, 3), keepdim=True))


class InvertedResidual(nn.Sequential):
    """A block that widens, convolves each channel by itself, and narrows again."""

    def __init__(self, before: int, shape: tuple[int, ...], activation: type[nn.Module]) -> None:
        kernel, wide, after, stride, squeezed = shape
        layers = [*_normed(before, wide), activation()] if wide != before else []
        layers += [*_normed(wide, wide, kernel, stride, wide), activation()]
        layers += [SqueezeExcite(wide, squeezed)] if squeezed else []
        super().__init__(*layers, *_normed(wide, after))
        self.has_shortcut = stride == 1 and before == after

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) if self.has_shortcut else super().forward(x)


class MobileNet(ImageEncoder):
    """MobileNetV3-Large, without its ImageNet head."""

    def __init__(self, size: int | None) -> None:
        framing = Framing(size or 224, size or 224)
        super().__init__(framing, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.stem = nn.Sequential(*_normed(3, 16, 3, 2), nn.Hardswish())
        before = 16
        self.stages = nn.ModuleList()
        for number, shapes in enumerate(STAGES):
            activation = nn.ReLU if number < RELU_STAGES else nn.Hardswish
            stage = nn.Sequential()
            for shape in shapes:
                stage.append(InvertedResidual(before, shape, activation))
                before = shape[2]
            self.stages.append(stage)
        self.stages.append(nn.Sequential(*_normed(before, LAST_CHANNELS), nn.Hardswish()))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.assets = {"built_in": NAME}
        self.measure()

    @classmethod
    def load(cls, size: int | None) -> "MobileNet":
        with pretrained.loading(SOURCE, "--backbone"):
            timm_weights = read_weights(Path(huggingface_hub.hf_hub_download(SOURCE, WEIGHTS)))
        encoder = cls(size)
        pairs = zip(encoder.state_dict(), _in_order_of_use(timm_weights), strict=True)
        encoder.load_state_dict(dict(pairs))
        return encoder

    def _states(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        states = []
        for stage in self.stages:
            states.append(x := stage(x))
        return states

    def places(self, x: Tensor) -> Tensor:
        return self._states(x)[-1].flatten(2).transpose(1, 2)

    def groups(self, pixels: Tensor) -> dict[str, Tensor]:
        groups: dict[str, Tensor] = {}
        for depth, state in enumerate(self._states(self.normalised(pixels))[1:], start=1):
            places = state.flatten(2).transpose(1, 2).to(torch.get_default_dtype())
            groups |= pooled_with_middle({depth: places}, int(state.shape[2]))
        return groups

    def layers(self) -> list[nn.Module]:
        return [self.stem, *self.stages]


def _in_order_of_use(weights: dict[str, Tensor]) -> list[Tensor]:
    """Sort timm's tensors as the network calls them, without those of its ImageNet head."""
    first = ["conv_dw", "bn1", "conv_pw", "bn2"]
    common_parts = ["conv_pw", "bn1", "conv_dw", "bn2", "se.conv_reduce", "se.conv_expand"]
    common_parts += ["conv_pwl", "bn3"]
    blocks = sorted({name[: len("blocks.0.0")] for name in weights if name.startswith("blocks.")})
    parts = zip(blocks, [first, *[common_parts] * (len(blocks) - 2), ["conv", "bn1"]], strict=True)
    modules = [
        "conv_stem",
        "bn1",
        *(f"{block}.{part}" for block, modules_of in parts for part in modules_of),
    ]
    kinds = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    names = (f"{module}.{kind}" for module in modules for kind in kinds)
    return [weights[name] for name in names if name in weights]
