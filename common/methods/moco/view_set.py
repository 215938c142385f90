"""MoCo's data as a task takes it: two views of each image, made in rounds by the actors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import Examples, evenly_spaced
from common.core.console import notice
from common.core.devices import Deferred, default_device
from common.core.errors import LockstepError
from common.core.evaluation import Evaluator, Report
from common.core.randomness import generator
from common.data.reading import Reading, training_reading
from common.data.splits.holding_out import hold_out
from common.methods.moco.evaluation import KNN, LINEAR, known_images, match_views, probe
from common.methods.moco.metrics import dispersion
from common.methods.moco.settings import ViewSettings
from common.methods.moco.simulator import Simulator
from common.methods.moco.state_probe import state_metrics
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
from common.vision.embedding import embed_images
from common.vision.encoders import ImageEncoder

COLLAPSED = 0.05
IMAGES_CHECKED, ROUNDING = 64, 1e-6
ALL_ALIKE = 0.002
"""Of the pixels' spread, since a simulator's frames are much alike to begin with."""
ADVICE = "Check that the images differ, then lower --lr or raise --key-momentum."


class TrainingSet:
    """The images of `--data`, or the frames of `--env`."""

    frozen: tuple[str, ...] = ()
    start_competes = higher_is_better = has_collapsed = False

    def __init__(self, config: ViewSettings, encoder: ImageEncoder) -> None:
        self.config, reading = config, training_reading(config)
        self.source = source = open_views(config, encoder, reading)
        self.val, self.test = source.val, source.test
        if self.val and len(self.val) == 1:
            notice("One validation image gives no loss, so the last weights are exported.")
        self.best_by = "loss" if self.val and len(self.val) > 1 else None
        self.known, sample = known_images(source.sample), source.sample.sample()
        encoder.adapt(sample)
        if config.data and not (config.pretrained_part or config.init_from or config.teacher):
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
            "query": self.views(examples.indices, 0),
            "key": self.views(keyed.tolist(), 1),
            "owner": torch.from_numpy(owners),
        }

    @property
    def usual_steps(self) -> int:
        config = self.config
        if config.env:  # whose frames have no end, and so no epochs
            return config.steps_for(0, 300 if config.pretrained_part else 1000, epochs=0)
        if config.pretrained_part:
            return config.steps_for(len(self), 300, epochs=2)
        return config.steps_for(len(self), 4000, epochs=20)

    def watch(self, queries: Tensor, step: int) -> None:
        """Warn once if the queries have all become alike."""
        if step % self.config.log_every or self.has_collapsed or dispersion(queries) >= COLLAPSED:
            return
        self.has_collapsed = True
        notice(
            f"Warning: the embeddings have collapsed (train/spread is below {COLLAPSED}). {ADVICE}"
        )

    def refuse_collapse(self, model: Any, evaluator: Evaluator) -> None:
        """Export no weights that give all images the same embedding."""
        sample = self.source.sample
        images = sample.take(evenly_spaced(len(sample), IMAGES_CHECKED))
        features = F.normalize(self.embedder(model, evaluator)(images))
        pixels = torch.from_numpy(images.plain(range(len(images)))).flatten(1).float()
        least = ALL_ALIKE * dispersion(F.normalize(pixels)).item() + ROUNDING
        if len(images) > 1 and evaluator.once(lambda: dispersion(features).item()) < least:
            raise LockstepError(
                "The encoder has collapsed: it gives all images the same features, so it is not "
                f"exported. {ADVICE}"
            )

    def start(self, model: Any, evaluator: Evaluator) -> None:
        """Set the weights that have a closed form. The key encoder starts as the query encoder."""
        model.momentum_update(0)

    def embedder(self, model: Any, evaluator: Evaluator) -> Callable[..., Tensor]:
        return partial(embed_images, model.encoder, evaluator=evaluator)

    def evaluate(self, model: Any, evaluator: Evaluator, images: Images) -> Report:
        """Measure InfoNCE between fixed views and, where they are known, classes and states."""
        embed, walks = self.embedder(model, evaluator), self.source.walks
        later = walks[id(images)]["frames"][:, -1] if id(images) in walks else None
        report = match_views(self.augment, self.config.temperature, model, evaluator, images, later)
        if later is not None:
            sides = [
                (embed(own).numpy(), walks[id(own)]["state"])
                for own in (self.source.sample, images)
            ]
            report |= Report(state_metrics(*sides[0], *sides[1]))
        return report | probe(KNN, self.known, embed, images)

    def evaluate_at_end(self, model: Any, evaluator: Evaluator, images: Images) -> Report:
        return probe(LINEAR, self.known, self.embedder(model, evaluator), images)

    def views(self, examples: Sequence[int], view: int) -> Tensor | Deferred:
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
    walking = config.frame_skip, encoder.framing, config.seed, config.time_gap, config.policy
    simulator = Simulator(config.env, config.env_options, *walking)
    return from_simulator(config, simulator, config.walk_length, others)
