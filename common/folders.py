"""Pictures and sounds as torch data sets, read as the shipped recipes read them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.audio.files import AUDIO, decode_audio
from common.core.errors import UserError
from common.data.cache.decoded import Decode
from common.data.load import DataSplits
from common.data.reading import Reading
from common.data.rows import Row
from common.data.torch_datasets import LabelledFiles, Transform, load_labelled_files
from common.settings.config import Config
from common.vision.backbones import bands_of_data
from common.vision.demo import digit_rows
from common.vision.files import IMAGES, Framing, decode_image
from common.vision.inputs import image_decoder

# Images as torch data sets, read as the shipped recipes read them.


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
        if not config.redeclares("bands"):
            framing = replace(
                framing, bands=bands_of_data(config), drops_bands=config.bands == "rgb"
            )
        if framing.shape[2] > 3:
            raise UserError(
                "The images have more than three bands. Pick three, as in --bands 4,3,2."
            )
        return image_decoder(framing, [row.file for row in rows], reading)

    return load_labelled_files(config, IMAGES, decoder, digit_rows, Image.fromarray, transform)


def read_image(file: BinaryIO, size: int) -> Tensor:
    """Read one image file as `load_image_folder` does by default."""
    framing = Framing(size, size, "crop").fitted("whole")
    return to_tensor(Image.fromarray(decode_image(file.read(), framing)))


# Sounds as torch data sets, read as the shipped recipes read them.


def load_sound_folder(
    config: Config, sample_rate: int, transform: Transform = torch.as_tensor
) -> DataSplits[LabelledFiles]:
    """Read `--data` in any layout. `transform` gets a whole mono wave, as a tensor."""
    decoder = partial(decode_audio, sample_rate=sample_rate), f"wave 2 {sample_rate}"
    return load_labelled_files(config, AUDIO, lambda *_: decoder, None, torch.tensor, transform)
