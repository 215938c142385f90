"""A classifier for signals, images or sounds, whose labels are hard, soft or several.

An encoder sums an example up, and a linear head scores each class. A distribution over the classes
is learned by KL divergence, and classes that may occur together each by a sigmoid.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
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
    Weights,
)
from common.commands.recipe import Run
from common.core.batches import TensorDict
from common.core.console import notice
from common.core.csv_output import write_csv
from common.core.evaluation import Evaluator, print_metrics
from common.core.samples import Sample, write_samples
from common.core.storage import expand_home
from common.data.cache import fingerprints
from common.data.files import check_result
from common.data.intake import or_default
from common.data.loading import DataSplits, training_reading
from common.data.reading import Reading
from common.data.sources import choose_split, each_source
from common.methods.classifier.build import make_hints
from common.methods.classifier.dataset import Labelled
from common.methods.classifier.evaluation import evaluate_classifier, predict_probabilities
from common.methods.classifier.losses import kl_divergence, sigmoid_loss
from common.methods.classifier.modalities import Modality, open_modality
from common.methods.classifier.model import Classifier
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import FEWEST_TO_CHOOSE_BY, load_labelled, read_parts
from common.methods.classifier.targets import LabelScheme
from common.models.feature_cache import CachedEncoder
from common.models.masked import unpad_batch
from common.models.pretrained import freeze
from common.run.export import initialise_from, read_export
from common.training.optim import is_matrix
from common.vision.build import frozen_prefixes
from common.vision.settings import is_pretrained

DEMO = dict(width=16, steps=800, val_fraction=0.2, eval_every=200)
PRETRAINED = dict(lr=1e-4, log_every=10, eval_every=100, save_every=100)
# The width, optimizer and length of the ResNet of Ismail Fawaz et al. (2019). Its rate fell on
# plateaus, which a cosine stands in for.
PAPER = dict(
    width=64, distortion=0, label_smoothing=0, optimizer="adam", lr=1e-3, min_lr=1e-4,
    weight_decay=0, warmup_steps=0, batch_size=64, epochs=1500,
)  # fmt: skip
EPOCHS = 30


class Settings(InputSettings, Config):
    """Train a classifier on series, images or audio."""

    title = "Labels and loss"
    recipe = "classifier"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    help_example = "--data traces.npz --test-data later.npz --output runs/traces"
    help_settings = ("label_column", "group_column", "labels", "backbone")

    labels: Literal["auto", "hard", "soft", "multi"] = "auto"
    """Learn the most likely class, a distribution, or each class by itself. `auto` looks."""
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
        if not is_pretrained(given.get("backbone")):
            return {}
        return PRETRAINED | {"lr": 1e-3} if cls.freezes(given) else PRETRAINED


def load_data(config: Settings) -> tuple[Modality, LabelScheme, DataSplits[Labelled]]:
    """Read the examples, and find out what kind they and their labels are."""
    reading = training_reading(config)
    modality = open_modality(config, config.data, reading=reading)
    parts = read_parts(config, modality, make_hints(config, reading=reading))
    scheme = LabelScheme.choose(parts["train"], config.labels, "," in config.label_separators)
    by_group = any(item.group for item in parts["train"]) or bool(config.group_column)
    return modality, scheme, load_labelled(config, modality, parts, scheme, by_group, reading)


def make_model(
    config: Settings, modality: Modality, scheme: LabelScheme, train: Labelled
) -> Classifier:
    model = Classifier(modality, len(scheme.classes), train)
    if config.freeze_backbone:
        freeze(model.encoder)
    return model


def usual_steps(config: Settings, modality: Modality, train_size: int) -> int:
    """Return the steps of `EPOCHS` epochs, kept from one to five times the modality's usual."""
    steps = EPOCHS * train_size // config.batch_size
    return min(5 * modality.usual_steps, max(modality.usual_steps, steps))


def build(config: Settings) -> Task:
    modality, scheme, data = load_data(config)
    train, val = data.train, data.val
    model = make_model(config, modality, scheme, train)
    is_augmented = not config.freeze_backbone or modality.augments(train)
    cached = CachedEncoder(
        model, config.freeze_backbone, is_augmented, len(train) * model.head.in_features
    )

    smoothing = config.label_smoothing
    if smoothing is None:
        smoothing = 0.05 if scheme.mode == "hard" else 0.0
    dtype = torch.get_default_dtype()
    target_rows = scheme.targets(train)  # (examples, classes)
    targets = torch.from_numpy(target_rows).to(dtype)
    class_weights = torch.from_numpy(scheme.class_weights(config.class_weights, target_rows)).to(
        dtype
    )
    weights = torch.ones(len(train)) if scheme.mode == "multi" else targets @ class_weights

    def load(examples: Examples) -> dict[str, Any]:
        rows = list(examples.indices)
        return {
            "rows": rows,
            "inputs": modality.batch(train.take(rows), examples.generators(), examples.may_defer),
            "targets": targets[rows],
            "weights": weights[rows],
            "class_weights": class_weights,
        }

    def forward(model: Classifier, batch: dict[str, Any], step: int) -> TensorDict:
        logits = model(**cached(batch["rows"], batch["inputs"]))
        if scheme.mode == "multi":
            losses = sigmoid_loss(logits, batch["targets"], smoothing, batch["class_weights"])
        else:
            losses = kl_divergence(logits, batch["targets"], smoothing)
        return {"loss": (batch["weights"] * losses).sum()}

    def preview(examples: Examples) -> Sample:
        titles = [
            f"{number}. {train[index].name}: {scheme.named(target_rows[index])}"
            for number, index in enumerate(examples.indices, start=1)
        ]
        return modality.show(unpad_batch(**load(examples)["inputs"]), titles)

    def unfit(their_assets: Mapping[str, Any]) -> tuple[str, ...]:
        """Leave out another run's statistics, and its head unless it has the same classes."""
        same_classes = their_assets.get("classes", scheme.classes) == scheme.classes
        return ("standardise.",) if same_classes else ("standardise.", "head.")

    frozen = frozen_prefixes(config)
    next_command = "lockstep classifier predict {run} --data NEW_DATA --output predictions.csv"
    if not config.data:
        next_command = "lockstep classifier --data traces.npz  # arrays x and y"

    return Task(
        model=model,
        train_size=len(train),
        load=load,
        forward=forward,
        steps=usual_steps(config, modality, len(train)),
        data=TrainingData(
            name_of=lambda index: train[index].name,
            preview=preview,
            fingerprint=fingerprints(train, val),
            reading=data.reading,
        ),
        objective=Objective(reduction="sum", weight=lambda batch: batch["weights"].sum().item()),
        weights=Weights(
            layers=[*model.encoder.layers(), model.head],
            decays=is_matrix,
            initialise=partial(initialise_from, model=model, unfit=unfit, needed=frozen),
            frozen=frozen if is_pretrained(config.backbone) else (),
        ),
        evaluation=Evaluation(
            evaluate=partial(evaluate_classifier, modality, scheme),
            val=val,
            test=data.test,
            best_by="brier" if val and len(val) >= FEWEST_TO_CHOOSE_BY else None,
        ),
        export=Export(
            assets=modality.assets
            | {
                "pixel_range": data.reading.pixel_range,
                "classes": scheme.classes,
                "labels": scheme.mode,
            },
            next_command=next_command,
        ),
    )


def restore(saved: Exported[Settings]) -> Classifier:
    modality = open_modality(saved.config, None, saved.assets)
    return saved.load_into(Classifier(modality, len(saved.assets["classes"])))


recipe = Recipe(Settings, build, restore)

DataPaths = Annotated[
    list[str], Option(help="Data of the kind that the run was trained on. It may be repeated.")
]
DataPath = Annotated[str, Option(help="Data of the kind that the run was trained on.")]
InputKey = Annotated[str | None, Option(help="The array or columns that hold the series.")]
LabelKey = Annotated[str | None, Option(help="The array or column of the labels.")]


def open_run(
    run: Path,
    data: str,
    input_key: str | None,
    label_key: str | None,
    reading: Reading | None = None,
) -> tuple[Modality, LabelScheme, Classifier, Evaluator, dict[str, Labelled]]:
    saved = read_export(run, Settings, reading)
    label_key = label_key or or_default(reading).options.label_column
    keys = {"input_key": input_key, "label_key": label_key}
    config = saved.config.model_copy(update={name: key for name, key in keys.items() if key})
    modality = open_modality(config, None, saved.assets)
    scheme = LabelScheme(saved.assets["classes"], saved.assets["labels"])
    hints = replace(
        make_hints(config, scheme.classes, reading), required=[key for key in keys.values() if key]
    )
    return modality, scheme, restore(saved), saved.evaluator, modality.read(data, hints)


@recipe.command
def predict(
    run: Run,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .csv file.")],
    input_key: InputKey = None,
    label_key: LabelKey = None,
    reading: Reading | None = None,
) -> None:
    """Write each example's predicted label and the probability of every class."""
    sources = each_source(data)
    output = check_result(output, ".csv", [source for source, _ in sources], reading=reading)
    items = Labelled()
    for source, prefix in sources:
        modality, scheme, model, evaluator, parts = open_run(
            run, source, input_key, label_key, reading
        )
        items += [
            replace(item, name=prefix + item.name) for part in parts.values() for item in part
        ]
    or_default(reading).refuse_unused_options()
    scheme.report_unseen(scheme.with_commas_parted(items), "the examples")
    rows = zip(items, predict_probabilities(modality, scheme, model, evaluator, items), strict=True)
    header = ("name", "label", *(f"p_{name}" for name in scheme.classes))
    write_csv(output, header, ((item.name, scheme.named(row), *row) for item, row in rows))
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
) -> None:
    """Print accuracy and the other metrics as JSON."""
    modality, scheme, model, evaluator, parts = open_run(run, data, input_key, label_key, reading)
    items = scheme.usable(choose_split(parts, "test", data), f"the examples of {data}")
    or_default(reading).refuse_unused_options()
    report = evaluate_classifier(modality, scheme, model, evaluator, items)
    if samples:
        write_samples(expand_home(samples), report.samples)
    print_metrics(report)


if __name__ == "__main__":
    recipe.main()
