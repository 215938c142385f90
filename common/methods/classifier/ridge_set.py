"""The training set of a ridge head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import Examples, TensorDict
from common.core.console import notice
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report, evaluating
from common.core.samples import Sample
from common.data.stream.order import stream_order
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.evaluation.overview import overview_of
from common.methods.classifier.evaluation.scoring import BlendEvaluation, as_first_written
from common.methods.classifier.novelty import dealt, thinned
from common.methods.classifier.ridge.blend import Blend
from common.methods.classifier.ridge.label_noise import LabelNoise
from common.methods.classifier.ridge.mixing import (
    MIXER_STRIDE,
    SCALES,
    VALIDATING_STRIDE,
    BlendBatches,
    start_mixer,
)
from common.methods.classifier.ridge.one_shot import assumed_scores
from common.methods.classifier.ridge.self_training import self_trained
from common.methods.classifier.ridge.solving import (
    encode_for_head,
    most_solved,
    rows_to_solve,
    solve_head,
)
from common.methods.classifier.ridge.summing import solve_on_all
from common.methods.classifier.splitting import (
    FEWEST_TO_LEAVE_OUT,
    can_leave_one_out,
    has_one_of_each_class,
    leave_out_folds,
)
from common.methods.classifier.training_set import (
    USUAL_SMOOTHING,
    BatchLoss,
    LabelledData,
    TrainingSet,
)
from common.models.ridge import Ridge, prior_shifts
from common.models.ridge_sums import MOST_FEATURES
from common.training.task import TrainingData

MOST_SOLVED_OF_A_STREAM = 4000


class RidgeSet(TrainingSet):
    """For a ridge head, the mixer that calibrates it, and any network or encoder that learns."""

    exported = ("encoder.", "head.", "mixer.", "network.", "noise.", "novelty.")
    validates_on_kept = False

    def __init__(self, data: LabelledData, model: Blend) -> None:
        super().__init__(data, model)
        config, train = self.config, self.items
        self.solved, self.pool = self._rows_to_solve(), data.unlabelled
        self.withheld = data.withheld
        self.is_one_shot = has_one_of_each_class(train, self.scheme)
        if self.pool and self.is_one_shot:
            raise UserError(
                "--unlabelled-data needs two examples of most classes, to tell whether it helps. "
                "Label more, or leave it out."
            )
        if self.pool and self.targets.known_at(self.solved) is not None:
            raise UserError("--unlabelled-data needs labels without empty cells. Fill them in.")
        # Platt's (1999) smoothing: with few examples, none wrong does not mean that none ever is.
        self.mixer_smoothing = self._smoothing(min(USUAL_SMOOTHING, 2 / len(self.solved)))
        self.assets["features"] = len(model.head.mean)
        model.register_buffer("held_out", torch.zeros(len(self.solved), len(model.head.bias)))
        self.doubts_labels = config.doubt_labels and (
            self.scheme.mode == "hard" or self.scheme.are_votes
        )
        if self.doubts_labels:  # it stays 0 unless the start finds wrong labels
            model.register_buffer("trust", torch.zeros(len(model.head.bias)))
        self.places = torch.zeros(len(train), dtype=torch.long)  # among the solved examples
        self.places[self.solved] = torch.arange(len(self.solved))
        self.honest = self._honest_places()
        self.solved_weights = model.head.weight.numel() + len(model.head.bias)
        self.takes_inputs = bool(model.network) or config.tunes_features
        self.batches: BlendBatches | None = None
        self._scores = BlendEvaluation(self.modality, self.scheme, config.head == "ridge")
        if config.tunes_features:
            model.mixer.requires_grad_(False)  # examples that the head has learned would mislead it
            self.layers = model.encoder.layers()
        elif model.network:
            self.layers = model.network.encoder.layers()
            kept = self._keep_from_network(train)
            self.batches = BlendBatches(len(train), kept, config.batch_size, config.seed)
            self.is_for_mixer = torch.zeros(len(train), dtype=torch.bool)
            self.is_for_mixer[kept] = True
        else:
            self.items = train.take(self.solved)
            self.overview = self._overview if self.honest else None
            if self._can_leave_out(train):
                self.val = Labelled([*train.take(self.honest), *data.withheld])
                self._scores.leave_out(self.val, self.honest)
                left_out = "group" if train[0].group else "example"
                notice(f"Nothing is held out. The val/ figures leave out one {left_out} at a time.")

    def _overview(self) -> Sample:
        with evaluating(self.model):
            logits = self.model(scores=self.model.held_out[self.honest]).cpu().double()
        items = as_first_written(self.scheme, self.items.take(self.honest))
        return overview_of(self.scheme, items, self.scheme.probabilities(logits).numpy())

    def _honest_places(self) -> list[int]:
        """Return the solved examples whose leave-one-out scores say something of new data."""
        if self.is_one_shot:
            notice("Most classes have one example, so none can be left out to validate.")
            return []
        items, ancestry = self.splits.train.take(self.solved), self.splits.reading.ancestry
        if ancestry is None or not self.config.group_related:
            return list(range(len(items)))
        is_learned = ancestry.has_learned([item.digest for item in items])
        if is_learned.any():
            folds = leave_out_folds(items, self.scheme, self.config)
            is_learned = np.isin(folds, folds[is_learned])
            notice(
                f"{is_learned.sum():,} of {len(items):,} examples cannot validate, since a run "
                "that this one starts from was trained on them or their like. New --val-data can."
            )
        return np.flatnonzero(~is_learned).tolist()

    def _rows_to_solve(self) -> list[int]:
        views = 1 + self.config.views
        if stream := self.items.streamed:
            return stream.sample(MOST_SOLVED_OF_A_STREAM // views)
        most = most_solved(self.modality, self.config.effort) // views
        return rows_to_solve(self.scheme.strata(self.items), most)

    def _can_leave_out(self, train: Labelled) -> bool:
        is_open = not (self.val or train.streamed) and self.config.val_fraction is None
        is_open &= len(self.honest) >= FEWEST_TO_LEAVE_OUT
        return is_open and len(self.solved) == len(train) and can_leave_one_out(train, self.scheme)

    def _keep_from_network(self, train: Labelled) -> list[int]:
        """Return the rows that teach the mixer. Where nothing is held out, they validate too."""
        if not self.config.has_rival_start:
            return self.solved[::MIXER_STRIDE]
        solved, validates = train.take(self.solved), self._can_leave_out(train)
        folds = leave_out_folds(solved, self.scheme, self.config)
        stride = VALIDATING_STRIDE if validates else MIXER_STRIDE
        parts = dealt(folds, self.scheme.strata(solved), stride)
        rows = [row for row, part in zip(self.solved, parts, strict=True) if not part]
        if not validates:
            return rows
        scored = sorted(set(rows) & set(self.honest))
        if not scored:
            return rows
        withheld = self.withheld[::VALIDATING_STRIDE]
        self.val, self.validates_on_kept = Labelled([*train.take(scored), *withheld]), True
        self._scores.leave_out(self.val, scored)
        self._all_scored = Labelled([*train.take(self.honest), *self.withheld])
        self._scores.leave_out(self._all_scored, self.honest)
        if self.config.give_up_at:
            self.evaluate_at_end = self._evaluate_start_on_all
        notice(
            f"val: {len(scored):,} of those, which the network never sees and the head leaves out"
        )
        return rows

    def _evaluate_start_on_all(self, model: Blend, evaluator: Evaluator, items: Labelled) -> Report:
        """Where the network was given up, no example has been learned, so all validate."""
        assert model.network
        if items is not self.val or any(own.any() for own in model.network.head.parameters()):
            return Report({})
        return self._scores(model, evaluator, self._all_scored)

    def load(self, examples: Examples) -> dict[str, Any]:
        rows = [at if self.takes_inputs else self.solved[at] for at in examples.indices]
        batch = self.targets.batch(rows, self.mixer_smoothing)
        if self.doubts_labels:
            batch["votes"] = self.targets.votes_at(rows)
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
        names = [
            "head.",
            "held_out",
            "trust",
            "noise.",
            "novelty.",
            "encoder.standardise.",
            "network.standardise.",
        ]
        if source_assets.get("classes") != self.scheme.classes:
            names.append("network.head.")
        if any(source_assets.get(n) != self.assets.get(n) for n in ("channels", "usual_length")):
            names.append("encoder.")  # whose dilations follow the length
        return tuple(names)

    def start(self, loss: BatchLoss, evaluator: Evaluator) -> None:
        items = self.splits.train.take(self.solved)
        features = encode_for_head(self.model, self.config, self.modality, items, evaluator)
        plain, pool = self.config.model_copy(update={"views": 0}), None
        if self.pool:
            self.modality.check(self.pool)
            pool = encode_for_head(self.model, plain, self.modality, self.pool, evaluator)
        if sample := evaluator.once(lambda: self._solve(items, features, pool, loss)):
            train = self.splits.train
            solve_on_all(self.model, self.modality, train, self._targets_of, sample, evaluator)

    def _targets_of(self, rows: list[int]) -> Tensor:
        return self.targets.batch(rows)["targets"]

    def _solve(
        self, items: Labelled, features: Tensor, pool: Tensor | None, loss: BatchLoss
    ) -> Ridge | None:
        """Set all that has a closed form. Return the solution if more examples are to join."""
        model, config, targets = self.model, self.config, self._targets_of(self.solved)
        folds = leave_out_folds(items, self.scheme, config)
        if self.novelty and not config.tunes_features:
            self.novelty.fit(thinned(features[: len(items)]), self.scheme.strata(items), folds)
        known = self.targets.known_at(self.solved)
        has_more = config.effort != "quick" and len(items) < len(self.splits.train)
        can_sum = (
            known is None
            and pool is None
            and config.head == "ridge"
            and features.shape[1] <= MOST_FEATURES
        )
        example, sums = self.modality.batch(items.take([0]), None), has_more and can_sum
        relabel = (lambda _: None) if sums else self._relabelled
        unscaled = None if pool is None else features.clone()
        ridge = solve_head(
            model, features, example, targets, folds, known, relabel, self.is_one_shot
        )
        if pool is not None and unscaled is not None:
            ridge = self._self_trained(ridge, unscaled, pool, targets, folds)
        model.cpu().head.load_state_dict({n: getattr(ridge, n) for n in ("mean", "weight", "bias")})
        model.held_out.copy_(ridge.held_out)
        noise = self._noise(model.held_out)
        if self.is_one_shot:
            smoothed = self.targets.batch(self.solved, self.mixer_smoothing)["targets"]
            model.held_out.copy_(assumed_scores(targets, smoothed))
        elif self.scheme.mode != "regression":
            targets = targets if known is None else torch.where(known, targets, model.head.bias)
            model.held_out += prior_shifts(targets, torch.from_numpy(folds))
        self._start_mixer(loss, noise)
        return ridge if sums else None

    def _self_trained(
        self, ridge: Ridge, features: Tensor, pool: Tensor, targets: Tensor, folds: np.ndarray
    ) -> Ridge:
        better, share = self_trained(ridge, features, pool, targets, folds, self.scheme.mode)
        before, after = (float((own.held_out - targets).square().sum()) for own in (ridge, better))
        if share:
            notice(f"The unlabelled examples lower the held-out error by {1 - after / before:.0%}.")
        else:
            notice("The unlabelled examples bring no clear gain, so the head is left as it was.")
        return better

    def _noise(self, held_out: Tensor) -> LabelNoise | None:
        """Return the labels' noise, where several people have voted or it plainly shows."""
        if not self.doubts_labels or self.is_one_shot:
            return None
        noise = LabelNoise.of(held_out, self.targets.votes_at(self.solved))
        return noise if self.scheme.are_votes or noise.is_evident else None

    def _relabelled(self, held_out: Tensor) -> Tensor | None:
        if not (noise := self._noise(held_out)):
            return None
        return noise.logits(held_out, self.targets.votes_at(self.solved)).softmax(1)

    def _start_mixer(self, loss: BatchLoss, noise: LabelNoise | None) -> None:
        model, batch = self.model, self.targets.batch(self.solved, self.mixer_smoothing)
        scales = [noise.scale] if noise else SCALES
        start_mixer(model, self.scheme, batch["class_weights"], lambda x: loss(x, batch), scales)
        if model.network and not self.config.init_from:  # so that the start is the head alone
            for parameter in model.network.head.parameters():
                nn.init.zeros_(parameter)
        if noise:
            model.trust.copy_(noise.trust)
            if model.noise:
                model.noise.chances.copy_(noise.accidents)
            notice(
                f"About {noise.rate:.0%} of the labels look like accidents, so each is weighed "
                "against what the model sees. `audit` lists the likeliest errors, and "
                "--no-doubt-labels takes all as they are."
            )

    def believed(self, logits: Tensor, batch: TensorDict) -> TensorDict:
        if "votes" not in batch:
            return batch
        trust, smoothing = self.model.trust, self.mixer_smoothing
        posterior = (logits.detach() + trust * batch["votes"]).softmax(1)
        smoothed = (1 - smoothing) * posterior + smoothing / len(trust)
        return batch | {"targets": torch.where(trust.any(), smoothed, batch["targets"])}

    def finish(self, evaluator: Evaluator) -> None:
        if self.config.tunes_features:  # fixed features had their turn at the start
            super().finish(evaluator)

    def evaluate(self, model: Any, evaluator: Evaluator, items: Labelled) -> Report:
        evaluate = super().evaluate if self.config.tunes_features else self._scores
        return evaluate(model, evaluator, items)

    @property
    def best_by(self) -> str | None:
        if self.validates_on_kept:
            return self.usual_metric
        return super().best_by if self.takes_inputs else None

    @property
    def data(self) -> TrainingData:
        order = stream_order(self.items.streamed, self.config) if self.takes_inputs else None
        data = super().data
        pool = {"unlabelled": self.pool.fingerprint()} if self.pool else {}
        return replace(
            data, batches=self.batches or order, fingerprint={**data.fingerprint, **pool}
        )

    @property
    def _is_augmented(self) -> bool:
        return self.takes_inputs or bool(self.config.views)
