"""A classifier for signals, images or sounds, whose labels are hard, soft or several.

An encoder sums an example up, and a linear head scores each class. A distribution over the classes
is learned by KL divergence, classes that may occur together each by a sigmoid, and numbers by
squared error. On fixed features the head is solved in closed form, and training calibrates it.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator
from torch import nn
from typer import Option

from common import (
    Config,
    Evaluation,
    Examples,
    Export,
    Exported,
    Objective,
    Recipe,
    Task,
    TrainingData,
    UserError,
    Weights,
)
from common.commands.recipe import Run
from common.core.batches import TensorDict
from common.core.config import NEEDS_ALL_FEATURES, Choice
from common.core.console import notice
from common.core.csv_output import write_csv
from common.core.evaluation import Evaluator, print_metrics
from common.core.portable import Portable
from common.core.samples import Sample, write_samples
from common.core.storage import expand_home
from common.data.cache import fingerprints
from common.data.files import check_result
from common.data.intake import or_default
from common.data.loading import DataSplits, training_reading
from common.data.reading import Reading
from common.data.sources import choose_split, each_source
from common.data.stream.order import stream_order
from common.methods.classifier.auto import choose_classifier
from common.methods.classifier.blend import Blend, BlendShape
from common.methods.classifier.closed_form import (
    MOST_SOLVED_CLASSES,
    BlendBatches,
    in_fixed_order,
    most_solved,
    rows_to_solve,
    solve_head,
    start_mixer,
)
from common.methods.classifier.dataset import Labelled
from common.methods.classifier.evaluation import (
    BlendEvaluation,
    evaluate_classifier,
    prediction_table,
)
from common.methods.classifier.many_classes import parts_of
from common.methods.classifier.modalities import Modality, open_modality
from common.methods.classifier.model import Classifier, encoder_cache
from common.methods.classifier.objective import Targets
from common.methods.classifier.portable import portable_classifier
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.regression import assets_of, scheme_of
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import (
    FEWEST_TO_CHOOSE_BY,
    can_leave_one_out,
    leave_out_folds,
    load_labelled,
    read_labelled,
)
from common.methods.classifier.targets import LabelScheme
from common.models.masked import unpad_batch
from common.run.export import initialise_from, read_export
from common.training.optim import is_matrix
from common.vision.build import freeze_backbone, frozen_prefixes, omitted_weights
from common.vision.settings import is_pretrained

DEMO = dict(width=16, steps=800, val_fraction=0.2, eval_every=200)
PRETRAINED = dict(lr=1e-4, log_every=10, eval_every=100, save_every=100)
# The width, optimizer and length of the ResNet of Ismail Fawaz et al. (2019). Its rate fell on
# plateaus, which a cosine stands in for.
PAPER = dict(
    width=64, distortion=0, label_smoothing=0, optimizer="adam", lr=1e-3, min_lr=1e-4,
    weight_decay=0, warmup_steps=0, batch_size=64, epochs=1500,
)  # fmt: skip
# Beside a solved head only the mixer's few weights learn.
SOLVED = dict(steps=200, batch_size=64, lr=0.03, warmup_steps=0, log_every=20)
TUNED = dict(lr=2e-5, warmup_steps=20, clip_norm=1, log_every=10, eval_every=100, save_every=100)
EPOCHS = 30
WEIGHTED_SUM = Objective(reduction="sum", weight=lambda batch: batch["weights"].sum().item())


class Settings(InputSettings, Config):
    """Train a classifier on series, images or audio."""

    title = "Labels and loss"
    recipe = "classifier"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    help_example = "--data traces.npz --test-data later.npz --output runs/traces"
    help_settings = ("label_column", "group_column", "labels", "backbone")

    label_smoothing: float | None = Field(None, ge=0, lt=1)
    """The share of a target that is spread evenly. By default 0.05 for hard labels, else 0."""
    class_weights: tuple[str, ...] = ()
    """`balanced`, or NAME=WEIGHT for the classes that should not count 1."""

    val_fraction: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """The share of --data to hold out. By default a tenth, if there are 300 examples or more."""
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. By default 1,000 (images: 3,000), and more for much data."""
    min_crop: float = 0.6
    jitter: float = 0.2
    lr: float = 5e-3
    weight_decay: float = 0.05
    warmup_steps: int = 30
    eval_every: int = 250

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("network") in ("rocket", "fixed"):
            return SOLVED
        has_adapters, has_blocks = (cls.counts(given, n) for n in ("lora_rank", "tune_blocks"))
        is_frozen = cls.freezes(given) and not (has_adapters or has_blocks)
        if given.get("head") == "ridge":
            return SOLVED if is_frozen else TUNED | ({"lr": 5e-4} if has_adapters else {})
        if not any(is_pretrained(given.get(name)) for name in ("backbone", "encoder")):
            return {}
        return PRETRAINED | {"lr": 1e-3} if is_frozen or has_adapters else PRETRAINED

    def choose(self, given: Collection[str]) -> Choice:
        return choose_classifier(self, given)

    @model_validator(mode="after")
    def _stream_solves_no_head(self) -> Self:
        if self.stream and self.head == "ridge":
            raise ValueError(f"--head ridge {NEEDS_ALL_FEATURES}")
        return self


def load_data(config: Settings) -> tuple[Modality, LabelScheme, DataSplits[Labelled]]:
    """Read the examples, and find out what kind they and their labels are."""
    reading = training_reading(config)
    modality = open_modality(config, config.data, reading=reading)
    parts, scheme = read_labelled(config, modality, reading)
    by_group = any(item.group for item in parts["train"]) or bool(config.group_column)
    is_all_solved = len(parts["train"]) * (1 + config.views) <= most_solved(modality)
    may_leave_out = is_all_solved and not (config.trains_network or config.tunes_features)
    data = load_labelled(config, modality, parts, scheme, by_group, reading, may_leave_out)
    return modality, scheme, data


def make_model(
    config: Settings, modality: Modality, scheme: LabelScheme, train: Labelled
) -> Classifier:
    model = Classifier(modality, len(scheme.classes), train)
    freeze_backbone(config, model.encoder)
    return model


def usual_steps(config: Settings, modality: Modality, train_size: int) -> int:
    """Return the steps of `EPOCHS` epochs, kept from one to five times the modality's usual."""
    steps = EPOCHS * train_size // config.batch_size
    return min(5 * modality.usual_steps, max(modality.usual_steps, steps))


def smoothing_of(config: Settings, scheme: LabelScheme, usual: float = 0.05) -> float:
    if config.label_smoothing is not None:
        return config.label_smoothing
    return usual if scheme.mode == "hard" else 0.0


def build(config: Settings) -> Task:
    modality, scheme, data = load_data(config)
    return (build_blend if config.solves_head else build_network)(config, modality, scheme, data)


def build_network(
    config: Settings, modality: Modality, scheme: LabelScheme, data: DataSplits[Labelled]
) -> Task:
    """Return the task of an encoder and a linear head that learn by gradient."""
    train = data.train
    model = make_model(config, modality, scheme, train)
    cache = None
    if not (config.trains_backbone or config.stream or modality.augments(train)):
        cache = encoder_cache(model, modality, train)
    targets = Targets.of(train, scheme, config.class_weights)
    smoothing = smoothing_of(config, scheme)

    def load(examples: Examples) -> dict[str, Any]:
        rows = list(examples.indices)
        if cache and cache.is_filled:
            return {"features": cache.stacked(rows), **targets.batch(rows)}
        inputs = modality.batch(train.take(rows), examples.generators(), examples.may_defer)
        return {"inputs": inputs, **targets.batch(rows)}

    def forward(model: Classifier, batch: dict[str, Any], step: int) -> TensorDict:
        is_encoded = "features" in batch
        logits = model(batch["features"], encoded=True) if is_encoded else model(**batch["inputs"])
        return {"loss": targets.losses(logits, batch, smoothing).sum()}

    def unfit(their_assets: Mapping[str, Any]) -> tuple[str, ...]:
        """Leave out another run's statistics, and its head unless it has the same classes."""
        same_classes = their_assets.get("classes", scheme.classes) == scheme.classes
        return ("standardise.",) if same_classes else ("standardise.", "head.")

    frozen, prepare = frozen_prefixes(config), cache.fill if cache else None
    return Task(
        model=model,
        train_size=len(train),
        load=load,
        forward=forward,
        steps=usual_steps(config, modality, len(train)),
        data=replace(
            training_data(modality, scheme, data, True),
            batches=stream_order(train.streamed, config),
            prepare=prepare,
        ),
        objective=WEIGHTED_SUM,
        weights=Weights(
            layers=[*model.encoder.layers(), model.head],
            decays=is_matrix,
            initialise=partial(initialise_from, model=model, unfit=unfit, needed=frozen),
            frozen=omitted_weights(config, model),
        ),
        evaluation=Evaluation(
            evaluate=partial(evaluate_classifier, modality, scheme),
            val=data.val,
            test=data.test,
            best_by=best_metric(scheme, data.val),
        ),
        export=make_export(config, modality, scheme, data),
    )


def build_blend(
    config: Settings, modality: Modality, scheme: LabelScheme, data: DataSplits[Labelled]
) -> Task:
    """Return the task of a solved head, the mixer that calibrates it, and any network beside it."""
    if len(scheme.classes) > MOST_SOLVED_CLASSES:
        raise UserError(
            f"A head is solved for at most {MOST_SOLVED_CLASSES:,} classes, and there are "
            f"{len(scheme.classes):,}. Give --head linear, or for series --network residual."
        )
    train = in_fixed_order(data.train)
    data = replace(data, train=train)
    targets = Targets.of(train, scheme, config.class_weights)
    solved = rows_to_solve(scheme.strata(train), most_solved(modality) // (1 + config.views))
    # Platt's (1999) smoothing: with few examples, none wrong does not mean that none ever is.
    mixer_smoothing = smoothing_of(config, scheme, min(0.05, 2 / len(solved)))
    network = make_model(config, modality, scheme, train) if config.trains_network else None
    encoder = modality.fixed_features(train, config.seed)
    model = Blend(encoder, BlendShape(0, len(scheme.classes), scheme.is_exclusive), network)
    if config.head == "ridge":
        freeze_backbone(config, encoder)
    tunes = config.tunes_features
    model.mixer.requires_grad_(not tunes)  # which examples that the head has learned would mislead
    takes_inputs = bool(network or tunes)

    def solve() -> None:
        items, batch = train.take(solved), targets.batch(solved)
        folds = leave_out_folds(items, scheme)
        solve_head(model, config, modality, items, batch["targets"], folds)
        loss = partial(targets.losses, batch=batch, smoothing=mixer_smoothing)
        start_mixer(model, scheme, targets.class_weights, lambda logits: loss(logits).sum())

    def initialise(source: str) -> None:
        """Take another run's filters and network. The head is solved again, on this data."""

        def unfit(theirs: Mapping[str, Any]) -> tuple[str, ...]:
            names = ["head.", "held_out", "encoder.standardise.", "network.standardise."]
            if theirs.get("classes") != scheme.classes:
                names.append("network.head.")
            if any(theirs.get(n) != modality.assets.get(n) for n in ("channels", "usual_length")):
                names.append("encoder.")  # whose dilations follow the length
            return tuple(names)

        initialise_from(source, model, unfit, needs_parameter=False)
        solve()

    if not config.inspection_picture:
        solve()
    batches = BlendBatches(len(train), solved, config.batch_size, config.seed) if network else None
    is_for_mixer = torch.zeros(len(train), dtype=torch.bool)
    is_for_mixer[batches.for_mixer if batches else solved] = True
    places = torch.zeros(len(train), dtype=torch.long)  # among the solved examples
    places[solved] = torch.arange(len(solved))

    def load(examples: Examples) -> dict[str, Any]:
        rows = [at if takes_inputs else solved[at] for at in examples.indices]
        batch = {"places": places[rows], "for_mixer": is_for_mixer[rows], **targets.batch(rows)}
        if not takes_inputs:
            return batch | {"inputs": {}}
        inputs = modality.batch(train.take(rows), examples.generators(), examples.may_defer)
        return batch | {"inputs": inputs}

    def forward(prepared: Blend, batch: dict[str, Any], step: int) -> TensorDict:
        if tunes:
            logits = prepared(**batch["inputs"])
            return {"loss": targets.losses(logits, batch, mixer_smoothing).sum()}
        logits = prepared(**batch["inputs"], scores=model.held_out[batch["places"]])
        if not network:
            return {"loss": targets.losses(logits, batch, mixer_smoothing).sum()}
        mixed = targets.losses(logits[0], batch, mixer_smoothing)
        own = targets.losses(logits[1], batch, smoothing_of(config, scheme))
        return {"loss": torch.where(batch["for_mixer"], mixed, own).sum()}

    val = data.val
    if not (val or takes_inputs) and config.val_fraction is None and len(solved) == len(train):
        val = train if can_leave_one_out(train, scheme) else None
        if val:
            left_out = "group" if train[0].group else "example"
            notice(f"Nothing is held out. The val/ figures leave out one {left_out} at a time.")
    evaluate: Any = BlendEvaluation(modality, scheme, train, is_cached=config.head == "ridge")
    if tunes:
        evaluate = partial(evaluate_classifier, modality, scheme)
    export = make_export(config, modality, scheme, data)
    shown = data if takes_inputs else replace(data, train=train.take(solved))
    return Task(
        model=model,
        train_size=len(shown.train),
        load=load,
        forward=forward,
        steps=usual_steps(config, modality, len(train)),
        data=replace(
            training_data(modality, scheme, shown, takes_inputs or bool(config.views)),
            batches=batches,
        ),
        objective=WEIGHTED_SUM,
        weights=Weights(
            layers=encoder.layers() if tunes else network.encoder.layers() if network else (),
            decays=is_matrix,
            initialise=initialise,
            frozen=omitted_weights(config, model),
        ),
        evaluation=Evaluation(
            evaluate=evaluate,
            val=val,
            test=data.test,
            best_by=best_metric(scheme, val) if takes_inputs else None,
        ),
        export=replace(
            export,
            exported=("encoder.", "head.", "mixer.", "network."),
            assets={**export.assets, "features": len(model.head.mean)},
        ),
    )


def training_data(
    modality: Modality, scheme: LabelScheme, data: DataSplits[Labelled], is_augmented: bool
) -> TrainingData:
    def preview(examples: Examples) -> Sample:
        items = data.train.take(examples.indices)
        labels = map(scheme.named, scheme.truth(items))
        titles = [
            f"{number}. {item.name}: {label}"
            for number, (item, label) in enumerate(zip(items, labels, strict=True), start=1)
        ]
        batch = modality.batch(items, examples.generators() if is_augmented else None)
        return modality.show(unpad_batch(**batch), titles)

    return TrainingData(
        name_of=lambda index: data.train[index].name,
        preview=preview,
        fingerprint=fingerprints(data.train, data.val),
        reading=data.reading,
    )


def best_metric(scheme: LabelScheme, val: Labelled | None) -> str | None:
    if not val or len(val) < FEWEST_TO_CHOOSE_BY:
        return None
    return "rmse" if scheme.mode == "regression" else "brier"


def make_export(
    config: Settings, modality: Modality, scheme: LabelScheme, data: DataSplits[Labelled]
) -> Export:
    next_command = "lockstep classifier predict {run} --data NEW_DATA --output predictions.csv"
    if not config.data:
        next_command = "lockstep classifier --data traces.npz  # arrays x and y"
    assets = modality.assets | {"pixel_range": data.reading.pixel_range} | assets_of(scheme)
    return Export(assets=assets, next_command=next_command)


def restore(saved: Exported[Settings]) -> Classifier | Blend:
    return _restore(saved, open_modality(saved.config, None, saved.assets))


def _restore(saved: Exported[Settings], modality: Modality) -> Classifier | Blend:
    config, scheme = saved.config, scheme_of(saved.assets)
    outputs = len(scheme.classes)
    if not config.solves_head:
        model = Classifier(modality, outputs)
        freeze_backbone(config, model.encoder)  # which adds any adapters
        return saved.load_into(model)
    network = Classifier(modality, outputs) if config.trains_network else None
    shape = BlendShape(saved.assets["features"], outputs, scheme.is_exclusive)
    encoder = modality.fixed_features(None, config.seed)
    freeze_backbone(config, encoder)
    return saved.load_into(Blend(encoder, shape, network))


def make_predictor(saved: Exported[Settings]) -> ClassifierPredictor:
    modality = open_modality(saved.config, None, saved.assets)
    return ClassifierPredictor(_restore(saved, modality), modality, saved.config, saved.assets)


def portable(saved: Exported[Settings], reading: Reading) -> Portable:
    return portable_classifier(make_predictor(saved), reading)


recipe = Recipe(Settings, build, restore, make_predictor, portable)

DataPaths = Annotated[
    list[str], Option(help="Data of the kind that the run was trained on. It may be repeated.")
]
DataPath = Annotated[str, Option(help="Data of the kind that the run was trained on.")]
InputKey = Annotated[str | None, Option(help="The array or columns that hold the series.")]
LabelKey = Annotated[str | None, Option(help="The array or column of the labels.")]
IdColumn = Annotated[str | None, Option(help="The column that names a row's recording.")]
TimeColumn = Annotated[str | None, Option(help="The column that puts a recording's rows in order.")]
WindowSize = Annotated[
    float | None, Option(min=0, help="Cut recordings into so many rows, or sounds into seconds.")
]
Stride = Annotated[float | None, Option(min=0, help="From one window's start to the next.")]


def open_run(
    run: Path,
    data: str,
    input_key: str | None,
    label_key: str | None,
    reading: Reading | None = None,
    **cutting: Any,
) -> tuple[Modality, LabelScheme, nn.Module, Evaluator, dict[str, Labelled]]:
    """Open a run, and read `data` as it read its own. `cutting` has settings such as `window`."""
    own = make_predictor(read_export(run, Settings, reading))
    parts = read_new_data(own, data, reading, input_key=input_key, label_key=label_key, **cutting)
    return own.modality, own.scheme, own.model, own.evaluator, parts


def read_new_data(
    predictor: ClassifierPredictor, data: str, reading: Reading | None, **named: Any
) -> dict[str, Labelled]:
    named["label_key"] = named["label_key"] or or_default(reading).options.label_column
    return predictor.modality.read(data, predictor.hints(reading, **named))


@recipe.command
def predict(
    run: Run,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .csv file.")],
    input_key: InputKey = None,
    label_key: LabelKey = None,
    reading: Reading | None = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
) -> None:
    """Write each example's predicted label and the probability of every class, or its numbers."""
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    sources = each_source(data)
    output = check_result(output, ".csv", [source for source, _ in sources], reading=reading)
    predictor = make_predictor(read_export(run, Settings, reading))
    scheme, items = predictor.scheme, Labelled()
    for source, prefix in sources:
        parts = read_new_data(
            predictor, source, reading, input_key=input_key, label_key=label_key, **cutting
        )
        items += [
            replace(item, name=prefix + item.name) for part in parts.values() for item in part
        ]
    or_default(reading).refuse_unused_options()
    scheme.report_unseen(scheme.with_commas_parted(items), "the examples")
    rows = (row for run in parts_of(scheme, items) for row in predictor.outputs_of(items.take(run)))
    write_csv(output, *prediction_table(scheme, items, rows))
    notice(f"Wrote {len(items):,} predictions to {output}.")


@recipe.command
def evaluate(
    run: Run,
    data: DataPath,
    input_key: InputKey = None,
    label_key: LabelKey = None,
    samples: Annotated[
        Path | None, Option(help="A folder for the per-class table, confusion matrix and mistakes.")
    ] = None,
    reading: Reading | None = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
) -> None:
    """Print accuracy and the other metrics as JSON."""
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    modality, scheme, model, evaluator, parts = open_run(
        run, data, input_key, label_key, reading, **cutting
    )
    items = scheme.usable(choose_split(parts, "test", data), f"the examples of {data}")
    or_default(reading).refuse_unused_options()
    report = evaluate_classifier(modality, scheme, model, evaluator, items)
    if samples:
        write_samples(expand_home(samples), report.samples)
    print_metrics(report)


if __name__ == "__main__":
    recipe.main()
