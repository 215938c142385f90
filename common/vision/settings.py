"""The settings that the image recipes share: the backbone, and the augmentation."""

from typing import Annotated

from pydantic import Field

from common.encoding.freezing import FreezingSettings
from common.settings.sections import INHERITED, EncoderSettings, ReadingSettings

BUILT_IN = ("small", "resnet18", "resnet50")

Probability = Annotated[float, Field(ge=0, le=1)]


def is_pretrained(backbone: object) -> bool:
    """Whether `--backbone` names pretrained weights, and no built-in network."""
    return backbone is not None and backbone not in BUILT_IN


class ImageSettings(EncoderSettings, ReadingSettings):
    title = "Images"

    backbone: Annotated[str, INHERITED] = "small"
    """small, resnet18 or resnet50, from nothing; or mobilenet, a Hub id, a folder or a run."""
    second_backbone: Annotated[str | None, INHERITED] = None
    """A second pretrained backbone, at its own size, whose features stand beside the first's."""
    keep_statistics: bool = True
    """A pretrained backbone's BatchNorm keeps its own. Those of other images spoil its features."""
    follow_processor: Annotated[bool, INHERITED] = True
    """Give a pretrained backbone its own processor's pixels, and pool its tokens as it does."""
    fast_jpeg: bool = True
    """Decode a large JPEG at about the size that is needed, and not at four times that."""
    image_size: Annotated[int | None, INHERITED] = Field(None, ge=16, le=4096)
    """Images become squares of this side. By default 32 for `small`, else the backbone's own."""
    min_crop: float = Field(1.0, gt=0, le=1)
    """The smallest fraction of an image's area that a random crop keeps."""
    flip: Probability = 0.0
    """The fraction of views that are mirrored. Keep it at 0 where left and right differ."""
    warp: float = Field(0.0, ge=0, le=4)
    """At 1, views are turned by up to 15 degrees, sheared and zoomed by 20 %, shifted by 10 %."""
    jitter: float = Field(0.0, ge=0, le=2)
    """How much brightness, contrast and saturation change. Hue changes by a quarter of it."""
    greyscale: Probability = 0.0
    """The fraction of views that lose their colour."""
    blur: Probability = 0.0
    """The fraction of views that are blurred."""

    @property
    def pretrained_part(self) -> str | None:
        return self.backbone if is_pretrained(self.backbone) else None

    @property
    def pretrained_parts(self) -> list[str | None]:
        return [self.pretrained_part, *filter(None, [self.second_backbone])]


class FrameSettings(ImageSettings, FreezingSettings):
    title = "Images"

    image_width: Annotated[int | None, INHERITED] = Field(None, ge=16, le=4096)
    """For images that are not square. --image-size is then their height."""
    erase: Probability = 0.0
    """The fraction of views in which a random rectangle is grey (Zhong et al. 2020)."""
