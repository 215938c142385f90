"""Series, images and audio: how each is read, batched, encoded and shown."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from common.audio.augmentation import spec_augment, vary_sound
from common.audio.files import AUDIO, EVERYDAY_IDENTITY, log_mels
from common.audio.small_encoder import SoundEncoder
from common.audio.spectrogram import EVERYDAY_SOUND
from common.core.batches import Named
from common.core.environment import is_compiled
from common.core.errors import UserError
from common.core.samples import Sample, Spectrograms, Traces
from common.core.storage import expanded
from common.data.files import Unreadable, list_files
from common.data.hub import is_saved_dataset
from common.data.overview import extent
from common.data.rows import Kind
from common.data.sources import all_rows, read_source
from common.methods.classifier.dataset import Labelled, from_rows
from common.methods.classifier.hints import Hints
from common.methods.classifier.series.augmentation import distort
from common.methods.classifier.series.encoders import SeriesEncoder, Standardiser, halvings_for
from common.methods.classifier.series.reader import SERIES, read_series
from common.methods.classifier.settings import InputSettings
from common.models.masked import padded
from common.vision.dataset import picture_sizes
from common.vision.files import IMAGES, decode_image, open_image
from common.vision.settings import is_pretrained
from common.vision.sheets import Sheet, Tile, spaced

Generators = Sequence[np.random.Generator] | None
"""One for each example in training, and None otherwise."""


class Modality(Protocol):
    """It is made from the settings, and from an export's assets where there is no training."""

    assets: dict[str, Any]
    usual_steps: int

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]: ...

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        """What standardises the values, and the encoder behind it."""

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> Named: ...

    def augments(self, train: Labelled) -> bool:
        """Whether an example may look different each time."""

    def show(self, examples: Sequence[np.ndarray], titles: Sequence[str]) -> Sample: ...

    def sizes(self, items: Labelled) -> list[str]:
        """For `inspect`."""


class SeriesModality:
    usual_steps = 1000

    def __init__(self, config: InputSettings, assets: Mapping[str, Any] | None) -> None:
        self.config, self.assets = config, dict(assets or {"modality": "series"})

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]:
        parts = read_series(source, hints, self.assets.get("channels"))
        self.assets["channels"] = next(iter(parts.values()))[0].values.shape[1]
        return parts

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        if train:
            length = float(np.median([len(item.values) for item in train]))
            self.assets |= {"channels": train[0].values.shape[1], "halvings": halvings_for(length)}
        config, channels = self.config, self.assets["channels"]
        standardiser = Standardiser(channels)
        if train:
            standardiser.fit(self._level(train[at].values) for at in spaced(len(train), 2000))
        encoder = SeriesEncoder(config.network, 2 * channels, config.width, self.assets["halvings"])
        return standardiser, encoder

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> Named:
        series = [self._level(item.values) for item in items]
        if generators and (strength := self.config.distortion):
            series = [distort(s, strength, rng) for s, rng in zip(series, generators, strict=True)]
        return padded(series, coarsely=is_compiled())

    def augments(self, train: Labelled) -> bool:
        return bool(self.config.distortion)

    def _level(self, values: np.ndarray) -> np.ndarray:
        if self.config.standardise == "training":
            return values
        spread = values.std(axis=0)
        return (values - values.mean(axis=0)) / np.where(spread > 0, spread, 1)

    def show(self, examples: Sequence[np.ndarray], titles: Sequence[str]) -> Sample:
        return Traces(dict(zip(titles, examples, strict=True)))

    def sizes(self, items: Labelled) -> list[str]:
        lengths, channels = zip(*(item.values.shape for item in items), strict=True)
        return [extent("length", lengths), extent("channels", channels)]


class ImageModality:
    def __init__(self, config: InputSettings, assets: Mapping[str, Any] | None) -> None:
        self.encoder = config.image_encoder(assets)
        self.framing = self.encoder.framing
        self.augment = config.augmentation(self.framing.size)
        self.assets: dict[str, Any] = {"modality": "images", "backbone": self.encoder.assets}
        self.usual_steps = 300 if is_pretrained(config.backbone) else 3000

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]:
        decode, settings = partial(decode_image, framing=self.framing), self.framing.identity
        splits = read_source(source, IMAGES).items()
        return {split: from_rows(rows, hints, decode, settings) for split, rows in splits}

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        if train:
            self.encoder.adapt(self.batch(train.take(spaced(len(train), 256)), None)["values"])
        return nn.Identity(), self.encoder

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> Named:
        stored = np.stack([item.values for item in items])
        if generators:
            return {"values": self.augment(stored, generators, defer)}
        return {"values": torch.from_numpy(self.framing.middle(stored))}

    def augments(self, train: Labelled) -> bool:
        return self.augment.is_random

    def show(self, examples: Sequence[np.ndarray], titles: Sequence[str]) -> Sample:
        return Sheet([[Tile(pixels)] for pixels in examples], notes=titles)

    def sizes(self, items: Labelled) -> list[str]:
        return picture_sizes([item.file for item in items if item.file])


class AudioModality:
    usual_steps = 1000

    def __init__(self, config: InputSettings, assets: Mapping[str, Any] | None) -> None:
        self.config = config
        self.assets: dict[str, Any] = {"modality": "audio"}
        self.frames = max(1, round(config.crop_seconds * EVERYDAY_SOUND.frames_per_second))

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]:
        decode, settings = partial(log_mels, EVERYDAY_SOUND), EVERYDAY_IDENTITY
        splits = read_source(source, AUDIO).items()
        return {split: from_rows(rows, hints, decode, settings) for split, rows in splits}

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        return nn.Identity(), SoundEncoder(EVERYDAY_SOUND.mels, self.config.width)

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> Named:
        if not generators:
            return padded([item.values for item in items])
        varied = [self._varied(i.values, r) for i, r in zip(items, generators, strict=True)]
        return padded(varied, coarsely=is_compiled())

    def augments(self, train: Labelled) -> bool:
        return bool(self.config.distortion) or any(len(i.values) > self.frames for i in train)

    def _varied(self, mels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        frames = self.frames
        mels = mels[rng.integers(max(1, len(mels) - frames + 1)) :][:frames]
        if strength := self.config.distortion:
            mels = np.roll(mels, rng.integers(len(mels)) * (len(mels) > frames // 2), axis=0)
            mels = spec_augment(vary_sound(mels, strength, rng), strength, rng)
        return mels

    def show(self, examples: Sequence[np.ndarray], titles: Sequence[str]) -> Sample:
        panels = dict(zip(titles[:6], examples, strict=False))
        return Spectrograms(panels, EVERYDAY_SOUND.frames_per_second)

    def sizes(self, items: Labelled) -> list[str]:
        rate = EVERYDAY_SOUND.frames_per_second
        return [extent("duration", [len(item.values) / rate for item in items], " s")]


MODALITIES: dict[str, Callable[..., Modality]] = {
    "series": SeriesModality,
    "images": ImageModality,
    "audio": AudioModality,
}


def open_modality(
    config: InputSettings, source: str | None, assets: Mapping[str, Any] | None = None
) -> Modality:
    name = assets["modality"] if assets else config.modality
    if name == "auto":
        name = _modality_of(source) if source else "series"
    if name != "images" and config.backbone != "small":
        raise UserError(f"--backbone is for images, and this data is {name}. Leave it out.")
    return MODALITIES[name](config, assets)


def _modality_of(source: str) -> str:
    """By the kind of most files, or for Hugging Face's forms by what the first row holds."""
    path = expanded(source)
    if path.exists() and not is_saved_dataset(path):
        suffixes = [file.suffix for file in list_files(path)]
        kinds = {"images": IMAGES, "audio": AUDIO, "series": SERIES}
        counts = {name: sum(s in kind.suffixes for s in suffixes) for name, kind in kinds.items()}
        most = max(counts, key=counts.__getitem__) if any(counts.values()) else "series"
        if most != "series" or ".parquet" not in suffixes:
            return most
    either = Kind("image", (*IMAGES.suffixes, *AUDIO.suffixes))
    try:
        file = all_rows(read_source(source, either))[0].file
    except UserError:
        if not path.exists():
            raise
        return "series"
    with suppress(Unreadable):
        open_image(file.read())
        return "images"
    with suppress(Unreadable):
        file.read()
        return "images" if file.suffix in IMAGES.suffixes else "audio"
    return "series"
