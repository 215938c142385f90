"""MoCo's data as a task takes it: two views of each image, made in rounds by the actors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.core.batches import Examples
from common.core.console import notice
from common.core.devices import Deferred, default_device
from common.core.evaluation import Evaluator, Report
from common.core.randomness import generator
from common.data.reading import Reading, training_reading
from common.data.splits.holding_out import hold_out
from common.methods.moco.evaluation import KNN, LINEAR, match_views, probe
from common.methods.moco.model import MoCo
from common.methods.moco.settings import ViewSettings
from common.methods.moco.simulator import Simulator
from common.methods.moco.views import (
    ViewSource,
    deferred_views,
    from_images,
    from_simulator,
    pair_rounds,
    show_pairs,
)
from common.training.task import TrainingData
from common.vision.auto import advise_pretrained
from common.vision.build import make_augmentation, make_image_reader
from common.vision.data.demo import digit_rows
from common.vision.data.images import Images, load_images
from common.vision.encoders import ImageEncoder
from common.vision.settings import is_pretrained


class TrainingSet:
    """The images of `--data`, or the frames of `--env`."""

    def __init__(self, config: ViewSettings, encoder: ImageEncoder) -> None:
        self.config, reading = config, training_reading(config)
        self.source = source = open_views(config, encoder, reading)
        self.val, self.test = source.val, source.test
        if self.val and len(self.val) == 1:
            notice("One validation image gives no loss, so the last weights are exported.")
        self.best_by = "loss" if self.val and len(self.val) > 1 else None
        sample = source.sample.sample()
        encoder.adapt(sample)
        if config.data and not (is_pretrained(config.backbone) or config.init_from):
            advise_pretrained(sample.numpy(), source.size)
        self.augment = make_augmentation(config, round(config.view_scale * encoder.framing.size))
        self.rounds = pair_rounds(config, source, self.augment)
        # A GPU makes views of images faster than any number of actors, so it needs no rounds.
        self.views_on_device = source.stored is not None and default_device().type == "cuda"
        self.assets = {"backbone": encoder.assets, "pixel_range": reading.pixel_range}
        self.data = TrainingData(
            rounds=None if self.views_on_device else self.rounds,
            batches=self.rounds.batch,
            name_of=source.name_of,
            preview=partial(show_pairs, source, self.rounds),
            fingerprint=source.fingerprint,
            reading=reading,
        )

    def __len__(self) -> int:
        return self.source.size

    def load(self, examples: Examples) -> dict[str, Any]:
        """Return `query` and `key` views, and as `owner` each key's place in the whole batch.

        A micro-batch makes the keys of other examples than its queries. Otherwise the two would
        share BatchNorm statistics, and a query could find its key by those.
        """
        config = self.config
        regrouped = generator(config.seed, "keys", examples.step).permutation(config.batch_size)
        owners = regrouped[examples.positions]
        keyed = np.array(self.rounds.batch(examples.step))[owners]
        return {
            "query": self._views(examples.indices, 0),
            "key": self._views(keyed.tolist(), 1),
            "owner": torch.from_numpy(owners),
        }

    def evaluate(
        self, temperature: float, model: MoCo, evaluator: Evaluator, images: Images
    ) -> Report:
        """Measure InfoNCE between fixed views and, where there are classes, kNN accuracy."""
        matched = match_views(self.augment, temperature, model, evaluator, images)
        return matched | probe(KNN, self.source.sample, model.encoder, evaluator, images)

    def linear_probe(self, model: MoCo, evaluator: Evaluator, images: Images) -> Report:
        return probe(LINEAR, self.source.sample, model.encoder, evaluator, images)

    def _views(self, examples: Sequence[int], view: int) -> Tensor | Deferred:
        if self.views_on_device:
            return deferred_views(self.config, self.source, self.augment, examples, view)
        return torch.from_numpy(self.rounds.read(examples, view))


def open_views(config: ViewSettings, encoder: ImageEncoder, reading: Reading) -> ViewSource:
    """Open the images of `--data`, or the simulator of `--env`."""
    reader = make_image_reader(config, encoder, reading)
    if not config.env:
        split = partial(hold_out, fraction=config.val_fraction, seed=config.seed_of_split)
        data = load_images(config, reader, digit_rows, split)
        return from_images(config, data.train, data.val, data.test)
    paths = {"val": config.val_data, "test": config.test_data}
    others = {name: reader.read(path, name) for name, path in paths.items() if path}
    simulator = Simulator(
        config.env, config.env_options, config.frame_skip, encoder.framing, config.seed
    )
    return from_simulator(config, simulator, config.walk_length, others)
