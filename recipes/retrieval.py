"""Image retrieval by metric learning.

A network maps images to vectors. Each batch holds a few images of each of many classes, and the
loss draws a class together and pushes the others away. Classes never seen then lie apart too.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F
from typer import Option

from common import Config, Examples, Exported, Recipe, Task
from common.commands.recipe import Run
from common.core.batches import Named, class_batch
from common.core.config import INHERITED
from common.core.console import notice
from common.core.evaluation import print_metrics
from common.core.storage import check_output
from common.data.cache import fingerprints
from common.data.splits import hold_out_classes
from common.methods.retrieval import losses
from common.methods.retrieval.model import Embedder, Pooling
from common.methods.retrieval.search import Refinement, Searcher, judge, searchable, unit_embeddings
from common.models.feature_cache import Encodings, has_room_for
from common.models.pretrained import freeze
from common.run.export import initialise_from, read_export
from common.vision.demo import number_rows
from common.vision.embedding import write_embeddings
from common.vision.settings import FreezingSettings, is_pretrained
from common.vision.sheets import Sheet, Tile

Loss = Literal["multi-similarity", "npair", "angular", "npair-angular", "triplet", "contrastive"]

DEMO = dict(
    image_size=16, width=24, pooling="flatten", warp=0.5, jitter=0,
    steps=1000, batch_size=64, val_fraction=0.2,
)  # fmt: skip
PRETRAINED = dict(
    min_crop=0.5, warp=0, flip=0.5, lr=1e-4, steps=300, batch_size=64, warmup_steps=20,
    log_every=10, eval_every=100, save_every=100,
)  # fmt: skip
PAPER = dict(
    backbone="microsoft/resnet-50", image_size=224, embedding_size=128,
    loss="npair-angular", batch_size=256, per_class=4, min_crop=0.16, flip=0.5, warp=0, jitter=0,
    optimizer="adam", lr=1e-4, weight_decay=1e-4, warmup_steps=0,
    schedule="step", decay_every=4000, decay_rate=0.1, steps=10_000, workers=4,
)  # fmt: skip


class Settings(FreezingSettings, Config):
    """Train an embedding in which pictures of the same thing lie close."""

    title = "Model and loss"
    recipe = "retrieval"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012

    embedding_size: Annotated[PositiveInt, INHERITED] = 128
    """The length of an embedding."""
    attention: Annotated[bool, INHERITED] = False
    """Put a self-attention block before the pooling."""
    pooling: Annotated[Pooling, INHERITED] = "backbone"
    """The backbone's own forgets where things are in the image, and `flatten` keeps it."""
    per_class: int = Field(4, ge=2)
    """Images of each class in a batch."""
    loss: Loss = "multi-similarity"
    """How embeddings are compared."""
    l2_weight: float = Field(0.02, ge=0)
    """N-pair's penalty on the embeddings' length."""
    angle: float = Field(45.0, gt=0, le=60)
    """The angular loss's bound, in degrees."""
    margin: float | None = Field(None, gt=0)
    """By default 0.2 for triplet, 0.8 for contrastive, and 0.1 for multi-similarity's mining."""
    cross_entropy_weight: float = Field(0.0, ge=0, le=1)
    """The share of the loss that goes to a classification head. 0.3 is customary."""

    warp: float = 0.7
    jitter: float = 0.1
    val_fraction: float = 0.1
    steps: int | None = 3000
    batch_size: int = 128
    lr: float = 3e-3
    weight_decay: float = 0.05
    warmup_steps: int = 50
    eval_every: int = 250

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        fine_tunes = is_pretrained(given.get("backbone")) and given["preset"] != "paper"
        return PRETRAINED | ({"lr": 1e-3} if cls.freezes(given) else {}) if fine_tunes else {}

    @model_validator(mode="after")
    def _batch_has_pairs(self) -> Self:
        if self.batch_size < 4:
            raise ValueError("--batch-size must be at least 4: two images of two classes")
        return self


def make_model(config: Settings, assets: Mapping[str, Any] | None = None) -> Embedder:
    encoder = config.image_encoder(assets)
    return Embedder(encoder, config.embedding_size, config.attention, config.pooling)


def metric_loss(config: Settings, z: Tensor, labels: Tensor) -> Named:
    """The chosen loss over a whole batch, and its parts."""
    parts: Named = {}
    if "npair" in config.loss:
        parts = {"npair": losses.npair(z, labels), "l2": losses.l2_penalty(z)}
        total = parts["npair"] + config.l2_weight * parts["l2"]
    if "angular" in config.loss:
        parts["angular"] = angular = losses.angular(z, labels, config.angle)
        total = (total + 2 * angular) / 3 if "npair" in parts else angular
    if not parts:
        name = config.loss.replace("-", "_")
        margin = {"margin": config.margin} if config.margin else {}
        parts[name] = total = getattr(losses, name)(z, labels, **margin)
    return {"loss": total, **parts}


def build(config: Settings) -> Task:
    model = make_model(config)
    encoder, share = model.encoder, config.cross_entropy_weight
    hold_out = partial(hold_out_classes, fraction=config.val_fraction, seed=config.seed)
    train, val, test = config.image_reader(encoder).splits(config, number_rows, hold_out)
    train = searchable(train, "the training data", least_classes=2)
    if config.val_fraction and not val:
        notice("There are too few classes to hold two out, so nothing is validated.")
    encoder.adapt(train.sample())
    by_class = np.argsort(train.numbers, kind="stable")
    members = np.split(by_class, np.bincount(train.numbers).cumsum()[:-1])
    augment = config.augmentation(encoder.framing.size)
    if share:
        model.add_module("classes", nn.Linear(config.embedding_size, len(train.classes)))
    if config.freeze_backbone:
        freeze(encoder)
    sees_alike = config.freeze_backbone and not augment.is_random
    memory = Encodings() if sees_alike and has_room_for(len(train) * model.seen_size) else None

    def load(examples: Examples) -> dict[str, Any]:
        rows = list(examples.indices)
        pixels = augment(train.stored(rows), examples.generators(), examples.may_defer)
        return {"rows": rows, "pixels": pixels, "labels": torch.from_numpy(train.numbers[rows])}

    def forward(embed: Embedder, batch: dict[str, Any], step: int) -> Named:
        x = batch["pixels"]
        if memory:
            x = torch.stack(memory.of(batch["rows"], lambda one: model.see(one[None]), x))
        return {"z": embed(x, seen=bool(memory)), "labels": batch["labels"]}

    def preview(examples: Examples) -> Sheet:
        notes = [f"{train.names[index]}\n{train.labels[index]}" for index in examples.indices]
        return Sheet([[Tile(view)] for view in load(examples)["pixels"].numpy()], notes=notes)

    def batch_loss(outputs: Named, step: int) -> Named:
        z, labels = outputs["z"], outputs["labels"]
        parts = metric_loss(config, z, labels)
        if share:
            parts["cross_entropy"] = F.cross_entropy(model.get_submodule("classes")(z), labels)
            parts["loss"] = (1 - share) * parts["loss"] + share * parts["cross_entropy"]
        return parts

    return Task(
        model=model,
        layers=[*encoder.layers(), nn.ModuleList([model.attention, model.projection])],
        initialise=partial(initialise_from, model=model, needed=config.frozen),
        frozen=config.frozen if is_pretrained(config.backbone) else (),
        exported=("encoder.", "attention.", "projection."),
        assets={"backbone": encoder.assets},
        train_size=len(train),
        name_of=train.names.__getitem__,
        batches=partial(class_batch, members, config.batch_size, config.per_class, config.seed),
        load=load,
        preview=preview,
        forward=forward,
        batch_loss=batch_loss,
        evaluate=judge,
        evaluate_untrained=True,
        val=val and searchable(val, "the validation data"),
        test=test and searchable(test, "the test data"),
        best_by="map_at_r",
        higher_is_better=True,
        fingerprint=fingerprints(train, val),
        next_command=(
            "lockstep retrieval search {run} --gallery GALLERY/ --query a.jpg --output hits.csv"
            if config.data
            else "lockstep retrieval --data IMAGES/  # a folder for each class"
        ),
    )


def restore(saved: Exported[Settings]) -> Embedder:
    return saved.load_into(make_model(saved.config, saved.assets))


recipe = Recipe(Settings, build, restore)

Data = Annotated[str, Option(help="An image, or a folder or zip of them, as for training.")]
Centre = Annotated[bool, Option("--centre", "--center", help="Subtract the gallery's mean.")]
Dba = Annotated[int, Option(min=0, help="Mix each gallery vector with this many neighbours.")]
Qe = Annotated[int, Option(min=0, help="Average each query with this many hits, and ask again.")]


def open_run(run: Path, label_column: str | None = None) -> Searcher:
    saved = read_export(run, Settings)
    model = restore(saved)
    reader = saved.config.image_reader(model.encoder).for_other_data(label_column)
    return Searcher(model, saved.digest, reader, saved.evaluator)


@recipe.command
def embed(run: Run, data: Data, output: Annotated[Path, Option(help="A .npz file.")]) -> None:
    """Write each image's name and embedding, of unit length."""
    output, opened = check_output(output, ".npz"), open_run(run)
    images = opened.reader.read_all(data)
    embeddings = unit_embeddings(opened.model, images, opened.evaluator)
    write_embeddings(output, images.names, embeddings, opened.digest)


@recipe.command
def search(
    run: Run,
    gallery: Annotated[str, Option(help="The images to search, or their .npz from `embed`.")],
    query: Annotated[str, Option(help="An image, several, or their .npz.")],
    output: Annotated[Path, Option(help="A .csv file.")],
    top: Annotated[int, Option(min=1, help="Hits for each query.")] = 10,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
    sheet: Annotated[Path | None, Option(help="A .png file to show the hits in.")] = None,
) -> None:
    """Find each query's nearest images in a gallery."""
    open_run(run).search(gallery, query, top, Refinement(centre, dba, qe), output, sheet)


@recipe.command
def evaluate(
    run: Run,
    data: Data,
    label_column: Annotated[str | None, Option(help="The column that names the class.")] = None,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
) -> None:
    """Let every image search the others, and print recall and MAP@R as JSON."""
    opened = open_run(run, label_column)
    images = searchable(opened.reader.read(data), data)
    print_metrics(judge(opened.model, opened.evaluator, images, Refinement(centre, dba, qe)))


if __name__ == "__main__":
    recipe.main()
