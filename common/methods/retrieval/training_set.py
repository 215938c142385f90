"""Retrieval's data as a task takes it: batches of a few images from each of many classes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from common.core.batches import Examples, class_batch
from common.core.console import notice
from common.core.evaluation import Evaluator
from common.data.cache.features import CachedViews
from common.data.examples import fingerprints
from common.data.reading import training_reading
from common.data.splits.holding_out import hold_out_classes
from common.data.stream.order import StreamedClassBatches, stream_order
from common.methods.retrieval.frozen import evaluate_from_cache, fit_whitening, view_cache
from common.methods.retrieval.model import Embedder
from common.methods.retrieval.search import (
    evaluate_retrieval,
    few_enough,
    searchable,
    searchable_split,
)
from common.methods.retrieval.settings import EmbeddingSettings
from common.training.task import TrainingData
from common.vision.build import (
    frozen_prefixes,
    make_augmentation,
    make_image_reader,
    omitted_weights,
)
from common.vision.data.demo import number_rows
from common.vision.data.images import load_images
from common.vision.sheets import Sheet, Tile


class TrainingSet:
    """The images that have a class. Validation takes whole classes, which training never sees."""

    def __init__(self, config: EmbeddingSettings, model: Embedder) -> None:
        self.config, self.model, encoder = config, model, model.encoder
        reader = make_image_reader(config, encoder, training_reading(config))
        split = partial(hold_out_classes, fraction=config.val_fraction, seed=config.seed_of_split)
        splits = load_images(config, replace(reader, needs_classes=True), number_rows, split)
        self.images = searchable(splits.train, "the training data")
        if config.val_fraction and not splits.val:
            notice("There are too few classes to hold two out, so nothing is validated.")
        val = splits.val and few_enough(splits.val)
        self.val = searchable_split(val, "the validation data", is_named=bool(config.val_data))
        self.test = searchable_split(splits.test, "the test data", is_named=bool(config.test_data))
        self.classes = self.images.classes

        encoder.adapt(self.images.sample())
        self.augment = make_augmentation(config, encoder.framing.size)
        self.cached = CachedViews(
            partial(view_cache, model, self.images, self.augment),
            is_frozen=not config.trains_backbone,
            is_augmented=self.augment.is_random and not (model.whitening or config.views),
            is_streamed=config.stream,
            views=1 + config.views,
        )
        self.evaluate = evaluate_from_cache if self.cached.caches else evaluate_retrieval
        self.required_keys, self.frozen = frozen_prefixes(config), omitted_weights(config, model)
        self.assets = {"backbone": encoder.assets, "pixel_range": splits.reading.pixel_range}
        self.data = TrainingData(
            batches=self._class_batches(),
            name_of=self.images.names.__getitem__,
            preview=self._preview,
            fingerprint=fingerprints(self.images, val),
            reading=splits.reading,
            prepare=self.cached.prepare,
        )

    def __len__(self) -> int:
        return len(self.images)

    @property
    def usual_steps(self) -> int:
        if self.config.pretrained_part:
            return self.config.steps_for(len(self), 300, epochs=3)
        return self.config.steps_for(len(self), 3000, epochs=10)

    def load(self, examples: Examples) -> dict[str, Any]:
        """Return the model's `inputs`, and each image's class as a number in `labels`."""
        labels = torch.from_numpy(self.images.numbers[list(examples.indices)])
        if self.cached.is_filled:
            inputs = {"pixels": self.cached.batch(examples), "encoded": True}
            return {"inputs": inputs, "labels": labels}
        return {"inputs": {"pixels": self._views(examples)}, "labels": labels}

    def start(self, evaluator: Evaluator, head: nn.Linear | None = None) -> None:
        """Fit any whitening in closed form, unless `--init-from` has brought one.

        A classification `head` behind a neck then starts from the classes' means.
        """
        whitening, images, config = self.model.whitening, self.images, self.config
        if not whitening or whitening.weight.any():
            return
        numbers = images.numbers
        if order := stream_order(images.streamed, config):  # the blocks that training opens first
            rows = list(filter(order.examples.is_usable, order.open_at(0).tolist()))
            images, numbers = images.take(rows), numbers[rows]
        fit_whitening(self.model, images, numbers, self.augment, config.views, head, evaluator)

    def _views(self, examples: Examples) -> Any:
        stored = self.images.stored(examples.indices)
        return self.augment(stored, examples.generators(), examples.may_defer)

    def _class_batches(self) -> Callable[[int], list[int]]:
        config, numbers = self.config, self.images.numbers
        if order := stream_order(self.images.streamed, config):
            return StreamedClassBatches(order, numbers, config.per_class)
        members = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
        return partial(class_batch, members, config.batch_size, config.per_class, config.seed)

    def _preview(self, examples: Examples) -> Sheet:
        notes = [f"{self.images.names[at]}\n{self.images.labels[at]}" for at in examples.indices]
        return Sheet([[Tile(view)] for view in self._views(examples).numpy()], notes=notes)
