"""Series as the classifier's examples."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from common.core.batches import TensorDict, evenly_spaced
from common.core.environment import is_compiled
from common.core.samples import Sample, Traces
from common.data.files.listing import File
from common.data.summary import describe_range
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.data.series_reader import read_source_of_series
from common.methods.classifier.modalities.interface import Generators
from common.methods.classifier.settings import InputSettings
from common.models.masked import pad_batch
from common.series.augmentation import distort
from common.series.encoders import Network, SeriesEncoder, Standardiser, halvings_for
from common.series.features.fixed import FixedFeatures
from common.series.io.hints import Hints
from common.series.profile import SeriesProfile

KNOWN_OF_SERIES = ("length", "channels", "channel_names", "period", "clock", "columns", "offsets")
EXAMPLES_TO_DRAW_FROM = 512


class SeriesModality:
    usual_steps = 1000

    def __init__(self, config: InputSettings, assets: Mapping[str, Any] | None) -> None:
        self.config, self.assets = config, dict(assets or {"modality": "series"})
        self.identity = f"series {config.standardise}"

    def informed(self, hints: Hints) -> Hints:
        """Add what is known of the training series."""
        return replace(hints, **{n: self.assets[n] for n in KNOWN_OF_SERIES if n in self.assets})

    def read(self, source: str | File, hints: Hints) -> dict[str, Labelled]:
        parts, found = read_source_of_series(source, self.informed(hints))
        if "channels" not in self.assets:
            self.assets |= found.facts
        return parts

    def _measure(self, train: Labelled) -> None:
        lengths = [len(item.values) for item in train]
        names = self.assets.get("channel_names") or list(self.assets.get("columns") or ())
        checks_scale = self.config.standardise == "training"
        profile = SeriesProfile.of([item.values for item in train], names, checks_scale)
        self.assets |= {
            "length": lengths[0] if len(set(lengths)) == 1 else None,
            "channels": train[0].values.shape[1],
            "usual_length": int(np.median(lengths)),
            "halvings": halvings_for(float(np.median(lengths))),
            "profile": asdict(profile),
        }

    def check(self, items: Labelled) -> None:
        if profile := self.assets.get("profile"):
            SeriesProfile(**profile).check([i.values for i in items], [i.title for i in items])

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

    def show(self, items: Sequence[Item], titles: Sequence[str]) -> Sample:
        titled, period = dict(zip(titles, items, strict=True)), self.assets.get("period")
        spans = {}
        for title, item in titled.items():
            if item.window and self.assets.get("clock"):
                spans[title] = item.window.start, item.window.end
            elif period:
                spans[title] = "0", str(period * (item.length - 1))
        channels = self.channel_names if self.assets.get("channels", 1) > 1 else ()
        return Traces({title: item.values for title, item in titled.items()}, channels, spans)

    @property
    def channel_names(self) -> list[str]:
        names = self.assets.get("channel_names") or list(self.assets.get("columns") or ())
        numbers = [f"channel {at + 1}" for at in range(self.assets["channels"])]
        return names if len(names) == len(numbers) else numbers

    def sizes(self, items: Labelled) -> list[str]:
        lengths, channels = zip(*(item.values.shape for item in items), strict=True)
        return [describe_range("length", lengths), describe_range("channels", channels)]
