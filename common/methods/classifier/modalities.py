"""Series, images and audio: how each is read, batched, encoded and shown."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from common.audio.augmentation import spec_augment, vary_sound
from common.audio.encoders import HubAudioEncoder, PooledAudioEncoder
from common.audio.files import AUDIO, EVERYDAY_IDENTITY, log_mels
from common.audio.small_encoder import SoundEncoder
from common.audio.spectrogram import EVERYDAY_SOUND
from common.audio.windows import sound_windows
from common.core.batches import TensorDict, evenly_spaced
from common.core.config import flag
from common.core.environment import is_compiled
from common.core.errors import UserError
from common.core.samples import Sample, Spectrograms, Traces
from common.core.storage import expand_home
from common.data.cache import Decode
from common.data.file_tables import NoFiles
from common.data.files import File, Unreadable
from common.data.intake import or_default
from common.data.opening import open_source
from common.data.overview import describe_range
from common.data.reading import Reading, ReadOptions
from common.data.rows import Kind
from common.data.sources import all_rows, read_source
from common.data.stream.examples import stack_decoded
from common.data.table_files import TEXT_SUFFIXES
from common.methods.classifier.dataset import Item, Labelled, Window, from_rows
from common.methods.classifier.hints import Hints
from common.methods.classifier.series.augmentation import distort
from common.methods.classifier.series.encoders import (
    Network,
    SeriesEncoder,
    Standardiser,
    halvings_for,
)
from common.methods.classifier.series.features import FixedFeatures
from common.methods.classifier.series.reader import SERIES, read_source_of_series
from common.methods.classifier.settings import FIXED_NETWORKS, InputSettings
from common.models.masked import pad_batch
from common.models.pretrained import locate
from common.vision.build import make_augmentation, make_image_encoder
from common.vision.dataset import picture_sizes
from common.vision.files import IMAGES, open_image
from common.vision.pixel_range import image_decoder
from common.vision.settings import is_pretrained
from common.vision.sheets import Sheet, Tile

Generators = Sequence[np.random.Generator] | None
"""One for each example in training, and None otherwise."""
KNOWN_OF_SERIES = ("length", "channels", "channel_names", "period")
EXAMPLES_TO_DRAW_FROM = 512


class Modality(Protocol):
    """One kind of example, made from the settings and from any export's assets."""

    assets: dict[str, Any]
    usual_steps: int
    identity: str
    """Names all that a batch depends on, besides the examples' content."""

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]: ...

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        """Make the module that standardises the values, and the encoder behind it."""

    def fixed_features(self, train: Labelled | None, seed: int) -> Any:
        """Make the encoder whose `groups` gives a solved head its named groups of features."""

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> TensorDict: ...

    def augments(self, train: Labelled) -> bool:
        """Whether an example may look different each time."""

    def show(self, examples: Sequence[np.ndarray], titles: Sequence[str]) -> Sample: ...

    def sizes(self, items: Labelled) -> list[str]:
        """Describe the examples' sizes, for `inspect`."""


class SeriesModality:
    usual_steps = 1000

    def __init__(self, config: InputSettings, assets: Mapping[str, Any] | None) -> None:
        self.config, self.assets = config, dict(assets or {"modality": "series"})
        self.identity = f"series {config.standardise}"

    def read(self, source: str | File, hints: Hints) -> dict[str, Labelled]:
        known = {n: self.assets[n] for n in KNOWN_OF_SERIES if n in self.assets}
        found = read_source_of_series(source, replace(hints, **known))
        if "channels" not in self.assets:
            self.assets["channels"] = next(iter(found.parts.values()))[0].values.shape[1]
            self.assets |= {"channel_names": list(found.channel_names), "period": found.period}
        return found.parts

    def _measure(self, train: Labelled) -> None:
        lengths = [len(item.values) for item in train]
        self.assets |= {
            "length": lengths[0] if len(set(lengths)) == 1 else None,
            "channels": train[0].values.shape[1],
            "usual_length": int(np.median(lengths)),
            "halvings": halvings_for(float(np.median(lengths))),
        }

    def fixed_features(self, train: Labelled | None, seed: int) -> nn.Module:
        if train:
            self._measure(train)
        sizes = self.assets["channels"], self.assets["usual_length"]
        features = FixedFeatures(*sizes, only_rocket=self.config.network == "rocket")
        if train:
            rows = evenly_spaced(len(train), EXAMPLES_TO_DRAW_FROM)
            features.draw([self._level(train[at].values) for at in rows], seed)
        return features

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        if train:
            self._measure(train)
        config, channels = self.config, self.assets["channels"]
        standardiser = Standardiser(channels)
        if train:
            standardiser.fit(
                self._level(train[at].values) for at in evenly_spaced(len(train), 2000)
            )
        kind: Network = "inception" if config.network == "inception" else "residual"
        encoder = SeriesEncoder(kind, 2 * channels, config.width, self.assets["halvings"])
        return standardiser, encoder

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> TensorDict:
        series = [self._level(item.values) for item in items]
        if generators and (strength := self.config.distortion):
            series = [distort(s, strength, rng) for s, rng in zip(series, generators, strict=True)]
        return pad_batch(series, coarsely=is_compiled())

    def augments(self, train: Labelled) -> bool:
        return bool(self.config.distortion)

    def _level(self, values: np.ndarray) -> np.ndarray:
        if self.config.standardise == "training":
            return values
        std = values.std(axis=0)
        return (values - values.mean(axis=0)) / np.where(std > 0, std, 1)

    def show(self, examples: Sequence[np.ndarray], titles: Sequence[str]) -> Sample:
        return Traces(dict(zip(titles, examples, strict=True)))

    def sizes(self, items: Labelled) -> list[str]:
        lengths, channels = zip(*(item.values.shape for item in items), strict=True)
        return [describe_range("length", lengths), describe_range("channels", channels)]


class ImageModality:
    def __init__(self, config: InputSettings, assets: Mapping[str, Any] | None) -> None:
        self.encoder = make_image_encoder(config, assets)
        self.framing = self.encoder.framing
        self.augment = make_augmentation(config, self.framing.size)
        self.assets: dict[str, Any] = {"modality": "images", "backbone": self.encoder.assets}
        self.usual_steps = 300 if is_pretrained(config.backbone) else 3000
        self.identity = repr([self.framing.identity, self.encoder.assets])

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]:
        if hints.window:
            raise UserError("--window is for series and sounds, and this data is images.")
        splits = read_source(source, IMAGES, hints.reading, hints.target)
        files = [row.file for row in splits.get("train") or all_rows(splits)]
        decode, settings = image_decoder(self.framing, files, hints.reading)
        self.identity = repr([settings, self.encoder.assets])
        return {split: from_rows(rows, hints, decode, settings) for split, rows in splits.items()}

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        if train:
            self.encoder.adapt(self.batch(train.sample(256), None)["values"])
        return nn.Identity(), self.encoder

    def fixed_features(self, train: Labelled | None, seed: int) -> nn.Module:
        return self.networks(train)[1]

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> TensorDict:
        stored = stack_decoded(lambda item: item.values, items, is_slow=bool(items.streamed))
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
        self.encoder: HubAudioEncoder | None = None
        self.decode: Decode = partial(log_mels, EVERYDAY_SOUND)
        self.identity, self.frames_per_second = EVERYDAY_IDENTITY, EVERYDAY_SOUND.frames_per_second
        if name := config.pretrained_part:
            if assets:
                self.encoder = HubAudioEncoder.remake(assets["encoder"])
            else:
                self.encoder = HubAudioEncoder.load(locate(name, "--encoder", ("small",)))
            self.assets["encoder"], self.usual_steps = self.encoder.assets, 300
            self.decode, self.identity = self.encoder.spectrogram, self.encoder.identity
            self.frames_per_second = self.encoder.inputs_per_second
        self.frames = max(1, round(config.crop_seconds * self.frames_per_second))

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]:
        splits = read_source(source, AUDIO, hints.reading, hints.target).items()
        parts = {name: from_rows(rows, hints, self.decode, self.identity) for name, rows in splits}
        if not hints.window:
            return parts
        return {name: self._cut(part, hints.window, hints.stride) for name, part in parts.items()}

    def _cut(self, items: Labelled, seconds: float, stride: float | None) -> Labelled:
        return Labelled(
            Item(
                item.name,
                item.label,
                item.group,
                [item.values[part.frames.start : part.frames.stop]],
                0,
                window=Window(item.name, part.frames, part.start, part.end),
            )
            for item in items
            for part in sound_windows(len(item.values), self.frames_per_second, seconds, stride)
        )

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        if self.encoder:
            return nn.Identity(), PooledAudioEncoder(self.encoder)
        return nn.Identity(), SoundEncoder(EVERYDAY_SOUND.mels, self.config.width)

    def fixed_features(self, train: Labelled | None, seed: int) -> nn.Module:
        if not self.encoder:
            raise UserError("For sounds, --head ridge needs a pretrained --encoder.")
        return self.networks(train)[1]

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> TensorDict:
        if not generators:
            return pad_batch([item.values for item in items])
        varied = [self._varied(i.values, r) for i, r in zip(items, generators, strict=True)]
        return pad_batch(varied, coarsely=is_compiled())

    def augments(self, train: Labelled) -> bool:
        return bool(self.config.distortion) or any(i.length > self.frames for i in train)

    def _varied(self, mels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        frames = self.frames
        mels = mels[rng.integers(max(1, len(mels) - frames + 1)) :][:frames]
        if strength := self.config.distortion:
            shift = rng.integers(len(mels))
            if len(mels) > frames // 2:
                mels = np.roll(mels, shift, axis=0)
            if not self.encoder:  # whose spectrogram has a scale of its own
                mels = vary_sound(mels, strength, rng)
            mels = spec_augment(mels, strength, rng)
        return mels

    def show(self, examples: Sequence[np.ndarray], titles: Sequence[str]) -> Sample:
        panels = dict(zip(titles[:6], examples, strict=False))
        return Spectrograms(panels, self.frames_per_second)

    def sizes(self, items: Labelled) -> list[str]:
        rate = self.frames_per_second
        return [describe_range("duration", [item.length / rate for item in items], " s")]


MODALITIES: dict[str, Callable[..., Modality]] = {
    "series": SeriesModality,
    "images": ImageModality,
    "audio": AudioModality,
}


def open_modality(
    config: InputSettings,
    source: str | None,
    assets: Mapping[str, Any] | None = None,
    reading: Reading | None = None,
) -> Modality:
    """Return the modality of an export's `assets`, else of `--modality`, else of the data."""
    name = assets["modality"] if assets else modality_name(config, source, reading)
    if name != "series" and config.input_key and not (assets or or_default(reading).as_0_2):
        raise UserError(f"--input-key is for series, and this data is {name}. Leave it out.")
    is_for_sound = name == "audio" and is_pretrained(config.backbone)
    if name != "images" and config.backbone != "small" and not is_for_sound:
        raise UserError(f"--backbone is for images, and this data is {name}. Leave it out.")
    if name != "audio" and config.encoder != "small":
        raise UserError(f"--encoder is for sounds, and this data is {name}. Leave it out.")
    if name == "series" and config.head == "ridge":
        raise UserError("--head is for images and sounds. For series, give --network fixed.")
    if name != "series" and not assets:
        for setting in ("window", "id_column", "time_column"):
            if getattr(config, setting):
                raise UserError(
                    f"{flag(setting)} is for series, and this data is {name}. Leave it out."
                )
        if config.network in FIXED_NETWORKS:
            raise UserError(f"--network is for series, and this data is {name}. Leave it out.")
    return MODALITIES[name](config, assets)


def modality_name(config: InputSettings, source: str | None, reading: Reading | None) -> str:
    if config.modality != "auto":
        return config.modality
    return _modality_of(source, reading) if source else "series"


def _modality_of(source: str, reading: Reading | None) -> str:
    """Tell the modality by the kind of most files, or by the first row of a dataset."""
    media = Kind("image", (*IMAGES.suffixes, *AUDIO.suffixes))
    try:
        if _is_table_of_numbers(expand_home(source), or_default(reading).options):
            return "series"
        opened = open_source(source, media, Reading(or_default(reading).options))
    except UserError as error:
        is_there = expand_home(source).exists() and not or_default(reading).options.stream
        if not is_there or isinstance(error, NoFiles):
            raise
        return "series"  # such as Parquet without a column of files
    if not opened.dataset:
        stems = {f.name.rpartition(".")[0] for f in opened.files if f.suffix in media.suffixes}
        own = (
            f
            for f in opened.files
            if f.suffix in media.suffixes or f.name.rpartition(".")[0] not in stems
        )
        suffixes = Counter(file.suffix for file in own)  # without a text beside each picture
        kinds = {"images": IMAGES, "audio": AUDIO, "series": SERIES}
        counts = {name: sum(suffixes[s] for s in kind.suffixes) for name, kind in kinds.items()}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else "series"
    file = all_rows(opened.dataset)[0].file
    try:
        content = file.read()
    except Unreadable:
        return "series"
    with suppress(Unreadable):
        open_image(content)
        return "images"
    return "images" if file.suffix in IMAGES.suffixes else "audio"


def _is_table_of_numbers(path: Path, options: ReadOptions) -> bool:
    """Whether a file plainly holds series, so that no files need be looked for near it."""
    if not path.is_file() or path.suffix.lower() not in TEXT_SUFFIXES:
        return False
    with path.open("rb") as file:
        start = file.read(100_000).decode(errors="ignore").replace("\0", "")
    lines = start.splitlines()[:20]
    has_names = re.search(
        "|".join(map(re.escape, (*IMAGES.suffixes, *AUDIO.suffixes))), start, re.IGNORECASE
    )
    most = max((len(re.findall(r"[\s,;|\[][+-]?\d*[.,]?\d+", line)) for line in lines), default=0)
    return not has_names and not options.file_column and most > 30
