"""Images as torch data sets, read as the shipped recipes read them."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.data.cache.decoded import Decode
from common.data.custom.labelled_files import LabelledFiles, Transform, load_labelled_files
from common.data.load import DataSplits
from common.data.reading import Reading
from common.data.rows import Row
from common.settings.config import Config
from common.vision.data.demo import digit_rows
from common.vision.data.files import IMAGES, Framing
from common.vision.data.pixel_range import image_decoder


def to_tensor(image: Image.Image) -> Tensor:
    """Return an image as (3, height, width), from 0 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def load_image_folder(
    config: Config, size: int, transform: Transform = to_tensor
) -> DataSplits[LabelledFiles]:
    """Read `--data` in any layout, or scikit-learn's digits without it.

    `transform` gets a PIL image: the whole file in RGB, padded to a square of `size` pixels.
    """

    def decoder(rows: Sequence[Row], reading: Reading) -> tuple[Decode, str]:
        framing = Framing(size, size, "crop").fitted(config.image_fit)
        return image_decoder(framing, [row.file for row in rows], reading)

    return load_labelled_files(config, IMAGES, decoder, digit_rows, Image.fromarray, transform)
