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
from torch import Tensor, nn
from typer import Option

from common import Config, Examples, Exported, Recipe, Task
from common.commands.recipe import Run
from common.core.batches import Named
from common.core.console import notice
from common.core.csv_output import write_csv
from common.core.evaluation import Evaluator, print_metrics
from common.core.samples import Sample, write_samples
from common.core.storage import expanded
from common.data.cache import fingerprints
from common.data.files import check_result
from common.data.sources import choose_split
from common.methods.classifier.dataset import Labelled
from common.methods.classifier.evaluation import judge, predicted
from common.methods.classifier.losses import kl_divergence, sigmoid_loss
from common.methods.classifier.modalities import Modality, open_modality
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import FEWEST_TO_CHOOSE_BY, read_parts, split
from common.methods.classifier.targets import Scheme
from common.models.feature_cache import Encodings, has_room_for
from common.models.masked import unpadded
from common.models.pretrained import freeze
from common.run.export import initialise_from, read_export
from common.training.optim import is_matrix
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
        fine_tunes = is_pretrained(given.get("backbone"))
        return PRETRAINED | ({"lr": 1e-3} if cls.freezes(given) else {}) if fine_tunes else {}


class Classifier(nn.Module):
    def __init__(self, modality: Modality, classes: int, train: Labelled | None = None) -> None:
        super().__init__()
        self.standardise, self.encoder = modality.networks(train)
        self.head = nn.Linear(self.encoder.features, classes)

    def forward(self, values: Tensor, **mask: Tensor) -> Tensor:
        return self.head(self.encoder(self.standardise(values), **mask))

    def encode_one(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.encoder(self.standardise((values if mask is None else values[mask])[None]))


def build(config: Settings) -> Task:
    modality = open_modality(config, config.data)
    parts = read_parts(config, modality, config.hints())
    scheme = Scheme.choose(parts["train"], config.labels)
    train, val, test = split(config, modality, parts, scheme, by_group=bool(config.group_column))
    model = Classifier(modality, len(scheme.classes), train)
    if config.freeze_backbone:
        freeze(model.encoder)
    sees_alike = config.freeze_backbone and not modality.augments(train)
    memory = (
        Encodings() if sees_alike and has_room_for(len(train) * model.head.in_features) else None
    )

    is_multi, smoothing = scheme.mode == "multi", config.label_smoothing
    if smoothing is None:
        smoothing = 0.05 if scheme.mode == "hard" else 0.0
    wanted = scheme.targets(train)
    targets, class_weights = (
        torch.from_numpy(array).to(torch.get_default_dtype())
        for array in (wanted, scheme.class_weights(config.class_weights, wanted))
    )
    weights = torch.ones(len(train)) if is_multi else targets @ class_weights

    def load(examples: Examples) -> dict[str, Any]:
        rows = list(examples.indices)
        inputs = modality.batch(train.take(rows), examples.generators(), examples.may_defer)
        weighting = {"weights": weights[rows], "class_weights": class_weights}
        return {"rows": rows, "inputs": inputs, "targets": targets[rows], **weighting}

    def forward(model: Classifier, batch: dict[str, Any], step: int) -> Named:
        if memory:
            known = memory.of(batch["rows"], model.encode_one, *batch["inputs"].values())
            logits = model.head(torch.stack(known))
        else:
            logits = model(**batch["inputs"])
        if is_multi:
            losses = sigmoid_loss(logits, batch["targets"], smoothing, batch["class_weights"])
        else:
            losses = kl_divergence(logits, batch["targets"], smoothing)
        return {"loss": (batch["weights"] * losses).sum()}

    def preview(examples: Examples) -> Sample:
        rows = enumerate(examples.indices, start=1)
        titles = [f"{n}. {train[at].name}: {scheme.named(wanted[at])}" for n, at in rows]
        return modality.show(unpadded(**load(examples)["inputs"]), titles)

    def unfit(theirs: Mapping[str, Any]) -> tuple[str, ...]:
        """Statistics belong to the data, and a head of the right size may mean other classes."""
        same_classes = theirs.get("classes", scheme.classes) == scheme.classes
        return ("standardise.",) if same_classes else ("standardise.", "head.")

    usual = modality.usual_steps
    return Task(
        model=model,
        layers=[*model.encoder.layers(), model.head],
        decays=is_matrix,
        initialise=partial(initialise_from, model=model, unfit=unfit, needed=config.frozen),
        frozen=config.frozen if is_pretrained(config.backbone) else (),
        assets=modality.assets | {"classes": scheme.classes, "labels": scheme.mode},
        train_size=len(train),
        steps=min(5 * usual, max(usual, EPOCHS * len(train) // config.batch_size)),
        name_of=lambda index: train[index].name,
        load=load,
        preview=preview,
        weight=lambda batch: batch["weights"].sum().item(),
        forward=forward,
        evaluate=partial(judge, modality, scheme),
        val=val,
        test=test,
        best_by="brier" if len(val or ()) >= FEWEST_TO_CHOOSE_BY else None,
        fingerprint=fingerprints(train, val),
        next_command=(
            "lockstep classifier predict {run} --data NEW_DATA --output predictions.csv"
            if config.data
            else "lockstep classifier --data traces.npz  # arrays x and y"
        ),
    )


def restore(saved: Exported[Settings]) -> Classifier:
    modality = open_modality(saved.config, None, saved.assets)
    return saved.load_into(Classifier(modality, len(saved.assets["classes"])))


recipe = Recipe(Settings, build, restore)

Data = Annotated[str, Option(help="Data of the kind that the run was trained on.")]
InputKey = Annotated[str | None, Option(help="The array or columns that hold the series.")]
LabelKey = Annotated[str | None, Option(help="The array or column of the labels.")]


def open_run(
    run: Path, data: str, input_key: str | None, label_key: str | None
) -> tuple[Modality, Scheme, Classifier, Evaluator, dict[str, Labelled]]:
    saved = read_export(run, Settings)
    keys = {"input_key": input_key, "label_key": label_key}
    config = saved.config.model_copy(update={name: key for name, key in keys.items() if key})
    modality = open_modality(config, None, saved.assets)
    scheme = Scheme(saved.assets["classes"], saved.assets["labels"])
    hints = replace(config.hints(scheme.classes), required=[k for k in keys.values() if k])
    return modality, scheme, restore(saved), saved.evaluator, modality.read(data, hints)


@recipe.command
def predict(
    run: Run,
    data: Data,
    output: Annotated[Path, Option(help="A .csv file.")],
    input_key: InputKey = None,
    label_key: LabelKey = None,
) -> None:
    """Write each example's predicted label and the probability of every class."""
    output = check_result(output, ".csv", [data])
    modality, scheme, model, evaluator, parts = open_run(run, data, input_key, label_key)
    items = Labelled(item for part in parts.values() for item in part)
    scheme.report_unseen(items, "the examples")
    rows = zip(items, predicted(modality, scheme, model, evaluator, items), strict=True)
    header = ("name", "label", *(f"p_{name}" for name in scheme.classes))
    write_csv(output, header, ((item.name, scheme.named(row), *row) for item, row in rows))
    notice(f"Wrote {len(items):,} predictions to {output}.")


@recipe.command
def evaluate(
    run: Run,
    data: Data,
    input_key: InputKey = None,
    label_key: LabelKey = None,
    samples: Annotated[
        Path | None, Option(help="A folder for the per-class table, confusion matrix and mistakes.")
    ] = None,
) -> None:
    """Print accuracy and the other metrics as JSON."""
    modality, scheme, model, evaluator, parts = open_run(run, data, input_key, label_key)
    items = scheme.usable(choose_split(parts, "test", data), f"the examples of {data}")
    report = judge(modality, scheme, model, evaluator, items)
    if samples:
        write_samples(expanded(samples), report.samples)
    print_metrics(report)


if __name__ == "__main__":
    recipe.main()
