"""The groups of the classifier's `Task`: its batches, weights, evaluation and export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from common.core.batches import Examples
from common.core.cache_folder import digest_of
from common.core.console import shell_word
from common.core.evaluation import MIN_TO_CHOOSE_BY, Evaluator, Report, evaluating
from common.core.samples import Sample
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet, fingerprints
from common.data.stream.order import stream_order
from common.encoding.freezing import frozen_prefixes, omitted_weights
from common.methods.classifier.charts import overview_of
from common.methods.classifier.data import ClassifierData
from common.methods.classifier.evaluation import (
    BlendEvaluation,
    as_first_written,
    evaluate_classifier,
    logits_and_features,
)
from common.methods.classifier.model import Blend
from common.methods.classifier.novelty import MAX_EXAMPLES, MIN_EXAMPLES
from common.methods.classifier.probe_plan import EnsembleBatches, ProbePlan
from common.methods.classifier.splitting import leave_out_folds
from common.methods.classifier.targets import assets_of
from common.models.masked import unpad_batch
from common.training.task import Evaluation, Export, TrainingData, Weights, is_matrix


def make_batches(data: ClassifierData, model: Any) -> TrainingData:
    """Return the micro-batches. Each has smoothed `targets`, `weights` and `class_weights`.

    `inputs` are the model's arguments. Under a linear probe, `probe_rows` come in their place.
    """
    batches = _Batches(data, model)
    config = data.config
    plan = data.plan
    order: Callable[[int], Sequence[int]] | None = None
    if plan and config.mode == "ensemble":
        order = EnsembleBatches(len(data.train), plan.stacking_rows, config.batch_size, config.seed)
    elif config.mode != "probe":
        order = stream_order(data.train.streamed, config)
    fingerprint = fingerprints(batches.examples, data.splits.val)
    if data.unlabelled:
        fingerprint["unlabelled"] = data.unlabelled.fingerprint()
    if data.descriptions:
        fingerprint["classes"] = digest_of(list(data.descriptions.items()))
    if data.teacher:
        fingerprint["teacher"] = data.teacher.digest
    length = f"a new network on {data.modality.noun}"
    absent = {}
    if config.mode == "probe" or batches.features:
        reason = (
            f"The encoder is frozen, so the steps see its features and no {data.modality.noun}. "
            f"To train on those, give {data.modality.unfreezing_flag}."
        )
        absent = dict.fromkeys(("inputs", "values", "pixels"), reason)
    return TrainingData(
        train_size=len(batches.examples),
        example_count=len(data.train),
        load=batches.load,
        steps=config.default_steps(
            "a pretrained network" if config.pretrained_part else length, len(data.train)
        ),
        batches=order,
        name_of=lambda index: batches.examples[index].title,
        preview=batches.preview,
        fingerprint=fingerprint,
        reading=data.splits.reading,
        prepare=batches.features.fill if batches.features else None,
        absent=absent,
    )


class _Batches:
    def __init__(self, data: ClassifierData, model: Any) -> None:
        config = data.config
        plan = data.plan
        self.data = data
        self.mode = config.mode
        self.examples = data.train.take(plan.rows) if plan and self.mode == "probe" else data.train
        self.has_votes = hasattr(model, "trust")
        self.is_for_stacking = torch.zeros(len(data.train), dtype=torch.bool)
        self.is_for_stacking[plan.stacking_rows if plan else []] = True
        self.features: FrozenFeatures | None = None
        is_frozen = not (plan or config.trains_backbone)
        if is_frozen and not (config.stream or data.modality.augments(data.train)):
            frozen = nn.ModuleList([model.standardise, model.encoder])
            encoder = data.modality.frozen_encoder(frozen, model.encode, repr(data.modality.assets))
            self.features = FrozenFeatures(encoder, data.train)

    def load(self, examples: Examples) -> dict[str, Any]:
        data = self.data
        plan = self.data.plan
        rows = list(examples.indices)
        if plan and self.mode == "probe":
            rows = [plan.rows[index] for index in rows]
        smoothing = data.network_smoothing if data.config.wise_ft else data.smoothing
        batch: dict[str, Any] = data.targets.batch(rows, smoothing)
        if self.has_votes:
            batch["votes"] = data.targets.votes_at(rows)
        if self.features and self.features.is_filled:
            batch["inputs"] = {"features": self.features.batch(examples)}
        elif self.mode != "probe":
            example_set = self.examples.take(rows)
            batch["inputs"] = data.modality.batch(
                example_set, examples.generators(), examples.may_defer
            )
        if plan and self.mode != "finetune":
            batch["probe_rows"] = plan.index_among_rows[rows]
        if self.mode == "ensemble":
            for_stacking = batch["for_stacking"] = self.is_for_stacking[rows]
            for_network = data.targets.batch(rows, data.network_smoothing)["targets"]
            batch["targets"] = torch.where(for_stacking[:, None], batch["targets"], for_network)
        return batch

    def preview(self, examples: Examples) -> Sample:
        example_set = self.examples.take(examples.indices)
        truth = self.data.scheme.truth(example_set)
        labels = [
            self.data.scheme.named(row) if example.label else "no label"
            for example, row in zip(example_set, truth, strict=True)
        ]
        titles = [
            f"{number}. {example.title}: {label}"
            for number, (example, label) in enumerate(
                zip(example_set, labels, strict=True), start=1
            )
        ]
        is_augmented = self.mode != "probe" or bool(self.data.config.views)
        batch = self.data.modality.batch(
            example_set, examples.generators() if is_augmented else None
        )
        pairs = zip(example_set, unpad_batch(**batch), strict=True)
        return self.data.modality.show(
            [replace(i, _arrays=[values], _index=0) for i, values in pairs], titles
        )


def make_weights(data: ClassifierData, model: Any) -> Weights:
    """Return the model's layers, which weights are frozen, and which `--init-from` leaves out."""
    config = data.config
    layers: Sequence[nn.Module] = ()
    if config.mode == "gradient":
        layers = [*model.encoder.layers(), model.head]
    elif config.wise_ft:
        layers = [*model.tuned.encoder.layers(), model.tuned.head]
    elif config.mode != "probe":
        layers = (model.network or model).encoder.layers()
    learns_features = config.mode in ("gradient", "finetune")
    return Weights(
        layers=layers,
        decays=is_matrix,
        frozen=omitted_weights(config, model),
        required_keys=() if data.plan else frozen_prefixes(config),
        skipped_keys=partial(_skipped_keys, data),
        finish=partial(_fit_novelty, data, model) if learns_features else None,
    )


def _skipped_keys(data: ClassifierData, source_assets: Mapping[str, Any]) -> tuple[str, ...]:
    """Name the weights of an `--init-from` run that do not carry over to this data."""
    classes = data.scheme.classes
    if not data.plan:
        has_same_classes = source_assets.get("classes", classes) == classes
        return ("standardise.", "novelty.") + (() if has_same_classes else ("head.",))
    names = ["head.", "held_out", "trust", "noise.", "novelty."]  # which are solved again
    names += ["encoder.standardise.", "network.standardise."]
    if source_assets.get("classes") != classes:
        names.append("network.head.")
    assets = data.modality.assets
    if any(source_assets.get(name) != assets.get(name) for name in ("channels", "usual_length")):
        names.append("encoder.")  # whose dilations follow the length
    return tuple(names)


def _fit_novelty(data: ClassifierData, model: Any, evaluator: Evaluator) -> None:
    """Learn what ordinary inputs are like to the exported weights."""
    if not (novelty := getattr(model, "novelty", None)):
        return
    train = data.train.sample(MAX_EXAMPLES)
    val = data.splits.val and data.splits.val.sample(MAX_EXAMPLES // 2)
    encode = partial(logits_and_features, data.modality, model, evaluator)
    features = encode(train)[1]
    new = encode(val)[1] if val and len(val) >= 2 * MIN_EXAMPLES else None
    if features.isfinite().all() and (new is None or new.isfinite().all()):
        folds = leave_out_folds(train, data.scheme, None)
        evaluator.once(lambda: novelty.fit(features, data.scheme.strata(train), folds, new))


def make_evaluation(
    data: ClassifierData, model: Any, refit: Callable[[Evaluator], None] | None = None
) -> Evaluation:
    """Return how the model is scored. Leave-one-out scores may stand in for validation data.

    With `--wise-ft`, `refit` comes before each validation, so a checkpoint holds what was scored.
    """
    config = data.config
    plan = data.plan
    if teacher := data.teacher:

        def evaluate_student(model: Any, evaluator: Evaluator, examples: ExampleSet) -> Report:
            if refit and config.wise_ft and examples is data.splits.val and model.tuned.has_learned:
                refit(evaluator)
            return teacher.evaluate(data.modality, data.scheme, model, evaluator, examples)

        return Evaluation(
            evaluate=evaluate_student,
            val=data.splits.val,
            test=data.splits.test,
            best_by=None if config.mode == "probe" else "teacher_brier",
        )
    metric = "rmse" if data.labels == "regression" else "brier"
    evaluation = Evaluation(
        evaluate=partial(evaluate_classifier, data.modality, data.scheme),
        val=data.splits.val,
        test=data.splits.test,
        best_by=metric if len(data.splits.val or ()) >= MIN_TO_CHOOSE_BY else None,
    )
    if not plan or config.mode == "finetune":
        return evaluation
    scores = BlendEvaluation(data.modality, data.scheme)
    evaluation = replace(evaluation, evaluate=scores, val=plan.val or data.splits.val)
    if plan.val:
        scores.leave_out(plan.val, plan.validating_rows)
    if config.mode == "probe":
        overview = partial(_overview, data, plan, model) if plan.honest else None
        return replace(evaluation, best_by=None, overview=overview)
    if not plan.val:
        return evaluation
    everything = ExampleSet([*data.train.take(plan.honest), *data.withheld])
    scores.leave_out(everything, plan.honest)

    def score_probe_alone(model: Any, evaluator: Evaluator, examples: ExampleSet) -> Report:
        """Where the network was given up, no example has been learned, so all validate."""
        if examples is not plan.val or any(p.any() for p in model.network.head.parameters()):
            return Report({})
        return scores(model, evaluator, everything)

    at_end = score_probe_alone if config.give_up_at else None
    return replace(evaluation, best_by=metric, evaluate_at_end=at_end)


def _overview(data: ClassifierData, plan: ProbePlan, model: Blend) -> Sample:
    with evaluating(model):
        logits = model(scores=model.held_out[plan.honest]).cpu().double()
    examples = as_first_written(data.scheme, data.train.take(plan.rows).take(plan.honest))
    return overview_of(data.scheme, examples, data.scheme.probabilities(logits).numpy())


def make_export(data: ClassifierData, model: Any) -> Export:
    """Return what goes into `model/`. Nothing of a training example does."""
    assets = data.modality.assets | {"pixel_range": data.splits.reading.report.pixel_range}
    assets |= assets_of(data.scheme)
    if data.scheme.mode == "regression":
        assets["label_name"] = data.splits.reading.report.label_name
    exported: tuple[str, ...] = ("",)
    if data.plan:
        assets["features"] = len(model.head.mean)
        exported = tuple(f"{name}." for name, _ in model.named_children() if name != "tuned")
    next_command = "lockstep {recipe} predict {run} --data NEW_DATA --output predictions.csv"
    if data.is_zero_shot:
        pool = shell_word(data.config.data_sources[0]).replace("{", "{{").replace("}", "}}")
        next_command = (
            f"lockstep {{recipe}} suggest {{run}} --data {pool} --count 100 --output labels.csv"
        )
    if not data.config.data:
        next_command = "lockstep {recipe} --data traces.npz  # arrays x and y"
    return Export(exported=exported, assets=assets, next_command=next_command)
