"""The training set of a ridge head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from common.core.batches import Examples
from common.core.console import notice
from common.core.evaluation import Evaluator, Report
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.evaluation.scoring import BlendEvaluation
from common.methods.classifier.ridge.blend import Blend
from common.methods.classifier.ridge.solving import (
    BlendBatches,
    encode_for_head,
    most_solved,
    rows_to_solve,
    solve_head,
    start_mixer,
)
from common.methods.classifier.splitting import can_leave_one_out, leave_out_folds
from common.methods.classifier.training_set import (
    USUAL_SMOOTHING,
    BatchLoss,
    LabelledData,
    TrainingSet,
)
from common.models.ridge import prior_shifts
from common.training.task import TrainingData


class RidgeSet(TrainingSet):
    """For a ridge head, the mixer that calibrates it, and any network or encoder that learns."""

    exported = ("encoder.", "head.", "mixer.", "network.")

    def __init__(self, data: LabelledData, model: Blend) -> None:
        super().__init__(data, model)
        config, train = self.config, self.items
        most = most_solved(self.modality) // (1 + config.views)
        self.solved = rows_to_solve(self.scheme.strata(train), most)
        # Platt's (1999) smoothing: with few examples, none wrong does not mean that none ever is.
        self.mixer_smoothing = self._smoothing(min(USUAL_SMOOTHING, 2 / len(self.solved)))
        self.assets["features"] = len(model.head.mean)
        model.register_buffer("held_out", torch.zeros(len(self.solved), len(model.head.bias)))
        self.places = torch.zeros(len(train), dtype=torch.long)  # among the solved examples
        self.places[self.solved] = torch.arange(len(self.solved))
        self.takes_inputs = bool(model.network) or config.tunes_features
        self.batches: BlendBatches | None = None
        self._scores = BlendEvaluation(self.modality, self.scheme, train, config.head == "ridge")
        if config.tunes_features:
            model.mixer.requires_grad_(False)  # examples that the head has learned would mislead it
            self.layers = model.encoder.layers()
        elif model.network:
            self.layers = model.network.encoder.layers()
            self.batches = BlendBatches(len(train), self.solved, config.batch_size, config.seed)
            self.is_for_mixer = torch.zeros(len(train), dtype=torch.bool)
            self.is_for_mixer[self.batches.for_mixer] = True
        else:
            self.items = train.take(self.solved)
            self._validate_by_leaving_out(train)

    def _validate_by_leaving_out(self, train: Labelled) -> None:
        is_open = not self.val and self.config.val_fraction is None and len(self) == len(train)
        if is_open and can_leave_one_out(train, self.scheme):
            self.val, left_out = train, "group" if train[0].group else "example"
            notice(f"Nothing is held out. The val/ figures leave out one {left_out} at a time.")

    def load(self, examples: Examples) -> dict[str, Any]:
        rows = [at if self.takes_inputs else self.solved[at] for at in examples.indices]
        batch = self.targets.batch(rows, self.mixer_smoothing)
        inputs = self._inputs(examples) if self.takes_inputs else {}
        if not self.config.tunes_features:
            inputs["places"] = self.places[rows]
        if self.batches:
            for_mixer = inputs["for_mixer"] = self.is_for_mixer[rows]
            for_network = self.targets.batch(rows, self._smoothing())["targets"]
            batch["targets"] = torch.where(for_mixer[:, None], batch["targets"], for_network)
        return {"inputs": inputs, **batch}

    def skipped_keys(self, source_assets: Mapping[str, Any]) -> tuple[str, ...]:
        """Take another run's filters and network. The head is solved again, on this data."""
        names = ["head.", "held_out", "encoder.standardise.", "network.standardise."]
        if source_assets.get("classes") != self.scheme.classes:
            names.append("network.head.")
        if any(source_assets.get(n) != self.assets.get(n) for n in ("channels", "usual_length")):
            names.append("encoder.")  # whose dilations follow the length
        return tuple(names)

    def start(self, loss: BatchLoss, evaluator: Evaluator) -> None:
        items = self.splits.train.take(self.solved)
        features = encode_for_head(self.model, self.config, self.modality, items, evaluator)
        evaluator.once(lambda: self._solve(items, features, loss))

    def _solve(self, items: Labelled, features: Tensor, loss: BatchLoss) -> None:
        targets = self.targets.batch(self.solved)["targets"]
        folds = leave_out_folds(items, self.scheme, self.config.group_related)
        known = (
            None
            if self.targets.known is None
            else torch.from_numpy(self.targets.known[self.solved])
        )
        if known is not None:  # so that an empty cell moves no mean
            targets = torch.where(known, targets, targets.sum(0) / known.sum(0).clamp(min=1))
        example = self.modality.batch(items.take([0]), None)
        solve_head(self.model, features, example, targets, folds, known)
        if self.scheme.mode != "regression":
            self.model.held_out += prior_shifts(targets, torch.from_numpy(folds))
        batch = self.targets.batch(self.solved, self.mixer_smoothing)
        start_mixer(self.model, self.scheme, batch["class_weights"], lambda x: loss(x, batch))

    def evaluate(self, model: Any, evaluator: Evaluator, items: Labelled) -> Report:
        evaluate = super().evaluate if self.config.tunes_features else self._scores
        return evaluate(model, evaluator, items)

    @property
    def best_by(self) -> str | None:
        return super().best_by if self.takes_inputs else None

    @property
    def data(self) -> TrainingData:
        return replace(super().data, batches=self.batches)

    @property
    def _is_augmented(self) -> bool:
        return self.takes_inputs or bool(self.config.views)
