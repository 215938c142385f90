"""Sounds as the classifier's examples."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from common.audio.augmentation import spec_augment, vary_sound
from common.audio.encoders import HubAudioEncoder, PooledAudioEncoder
from common.audio.files import AUDIO
from common.audio.small_encoder import SoundEncoder
from common.audio.spectrogram import EVERYDAY_IDENTITY, EVERYDAY_SOUND, log_mels
from common.audio.windows import sound_windows
from common.core.batches import TensorDict
from common.core.environment import is_compiled
from common.core.errors import UserError
from common.core.samples import Sample, Spectrograms
from common.data.cache.decoded import Decode
from common.data.sources.rows_by_split import read_source
from common.data.summary import describe_range
from common.methods.classifier.data.items import Item, Labelled, from_rows
from common.methods.classifier.modalities.interface import Generators
from common.methods.classifier.settings import InputSettings
from common.models.masked import pad_batch
from common.models.pretrained import locate
from common.series.io.hints import Hints
from common.series.io.traces import Window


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

    def check(self, items: Labelled) -> None:
        """Accept all: a sound is brought to the model's rate when it is decoded."""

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
