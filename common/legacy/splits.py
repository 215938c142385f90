"""The splits as a tuple of training, validation and test data."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from common.core.config import Config
from common.data.loading import DataSplits
from common.data.numbers import load_table, table_fingerprint
from common.data.rows import Row
from common.methods.captioning.dataset import ClipReader, load_clips
from common.methods.classifier.dataset import Labelled
from common.methods.classifier.modalities import Modality
from common.methods.classifier.splitting import load_labelled
from common.methods.classifier.targets import LabelScheme
from common.methods.vae.dataset import SpeechReader, load_speech
from common.vision.dataset import HoldOut, ImageReader, load_images

Triple = tuple[Any, Any, Any]


def image_splits(
    reader: ImageReader, config: Config, demo: Callable[[], list[Row]], hold_out: HoldOut
) -> Triple:
    return _as_tuple(load_images(config, reader, demo, hold_out))


def speech_splits(reader: SpeechReader, config: Config) -> Triple:
    return _as_tuple(load_speech(config, reader))


def clip_splits(reader: ClipReader, config: Config) -> Triple:
    return _as_tuple(load_clips(config, reader))


def split(
    config: Config,
    modality: Modality,
    parts: dict[str, Labelled],
    scheme: LabelScheme,
    by_group: bool,
) -> Triple:
    return _as_tuple(load_labelled(config, modality, parts, scheme, by_group))


def split_table(
    config: Config, demo: Callable[[], np.ndarray]
) -> tuple[Tensor, Tensor | None, Tensor | None, dict[str, str]]:
    data = load_table(config, demo)
    return data.train, data.val, data.test, table_fingerprint(data)


def _as_tuple(data: DataSplits[Any]) -> Triple:
    return data.train, data.val, data.test
