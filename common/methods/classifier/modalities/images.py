"""Images as the classifier's examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from common.core.batches import TensorDict
from common.core.errors import UserError
from common.core.samples import Sample
from common.data.sources.rows_by_split import all_rows, read_source
from common.data.stream.examples import stack_decoded
from common.methods.classifier.data.items import Item, Labelled, decoded_rows
from common.methods.classifier.modalities.interface import Generators
from common.methods.classifier.settings import InputSettings
from common.series.io.hints import Hints
from common.vision.build import make_augmentation, make_image_encoder
from common.vision.data.files import IMAGES
from common.vision.data.images import picture_sizes
from common.vision.data.pixel_range import image_decoder
from common.vision.settings import is_pretrained
from common.vision.sheets import Sheet, Tile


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
        return {
            split: decoded_rows(rows, hints, decode, settings)[1] for split, rows in splits.items()
        }

    def check(self, items: Labelled) -> None:
        """Accept all: a picture is brought to the model's size and range when it is decoded."""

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

    def show(self, items: Sequence[Item], titles: Sequence[str]) -> Sample:
        return Sheet([[Tile(item.values)] for item in items], notes=titles)

    def sizes(self, items: Labelled) -> list[str]:
        return picture_sizes([item.file for item in items if item.file])
