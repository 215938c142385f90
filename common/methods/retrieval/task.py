"""Retrieval's data, and the groups of its `Task`. Validation takes classes that training lacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import Examples, chunks, class_batch
from common.core.console import notice
from common.core.evaluation import Evaluator, Report
from common.core.samples import Sample
from common.data.cache.features import FrozenEncoder, FrozenFeatures
from common.data.examples import ExampleSet
from common.data.reading import Reading, training_reading
from common.data.splits.holding_out import hold_out_classes
from common.data.stream.order import StreamedClassBatches, stream_order
from common.embedding.examples import ClassReader, class_fingerprints
from common.encoding.freezing import frozen_prefixes, omitted_weights
from common.encoding.modality import Modality
from common.methods.retrieval.model import Embedder, TextSpace, make_encoder
from common.methods.retrieval.search import (
    evaluate_retrieval,
    few_enough,
    score_embeddings,
    searchable,
    searchable_split,
)
from common.methods.retrieval.settings import EmbeddingSettings
from common.methods.retrieval.text_search import fit_text_map, text_space
from common.modalities import open_modality
from common.models.masked import unpad_batch
from common.training.task import Evaluation, Export, TrainingData, Weights
from common.vision.demo import number_rows

EMBEDDING_BATCH_SIZE = 256
MAX_ROWS = 4000
"""Of the features that a whitening is fitted to."""


@dataclass(frozen=True)
class RetrievalData:
    """The examples that have a class."""

    config: EmbeddingSettings
    modality: Modality
    encoder: Any
    train: ExampleSet
    val: ExampleSet | None
    test: ExampleSet | None
    fingerprint: Mapping[str, str]
    reading: Reading
    text_space: TextSpace | None

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    @property
    def description(self) -> str:
        """The mode, the encoder and the classes, in plain words."""
        encoder = self.config.encoder_in_words
        method = {
            "gradient": f"Metric learning on {encoder}",
            "probe": f"Whitening and a linear probe on {encoder}",
            "finetune": f"Whitening, then fine-tuning of {encoder}",
        }[self.config.mode]
        return f"{method}, {len(self.classes):,} classes"


def load(config: EmbeddingSettings) -> RetrievalData:
    """Read the examples, and give the backbone any statistics that it needs."""
    modality = open_modality(config)
    reading = training_reading(config)
    noun = modality.noun
    reader = ClassReader(modality, reading, config.label_column, needs_classes=True)
    split = partial(hold_out_classes, fraction=config.val_fraction, seed=config.seed_of_split)
    splits = reader.load(config, number_rows, split)
    train = searchable(splits.train, "the training data", noun)
    if config.val_fraction and not splits.val:
        notice("There are too few classes to hold two out, so nothing is validated.")
    held_out = splits.val and few_enough(splits.val, noun)
    val = searchable_split(held_out, "the validation data", noun, bool(config.val_data))
    test = searchable_split(splits.test, "the test data", noun, bool(config.test_data))
    encoder = make_encoder(config, modality, train)
    fingerprint = class_fingerprints(modality, train, held_out)
    text = text_space(config, modality)
    return RetrievalData(config, modality, encoder, train, val, test, fingerprint, reading, text)


def class_sampler(data: RetrievalData, per_class: int) -> Callable[[int], list[int]]:
    """Return step -> a batch with `per_class` examples from each of as many classes as fit."""
    config = data.config
    numbers = data.train.numbers
    if order := stream_order(data.train.streamed, config):
        return StreamedClassBatches(order, numbers, per_class)
    members = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    return partial(class_batch, members, config.batch_size, per_class, config.seed)


def _frozen_encoder(data: RetrievalData, model: Embedder) -> FrozenEncoder:
    name = "" if model.whitening else f"retrieval {model.attends} {model.flattens}"
    return data.modality.frozen_encoder(model.encoder, model.encode, name)


def _has_fixed_features(data: RetrievalData) -> bool:
    """Whether the backbone is frozen, and an example has only so many fixed views."""
    config = data.config
    has_new_views = (
        data.modality.augments(data.train) and config.mode == "gradient" and not config.views
    )
    return not (config.trains_backbone or config.stream or has_new_views)


def make_batches(data: RetrievalData, model: Embedder) -> TrainingData:
    """Return the micro-batches: the model's `inputs`, and each class as a number in `labels`.

    The inputs are `values` with any `mask`, or a frozen backbone's `features` of them.
    """
    config = data.config
    modality = data.modality
    train = data.train
    features = None
    absent = {}
    if _has_fixed_features(data):
        features = FrozenFeatures(_frozen_encoder(data, model), train, config.views)
        reason = (
            f"The encoder is frozen, so its inputs are `features`. Give {modality.unfreezing_flag}."
        )
        absent = dict.fromkeys(("values", "pixels"), reason)

    def load_batch(examples: Examples) -> dict[str, Any]:
        labels = torch.from_numpy(train.numbers[list(examples.indices)])
        if features and features.is_filled:
            return {"inputs": {"features": features.batch(examples)}, "labels": labels}
        example_set = train.take(examples.indices)
        inputs = modality.batch(example_set, examples.generators(), examples.may_defer)
        return {"inputs": inputs, "labels": labels}

    def preview(examples: Examples) -> Sample:
        example_set = train.take(examples.indices)
        views = ExampleSet.of_arrays(
            unpad_batch(**modality.batch(example_set, examples.generators()))
        )
        return modality.show(
            views, [f"{n}\n{c}" for n, c in zip(example_set.names, example_set.labels, strict=True)]
        )

    is_new = config.mode == "gradient" and not config.pretrained_part
    length = "a new network" if is_new else "a pretrained network"
    return TrainingData(
        train_size=len(train),
        load=load_batch,
        steps=config.default_steps(length, len(train)),
        name_of=lambda index: train[index].title,
        preview=preview,
        fingerprint=data.fingerprint,
        reading=data.reading,
        prepare=features.fill if features else None,
        absent=absent,
    )


def on_frozen_features(
    data: RetrievalData, model: Embedder, fit: Callable[[Tensor, Tensor], None]
) -> Callable[[Evaluator], None]:
    """Return a task's `start`: all processes encode, and the main one calls `fit`.

    It gets (rows, features) and their class numbers: of every view, and of very many examples only
    some. It is not called where the model has no whitening, or `--init-from` has brought one.
    """

    def start(evaluator: Evaluator) -> None:
        if not model.whitening or model.whitening.weight.any():
            return
        rows = _rows_to_fit(data)
        labels = torch.from_numpy(data.train.numbers[rows]).repeat(1 + data.config.views)
        encoder = _frozen_encoder(data, model.to(evaluator.device))
        features = FrozenFeatures(encoder, data.train.take(rows), data.config.views)
        features.solve(evaluator, lambda values: fit(values, labels.to(values.device)))

    return start


def _rows_to_fit(data: RetrievalData) -> list[int]:
    rows = list(range(len(data.train)))
    if order := stream_order(data.train.streamed, data.config):  # the blocks that are opened first
        rows = list(filter(order.examples.is_usable, order.open_at(0).tolist()))
    limit = MAX_ROWS // (1 + data.config.views)
    if len(rows) <= limit:
        return rows
    numbers = data.train.numbers[rows]  # a few examples of each of many classes
    by_class = np.argsort(numbers, kind="stable")
    ranks = np.arange(len(rows)) - np.searchsorted(numbers[by_class], numbers[by_class])
    each = max(4, limit // len(np.unique(numbers)))
    return [rows[index] for index in sorted(by_class[ranks < each][:limit].tolist())]


def make_weights(data: RetrievalData, model: Embedder) -> Weights:
    """Return the model's layers, and which weights are frozen."""
    fit_text = partial(fit_text_map, data.config, data.modality, data.train, model)
    return Weights(
        finish=fit_text if model.text and not model.kept else None,
        layers=[*model.encoder.layers(), nn.ModuleList([model.attention, model.projection])],
        required_keys=frozen_prefixes(data.config),
        frozen=omitted_weights(data.config, model),
    )


def make_evaluation(data: RetrievalData) -> Evaluation:
    """Return the evaluation, in which each example searches the others. MAP@R chooses the best."""

    def evaluate_from_cache(model: Embedder, evaluator: Evaluator, examples: ExampleSet) -> Report:
        features = FrozenFeatures(_frozen_encoder(data, model), examples)
        features.fill(evaluator)
        batches = map(features.stacked, chunks(len(examples), EMBEDDING_BATCH_SIZE))
        embeddings = [model(features=batch.to(evaluator.device)).cpu() for batch in batches]
        return score_embeddings(data.modality, evaluator, examples, torch.cat(embeddings))

    evaluate = partial(evaluate_retrieval, data.modality)
    return Evaluation(
        evaluate=evaluate_from_cache if _has_fixed_features(data) else evaluate,
        evaluate_untrained=not data.config.stream,
        val=data.val,
        test=data.test,
        best_by="map_at_r",
        higher_is_better=True,
    )


def make_export(data: RetrievalData, model: Embedder) -> Export:
    """Return what goes into `model/`: all but the head `classes`, which only training needs."""
    next_command = (
        "lockstep {recipe} search {run} --gallery GALLERY/ --query FILE --output hits.csv"
    )
    if not data.config.data:
        next_command = "lockstep {recipe} --data IMAGES/  # a folder for each class"
    assets = data.modality.assets | {"pixel_range": data.reading.report.pixel_range}
    if data.text_space:
        assets["text_space"] = list(data.text_space)
    return Export(
        exported=tuple(f"{name}." for name, _ in model.named_children() if name != "classes"),
        assets=assets,
        next_command=next_command,
    )
