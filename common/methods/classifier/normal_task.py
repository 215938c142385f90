"""The data of `--labels normal`, and the groups of its `Task`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.core.batches import Examples, evenly_spaced
from common.core.console import flag, notice
from common.core.errors import UserError
from common.core.evaluation import Evaluator
from common.core.samples import Sample
from common.data.cache.features import FrozenFeatures
from common.data.examples import fingerprints
from common.data.reading import training_reading
from common.encoding.freezing import omitted_weights
from common.methods.classifier.anomaly import AnomalyDetector, NormalFeatures
from common.methods.classifier.anomaly_metrics import ScoreHistogram
from common.methods.classifier.evaluation import evaluate_classifier
from common.methods.classifier.model import ModelParts
from common.methods.classifier.novelty import FOLDS, MIN_EXAMPLES
from common.methods.classifier.probe_plan import in_fixed_order
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import (
    leave_out_folds,
    load_labelled,
    read_labelled,
    without_overlaps,
)
from common.methods.classifier.targets import assets_of
from common.modalities import open_modality
from common.training.task import Evaluation, Export, TrainingData, Weights

MAX_EXAMPLES = 4000
MAX_VALUES = 100_000_000
"""Of the pictures' pixels. More than some hundred pictures give no better prototypes."""
NEEDING_CLASSES = (
    "background", "class_weights", "classes", "init_from", "lora_rank", "second_backbone", "stream",
    "teacher", "tune_blocks", "unlabelled_data", "views",
)  # fmt: skip


class NormalData:
    """Reads the examples, and gives the groups of a `Task` for the model that learns from them."""

    def __init__(self, config: InputSettings) -> None:
        for name in NEEDING_CLASSES:
            if getattr(config, name):
                raise UserError(f"{flag(name)} has no effect with --labels normal. Leave it out.")
        self.config = config
        self.modality = open_modality(config)
        reading = training_reading(config)
        found, self.scheme = read_labelled(config, self.modality, reading)
        self.splits = load_labelled(config, self.modality, found, self.scheme, reading, True)
        train = self.splits.train
        if (count := len(set(train.digests()))) < MIN_EXAMPLES:
            raise UserError(
                f"--labels normal needs {MIN_EXAMPLES} different examples to set a threshold by, "
                f"and there are {count}. Give more, or cut long recordings with --window."
            )
        train = train if train[0].window else in_fixed_order(train)
        limit = MAX_EXAMPLES
        if train[0].values.ndim == 3:
            limit = min(limit, max(100, MAX_VALUES // train[0].size))
        if len(train) > limit:
            notice(f"The prototypes and the threshold come from {limit:,} of the examples.")
        self.examples = train.take(evenly_spaced(len(train), limit))
        self.parts = ModelParts(config, self.modality, self.scheme, train, len(self.examples))

    @property
    def description(self) -> str:
        """The method, in plain words."""
        config = self.config
        encoder = config.encoder_in_words if config.pretrained_part else "fixed features"
        return f"Anomaly detection by prototypes of normal examples, on {encoder}"

    @property
    def batches(self) -> TrainingData:
        """Micro-batches of `probe_rows`, which pick the examples' held-out scores."""

        def preview(examples: Examples) -> Sample:
            shown = self.examples.take(examples.indices)
            return self.modality.show(shown, [example.title for example in shown])

        return TrainingData(
            train_size=len(self.examples),
            load=lambda examples: {"probe_rows": torch.tensor(examples.indices)},
            name_of=lambda index: self.examples[index].title,
            preview=preview,
            fingerprint=fingerprints(self.examples, self.splits.val),
            reading=self.splits.reading,
        )

    def weights(self, model: AnomalyDetector, fit: Callable[[NormalFeatures], None]) -> Weights:
        """At the start all processes encode, and the main one calls `fit`."""

        def fit_to(values: Tensor) -> None:
            model.to(values.device)
            names = [example.title for example in self.examples]
            with torch.no_grad():
                fit(NormalFeatures(values, names, list(self._folds())))

        def start(evaluator: Evaluator) -> None:
            name = "whole and patches"
            encoder = self.modality.frozen_encoder(model.encoder, model.features, name)
            encoder = replace(encoder, dtype=torch.float16 if model.layout.patches else None)
            FrozenFeatures(encoder, self.examples).solve(evaluator, fit_to)
            model.cpu()

        return Weights(
            start=start, decays=lambda _: False, frozen=omitted_weights(self.config, model)
        )

    def _folds(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Hold out whole groups and near-copies. Of one recording, a fold is an unbroken part."""
        examples = self.examples
        families = leave_out_folds(examples, self.scheme, self.config)
        if len(np.unique(families)) < 2:  # all look alike, as the parts on a line do
            families = leave_out_folds(examples, self.scheme, None)
        _, numbers = np.unique(families, return_inverse=True)
        folds = numbers * min(FOLDS, numbers.max() + 1) // (numbers.max() + 1)
        for fold in np.unique(folds):
            others, scored = (
                np.flatnonzero(rows).tolist() for rows in (folds != fold, folds == fold)
            )
            learned = without_overlaps(examples, others, scored) or others
            yield torch.tensor(learned), torch.tensor(scored)

    def evaluation(self, model: AnomalyDetector) -> Evaluation:
        """How the model is scored. Its last weights are exported."""
        title = "Normal examples, each scored by prototypes that never saw it"
        return Evaluation(
            evaluate=partial(evaluate_classifier, self.modality, self.scheme),
            val=self.splits.val,
            test=self.splits.test,
            best_by=None,
            overview=lambda: ScoreHistogram(model.usual_scores, np.zeros(0), title),
        )

    def export(self, model: AnomalyDetector) -> Export:
        """What goes into `model/`: prototypes, and no example's features."""
        assets: dict[str, Any] = self.modality.assets | assets_of(self.scheme)
        assets |= {"pixel_range": self.splits.reading.report.pixel_range}
        return Export(
            exported=tuple(
                name for name in model.state_dict() if name != "held_out" and "." not in name
            )
            + tuple(f"{name}." for name, _ in model.named_children()),
            assets=assets | {"layout": asdict(model.layout)},
            next_command="lockstep {recipe} predict {run} --data NEW_DATA --output scores.csv",
        )
