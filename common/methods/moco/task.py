"""MoCo's data, and the groups of its `Task`. An example is two views, which the actors make."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import Examples, chunks, evenly_spaced
from common.core.console import notice
from common.core.devices import Deferred, default_device, full_precision, solving_device
from common.core.errors import LockstepError
from common.core.evaluation import MIN_TO_CHOOSE_BY, Evaluator, Report, evaluating
from common.core.randomness import generator
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.data.reading import Reading, training_reading
from common.data.splits.holding_out import hold_out
from common.embedding.examples import ClassReader, embed_examples
from common.encoding.freezing import name_in_words
from common.methods.moco.evaluation import (
    KNN,
    LINEAR,
    dispersion,
    known_images,
    match_views,
    probe,
    state_metrics,
    varying,
    view_agreement,
)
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
from common.training.task import Evaluation, Export, TrainingData, Weights
from common.vision.auto import advise_pretrained
from common.vision.backbones import make_augmentation
from common.vision.demo import digit_rows
from common.vision.modality import ImageModality

COLLAPSED = 0.05
IMAGES_CHECKED = 64
ROUNDING = 1e-6
ALL_ALIKE = 0.002
"""Of the pixels' std, since a simulator's frames are much alike to begin with."""
ADVICE = "Check that the images differ, then lower --lr or raise --key-momentum."
BETTER_FOR_PICTURES = (
    "With some labels, `lockstep classifier --data LABELLED/ --unlabelled-data IMAGES/` "
    "makes more of the others."
)
BETTER_FOR_FRAMES = (
    "In a simple scene, this untrained network or a PCA of the pixels will do. For a richer one, "
    "try a pretrained --backbone."
)
MAX_FITTED = 4000
ROW_BATCH_SIZE = 512


class ViewData:
    """The images of `--data`, or the frames of `--env`."""

    def __init__(self, config: ViewSettings) -> None:
        self.config = config
        self.modality = ImageModality(config)
        self.reading = training_reading(config)
        self.source = _open_views(config, self.modality, self.reading)
        if self.source.val and len(self.source.val) == 1:
            notice("One validation image gives no loss, so the last weights are exported.")
        pixels = self.modality.sample_pixels(self.source.sample)
        self.modality.encoder.adapt(pixels)
        if config.data and not (config.pretrained_part or config.init_from or config.teacher):
            advise_pretrained(pixels.numpy(), self.source.size)
        size = round(config.view_scale * self.modality.framing.size)
        self.augment = make_augmentation(config, size)
        self.rounds = pair_rounds(config, self.source, self.augment, self.modality.framing.shape[2])
        # A GPU makes views of images faster than any number of actors, so it needs no rounds.
        self.views_on_device = self.source.stored is not None and default_device().type == "cuda"
        self.fitted = self.source.sample.take(evenly_spaced(len(self.source.sample), MAX_FITTED))
        """The examples that a projection is solved on."""

    def views(self, examples: Sequence[int], view: int) -> Tensor | Deferred:
        """Return the first or the second view of each example."""
        if self.views_on_device:
            return deferred_views(self.config, self.source, self.augment, examples, view)
        return torch.from_numpy(self.rounds.read(examples, view))

    @property
    def description(self) -> str:
        """The mode and the encoder, in plain words."""
        config = self.config
        encoder = name_in_words(config.pretrained_part)
        return {
            "contrast": f"Momentum contrast on {encoder}",
            "adapter": f"An adapter on frozen {encoder}",
            "student": f"Distillation of {name_in_words(config.teacher)} into {encoder}",
        }[config.mode]


def load(config: ViewSettings) -> ViewData:
    """Open the images or the simulator, and give the backbone any statistics that it needs."""
    return ViewData(config)


def _open_views(config: ViewSettings, modality: ImageModality, reading: Reading) -> ViewSource:
    """Open the images of `--data`, or the simulator of `--env`."""
    reader = ClassReader(modality, reading, config.label_column)
    if not config.env:
        split = partial(hold_out, fraction=config.val_fraction, seed=config.seed_of_split)
        data = reader.load(config, digit_rows, split)
        return from_images(config, modality, data.train, data.val, data.test)
    paths = {"val": config.val_data, "test": config.test_data}
    others = {name: reader.read(path, name) for name, path in paths.items() if path}
    walking = config.frame_skip, modality.framing, config.seed, config.time_gap, config.policy
    simulator = Simulator(config.env, config.env_options, *walking)
    return from_simulator(config, modality, simulator, config.walk_length, others)


def _frozen_part(data: ViewData, model: Any) -> Any:
    """Return the adapter's or the teacher's frozen `backbone`, with its `projection`."""
    return model.key if data.config.mode == "student" else model.encoder


def _frozen_features(
    data: ViewData, model: Any, images: ExampleSet, views: int = 0
) -> FrozenFeatures:
    backbone = _frozen_part(data, model).backbone
    name = "" if backbone is data.modality.encoder else repr([backbone.assets, backbone.framing])
    encoder = data.modality.frozen_encoder(backbone, backbone.joined_groups, name)
    return FrozenFeatures(encoder, images, views)


def make_batches(data: ViewData, model: Any) -> TrainingData:
    """Return the micro-batches: `query` and `key`, and each key's index in the whole batch.

    They are views. Where a frozen backbone would read them, they are its `features` of the plain
    images, unless the data is streamed.
    """
    config = data.config
    source = data.source
    features = None
    if config.mode != "contrast" and not config.stream:
        features = _frozen_features(data, model, source.sample)
    has_no_views = features is not None and config.mode == "adapter"

    def load_batch(examples: Examples) -> dict[str, Any]:
        indices = examples.indices
        positions = torch.tensor(examples.positions)
        if features:
            frozen = features.stacked(source.images_of(indices))
            batch = {"features": frozen, "key_index": positions}
            return batch if has_no_views else batch | {"query": data.views(indices, 0)}
        if config.mode == "student":
            views = data.views(indices, 0), data.views(indices, 0)
            return {"query": views[0], "key": views[1], "key_index": positions}
        # A micro-batch makes the keys of other examples than its queries. Otherwise the two would
        # share BatchNorm statistics, and a query could find its key by those.
        shuffled = generator(config.seed, "keys", examples.step).permutation(config.batch_size)
        key_index = shuffled[examples.positions]
        keyed = np.array(data.rounds.batch(examples.step))[key_index]
        return {
            "query": data.views(indices, 0),
            "key": data.views(keyed.tolist(), 1),
            "key_index": torch.from_numpy(key_index),
        }

    reason = (
        "A frozen backbone has made `features` of each image once. For views, give --no-adapter."
    )
    return TrainingData(
        train_size=source.size,
        load=load_batch,
        steps=_default_steps(config, source.size),
        rounds=None if data.views_on_device or has_no_views else data.rounds,
        batches=data.rounds.batch,
        name_of=source.name_of,
        preview=partial(show_pairs, source, data.rounds),
        fingerprint=source.fingerprint,
        reading=data.reading,
        prepare=features.fill if features else None,
        absent=dict.fromkeys(("query", "key", "pixels"), reason) if features else {},
    )


def _default_steps(config: ViewSettings, examples: int) -> int:
    network = "a pretrained network" if config.pretrained_part else "a new network"
    if config.mode == "adapter":
        case = "an adapter"
    elif config.mode == "student":
        case = f"{network} as student"
    else:
        case = f"{network} on frames" if config.env else network
    if config.stream and config.mode != "contrast":
        case += " on a stream"
    return config.default_steps(case, examples)


def frozen_features(data: ViewData, model: Any, evaluator: Evaluator) -> FrozenFeatures:
    """Return the frozen backbone's or teacher's features of some training images, to `solve` on."""
    model.to(evaluator.device)
    if not data.config.stream:  # so that all are encoded in the same batches
        with evaluating(model):
            _frozen_features(data, model, data.source.sample).fill(evaluator)
    return _frozen_features(data, model, data.fitted)


def regress_on_teacher(data: ViewData, model: Any, evaluator: Evaluator) -> None:
    """Start the student as the linear map from its layers that comes nearest the teacher."""
    student = model.encoder
    device = solving_device(evaluator.device)
    with evaluating(model):
        features = embed_examples(
            student.backbone.joined_groups, data.modality, data.fitted, evaluator
        )
        targets = _projected(data, model, evaluator, data.fitted)  # right only in the main process

    def regress() -> None:
        with full_precision(device):
            student.projection.regress(features.to(device), targets.to(device))

    evaluator.once(regress)


def _projected(
    data: ViewData, model: Any, evaluator: Evaluator, images: ExampleSet, view: int = 0
) -> Tensor:
    """Return the frozen part's output for the plain images or for a view of each, on the CPU."""
    features = _frozen_features(data, model, images, view)
    features.fill(evaluator)
    projection = _frozen_part(data, model).projection
    batches = (features.stacked(run, view) for run in chunks(len(images), ROW_BATCH_SIZE))
    return torch.cat([projection(batch.to(evaluator.device)).cpu() for batch in batches])


class _Scoring:
    """Scores features that were learned without labels."""

    def __init__(self, data: ViewData) -> None:
        self.data = data
        self.known = known_images(data.source.sample)
        if data.config.mode == "adapter":
            self.known = self.known.take(evenly_spaced(len(self.known), MAX_FITTED))
        self._frozen: dict[tuple[int, int], Tensor] = {}

    def frozen(self, model: Any, evaluator: Evaluator, images: ExampleSet, view: int = 0) -> Tensor:
        """Return `_projected` of images that the run holds on to, and compute it only once."""
        if (key := (id(images), view)) not in self._frozen:
            self._frozen[key] = _projected(self.data, model, evaluator, images, view)
        return self._frozen[key]

    def embed(self, model: Any, evaluator: Evaluator, images: ExampleSet, view: int = 0) -> Tensor:
        if self.data.config.mode != "adapter":
            return embed_examples(model.encoder, self.data.modality, images, evaluator)
        projected = self.frozen(model, evaluator, images, view)
        return model.encoder.features_of(projected.to(evaluator.device)).cpu()

    def classes(self, probes: Any, model: Any, evaluator: Evaluator, images: ExampleSet) -> Report:
        embed = partial(self.embed, model, evaluator)
        return probe(probes, self.data.modality, self.known, embed, images)

    def contrast(self, model: Any, evaluator: Evaluator, images: ExampleSet) -> Report:
        """Measure InfoNCE between fixed views and, where they are known, classes and states."""
        data = self.data
        walks = self.data.source.walks
        later = walks[id(images)]["frames"][:, -1] if id(images) in walks else None
        report = match_views(
            data.modality, data.augment, data.config.temperature, model, evaluator, images, later
        )
        if later is not None:
            sides = [
                (self.embed(model, evaluator, frames).numpy(), walks[id(frames)]["state"])
                for frames in (data.source.sample, images)
            ]
            report |= Report(state_metrics(*sides[0], *sides[1]))
        return report | self.classes(KNN, model, evaluator, images)

    def adapter(self, model: Any, evaluator: Evaluator, images: ExampleSet) -> Report:
        embed = partial(self.embed, model, evaluator)
        agreement = view_agreement(embed(images), embed(images, 1), embed(self.data.fitted))
        return Report({"view_agreement": agreement}) | self.classes(KNN, model, evaluator, images)

    def student(self, model: Any, evaluator: Evaluator, images: ExampleSet) -> Report:
        def queries(pixels: Tensor) -> Tensor:
            return model.encoder.adapter(model.encoder.projected(pixels))

        student = embed_examples(queries, self.data.modality, images, evaluator)
        cosine = F.cosine_similarity(student, self.frozen(model, evaluator, images)).mean().item()
        return Report({"loss": 1 - cosine, "teacher_cosine": cosine})


def make_evaluation(data: ViewData) -> Evaluation:
    """Return the evaluation. It uses labels, where there are some, only to score the features."""
    scoring = _Scoring(data)
    mode = data.config.mode
    val = data.source.val
    best_by = "loss" if val and (len(val) > 1 or mode == "student") else None
    if val and (mode == "adapter" or (mode == "contrast" and data.config.best_by_probe)):
        classes = set(scoring.known.classes)
        labelled = sum(label in classes for label in val.labels)
        if len(classes) > 1 and labelled >= MIN_TO_CHOOSE_BY:
            best_by = "knn_accuracy"
        elif mode == "adapter":
            best_by = "view_agreement"
        elif id(val) in data.source.walks:
            walks = (data.source.walks[id(frames)] for frames in (data.source.sample, val))
            best_by = "state_r2" if varying(*(walk["state"] for walk in walks)).any() else best_by
    return Evaluation(
        evaluate=getattr(scoring, mode),
        evaluate_at_end=partial(scoring.classes, KNN | LINEAR if mode == "student" else LINEAR),
        evaluate_untrained=not data.config.stream,
        val=val,
        test=data.source.test,
        best_by=best_by,
        higher_is_better=best_by != "loss",
        advice_if_start_wins=BETTER_FOR_FRAMES if data.config.env else BETTER_FOR_PICTURES,
    )


class CollapseWatch:
    """Warns once if the queries have all become alike."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.has_warned = False

    def __call__(self, queries: Tensor, step: int) -> None:
        if step % self.every or self.has_warned or dispersion(queries) >= COLLAPSED:
            return
        self.has_warned = True
        notice(
            f"Warning: the embeddings have collapsed (train/spread is below {COLLAPSED}). {ADVICE}"
        )


def make_weights(data: ViewData, model: Any) -> Weights:
    """Return the model's layers and frozen weights. A run that has collapsed is not exported."""
    frozen = {"adapter": ("encoder.backbone.",), "student": ("key.backbone.",)}
    return Weights(
        layers=model.layers(),
        frozen=frozen.get(data.config.mode, ()),
        finish=partial(_refuse_collapse, data, model),
    )


def _refuse_collapse(data: ViewData, model: Any, evaluator: Evaluator) -> None:
    """Export no weights that give all images the same embedding."""
    sample = data.source.sample
    images = sample.take(evenly_spaced(len(sample), IMAGES_CHECKED))
    features = F.normalize(_Scoring(data).embed(model, evaluator, images))
    pixels = data.modality.plain(images).flatten(1).float()
    least = ALL_ALIKE * dispersion(F.normalize(pixels)).item() + ROUNDING
    if len(images) > 1 and evaluator.once(lambda: dispersion(features).item()) < least:
        raise LockstepError(
            "The encoder has collapsed: it gives all images the same features, so it is not "
            f"exported. {ADVICE}"
        )


def make_export(data: ViewData, model: Any) -> Export:
    """Return what goes into `model/`: the query encoder, without any head."""
    config = data.config
    next_command = "lockstep {recipe} embed {run} --data IMAGES/ --output features.npz"
    if config.adapter:
        next_command = "lockstep classifier --backbone {run} --data LABELLED/"
    if not (config.data or config.env):
        next_command = "lockstep {recipe} --data IMAGES/  # no labels needed"
    assets = {"backbone": model.encoder.assets, "pixel_range": data.reading.report.pixel_range}
    return Export(
        exported=("encoder.",), assets=data.modality.assets | assets, next_command=next_command
    )
