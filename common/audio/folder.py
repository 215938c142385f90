"""Sounds as torch data sets, read as the shipped recipes read them."""

from functools import partial

import torch

from common.audio.files import AUDIO, decode_audio
from common.data.custom.labelled_files import LabelledFiles, Transform, load_labelled_files
from common.data.load import DataSplits
from common.settings.config import Config


def load_sound_folder(
    config: Config, sample_rate: int, transform: Transform = torch.as_tensor
) -> DataSplits[LabelledFiles]:
    """Read `--data` in any layout. `transform` gets a whole mono wave, as a tensor."""
    decoder = partial(decode_audio, sample_rate=sample_rate), f"wave 2 {sample_rate}"
    return load_labelled_files(config, AUDIO, lambda *_: decoder, None, torch.tensor, transform)
