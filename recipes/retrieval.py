"""Image retrieval by metric learning.

A network maps images to vectors. Each batch holds a few images of each of many classes, and the
loss draws a class together and pushes the others away. Classes never seen then lie apart too.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F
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
from common.core.batches import TensorDict, class_batch
from common.core.config import INHERITED, NEEDS_ALL_FEATURES, Choice
from common.core.console import notice
from common.core.errors import UserError
from common.core.evaluation import Evaluator, print_metrics
from common.core.portable import Portable
from common.core.storage import check_output, expand_home
from common.data.cache import fingerprints
from common.data.intake import or_default
from common.data.loading import DataSplits, training_reading
from common.data.reading import Reading
from common.data.splits import hold_out_classes
from common.data.stream.order import StreamedClassBatches, stream_order
from common.methods.retrieval import losses
from common.methods.retrieval.approximate import ApproximateSearch
from common.methods.retrieval.auto import choose_retrieval
from common.methods.retrieval.frozen import evaluate_from_cache, fit_whitening, view_cache
from common.methods.retrieval.index import editing, is_index
from common.methods.retrieval.model import Embedder, Pooling
from common.methods.retrieval.search import (
    Refinement,
    Searcher,
    evaluate_retrieval,
    few_enough,
    searchable,
    searchable_split,
)
from common.run.export import initialise_from, read_export
from common.vision.build import (
    freeze_backbone,
    frozen_prefixes,
    make_augmentation,
    make_image_encoder,
    make_image_reader,
    omitted_weights,
)
from common.vision.dataset import Images, load_images
from common.vision.demo import number_rows
from common.vision.embedding import write_embeddings
from common.vision.encoders import ImageEncoder
from common.vision.inputs import ImageInputs
from common.vision.predictor import EmbeddingPredictor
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
    help_example = "--data products/ --output runs/products"
    help_settings = ("backbone", "image_size", "loss")

    embedding_size: Annotated[PositiveInt, INHERITED] = 128
    """The length of an embedding."""
    attention: Annotated[bool, INHERITED] = False
    """Put a self-attention block before the pooling."""
    pooling: Annotated[Pooling, INHERITED] = "backbone"
    """`backbone` forgets where things are, `flatten` keeps it, `layers` whitens several layers."""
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
        if not is_pretrained(given.get("backbone")) or given["preset"] == "paper":
            return {}
        has_adapters = cls.counts(given, "lora_rank")
        if given.get("pooling") == "layers":  # which starts from a closed form
            is_frozen = cls.freezes(given) and not cls.counts(given, "tune_blocks")
            return PRETRAINED | {"lr": 1e-4 if is_frozen or has_adapters else 1e-5}
        return PRETRAINED | {"lr": 1e-3} if cls.freezes(given) or has_adapters else PRETRAINED

    def choose(self, given: Collection[str]) -> Choice:
        return choose_retrieval(self, given)

    @model_validator(mode="after")
    def _batch_has_pairs(self) -> Self:
        if self.batch_size < 4:
            raise ValueError("--batch-size must be at least 4: two images of two classes")
        if self.attention and self.pooling == "layers":
            raise ValueError("Give either --attention or --pooling layers")
        if self.stream and (self.pooling == "layers" or self.views):
            raise ValueError(f"--pooling layers and --views {NEEDS_ALL_FEATURES}")
        return self


PAIR_LOSSES: dict[str, Callable[..., Tensor]] = {
    "multi_similarity": losses.multi_similarity,
    "triplet": losses.triplet,
    "contrastive": losses.contrastive,
}


def make_model(config: Settings, assets: Mapping[str, Any] | None = None) -> Embedder:
    encoder = make_image_encoder(config, assets)
    model = Embedder(encoder, config.embedding_size, config.attention, config.pooling)
    freeze_backbone(config, encoder)
    return model


def load_data(config: Settings, encoder: ImageEncoder) -> DataSplits[Images]:
    """Read the images that have a class.

    Validation takes whole classes, which training never sees.
    """
    reader = replace(
        make_image_reader(config, encoder, training_reading(config)), needs_classes=True
    )
    hold_out = partial(hold_out_classes, fraction=config.val_fraction, seed=config.seed_of_split)
    data = load_images(config, reader, number_rows, hold_out)
    train = searchable(data.train, "the training data", least_classes=2)
    if config.val_fraction and not data.val:
        notice("There are too few classes to hold two out, so nothing is validated.")
    val = data.val if config.reads_as_0_2 else data.val and few_enough(data.val)
    return replace(data, train=train, val=val)


def metric_loss(config: Settings, z: Tensor, labels: Tensor) -> TensorDict:
    """Return the chosen loss over a whole batch, and its parts."""
    if config.loss == "angular":
        angular = losses.angular(z, labels, config.angle)
        return {"loss": angular, "angular": angular}
    if config.loss in ("npair", "npair-angular"):
        parts = {"npair": losses.npair(z, labels), "l2": losses.l2_penalty(z)}
        total = parts["npair"] + config.l2_weight * parts["l2"]
        if config.loss == "npair-angular":
            parts["angular"] = losses.angular(z, labels, config.angle)
            total = (total + 2 * parts["angular"]) / 3
        return {"loss": total, **parts}
    name = config.loss.replace("-", "_")
    margin = {"margin": config.margin} if config.margin else {}
    total = PAIR_LOSSES[name](z, labels, **margin)
    return {"loss": total, name: total}


def class_batches(config: Settings, train: Images) -> Callable[[int], list[int]]:
    if order := stream_order(train.streamed, config):
        return StreamedClassBatches(order, train.numbers, config.per_class)
    by_class = np.argsort(train.numbers, kind="stable")
    members = np.split(by_class, np.bincount(train.numbers).cumsum()[:-1])
    return partial(class_batch, members, config.batch_size, config.per_class, config.seed)


def build(config: Settings) -> Task:
    model = make_model(config)
    encoder = model.encoder
    data = load_data(config, encoder)
    train, val, test = data.train, data.val, data.test
    encoder.adapt(train.sample())
    batches = class_batches(config, train)
    augment = make_augmentation(config, encoder.framing.size)
    if config.cross_entropy_weight:
        model.add_module("classes", nn.Linear(config.embedding_size, len(train.classes)))
    caches = []  # one for each view, if the backbone is frozen and the views are fixed
    has_fixed_views = model.whitening or config.views or not augment.is_random
    if has_fixed_views and not (config.trains_backbone or config.stream):
        caches = [view_cache(model, train, augment, view) for view in range(1 + config.views)]
    if model.whitening and not config.inspection_picture:
        fit_whitening(model, train, augment, config.views)

    def prepare(evaluator: Evaluator) -> None:
        for cache in caches:
            cache.fill(evaluator)

    def views_of(examples: Examples) -> Any:
        return augment(train.stored(examples.indices), examples.generators(), examples.may_defer)

    def load(examples: Examples) -> dict[str, Any]:
        labels = torch.from_numpy(train.numbers[list(examples.indices)])
        if not (caches and caches[-1].is_filled):
            return {"pixels": views_of(examples), "labels": labels}
        draws = zip(examples.indices, examples.generators(), strict=True)
        features = np.stack([caches[rng.integers(len(caches))][index] for index, rng in draws])
        return {"features": torch.from_numpy(features), "labels": labels}

    def forward(model: Embedder, batch: dict[str, Any], step: int) -> TensorDict:
        z = model(batch["features"], seen=True) if "features" in batch else model(batch["pixels"])
        return {"z": z, "labels": batch["labels"]}

    def batch_loss(outputs: TensorDict, step: int) -> TensorDict:
        z, labels = outputs["z"], outputs["labels"]
        parts = metric_loss(config, z, labels)
        if weight := config.cross_entropy_weight:
            parts["cross_entropy"] = F.cross_entropy(model.get_submodule("classes")(z), labels)
            parts["loss"] = (1 - weight) * parts["loss"] + weight * parts["cross_entropy"]
        return parts

    def preview(examples: Examples) -> Sheet:
        notes = [f"{train.names[index]}\n{train.labels[index]}" for index in examples.indices]
        return Sheet([[Tile(view)] for view in views_of(examples).numpy()], notes=notes)

    frozen = frozen_prefixes(config)
    next_command = (
        "lockstep retrieval search {run} --gallery GALLERY/ --query a.jpg --output hits.csv"
    )
    if not config.data:
        next_command = "lockstep retrieval --data IMAGES/  # a folder for each class"

    return Task(
        model=model,
        train_size=len(train),
        load=load,
        forward=forward,
        data=TrainingData(
            batches=batches,
            name_of=lambda index: train.names[index],
            preview=preview,
            fingerprint=fingerprints(train, val),
            reading=data.reading,
            prepare=prepare,
        ),
        objective=Objective(batch_loss=batch_loss),
        weights=Weights(
            layers=[*encoder.layers(), nn.ModuleList([model.attention, model.projection])],
            initialise=partial(initialise_from, model=model, needed=frozen),
            frozen=omitted_weights(config, model),
        ),
        evaluation=Evaluation(
            evaluate=evaluate_from_cache if caches else evaluate_retrieval,
            evaluate_untrained=not config.stream,
            val=searchable_split(val, "the validation data", is_named=bool(config.val_data)),
            test=searchable_split(test, "the test data", is_named=bool(config.test_data)),
            best_by="map_at_r",
            higher_is_better=True,
        ),
        export=Export(
            exported=("encoder.", "attention.", "whitening.", "projection."),
            assets={"backbone": encoder.assets, "pixel_range": data.reading.pixel_range},
            next_command=next_command,
        ),
    )


def restore(saved: Exported[Settings]) -> Embedder:
    return saved.load_into(make_model(saved.config, saved.assets))


def make_predictor(saved: Exported[Settings]) -> EmbeddingPredictor:
    model = restore(saved)
    inputs = ImageInputs.of(model.encoder.framing, saved.assets)
    return EmbeddingPredictor(model, inputs, has_unit_length=True)


def portable(saved: Exported[Settings], reading: Reading) -> Portable:
    predictor = make_predictor(saved)
    return predictor.portable(predictor.reader(saved.config.label_column, reading))


recipe = Recipe(Settings, build, restore, make_predictor, portable)

DataPaths = Annotated[
    list[str], Option(help="An image, or a folder or zip of them. It may be repeated.")
]
DataPath = Annotated[str, Option(help="An image, or a folder or zip of them, as for training.")]
Centre = Annotated[bool, Option("--centre", "--center", help="Subtract the gallery's mean.")]
Dba = Annotated[int, Option(min=0, help="Mix each gallery vector with this many neighbours.")]
Qe = Annotated[int, Option(min=0, help="Average each query with this many hits, and ask again.")]


def open_run(
    run: Path, label_column: str | None = None, reading: Reading | None = None
) -> Searcher:
    saved = read_export(run, Settings, reading)
    predictor = make_predictor(saved)
    reader = predictor.reader(saved.config.label_column, reading, label_column)
    assert isinstance(predictor.model, Embedder)
    return Searcher(predictor.model, saved.digest, reader, predictor.evaluator)


@recipe.command
def embed(
    run: Run,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .npz file.")],
    reading: Reading | None = None,
) -> None:
    """Write each image's name and embedding, of unit length."""
    output = check_output(output, ".npz")
    saved = read_export(run, Settings, reading)
    predictor = make_predictor(saved)
    reader = predictor.reader(saved.config.label_column, reading)
    write_embeddings(output, *predictor.embed_sources(reader, data), saved.digest)


@recipe.command
def index(
    run: Run,
    output: Annotated[Path, Option(help="The index: a folder, which is made if it is not there.")],
    data: Annotated[list[str] | None, Option(help="Images to add. It may be repeated.")] = None,
    remove: Annotated[
        list[str] | None,
        Option(help="A name, folder, class or pattern to remove. It may be repeated."),
    ] = None,
    approximate: Annotated[
        bool | None, Option("--approximate/--exact", help="How the index is searched from now on.")
    ] = None,
    reading: Reading | None = None,
) -> None:
    """Make an index of a gallery, add to it or remove from it. Only new images are embedded."""
    if not (data or is_index(output)):
        raise UserError(
            f"{output} is not an index yet. Give the images to start it with as --data."
        )
    saved = read_export(run, Settings, reading)
    predictor = make_predictor(saved)
    reader = predictor.reader(saved.config.label_column, reading)
    sources = {str(Path(source)): reader.read_all(source) for source in data or ()}
    or_default(reading).refuse_unused_options()
    with editing(expand_home(output), saved.digest) as gallery:
        news = [f"Removed {gallery.remove(pattern):,} for {pattern}." for pattern in remove or ()]
        for source, images in sources.items():
            changed, embedded = gallery.add(images, source, predictor.embed_images)
            news.append(f"Added or updated {changed:,} of {source}, and embedded {embedded:,}.")
        stays_approximate = gallery.approximate is not None and approximate is None
        gallery.approximate = None
        if gallery and (approximate or stays_approximate):
            gallery.approximate, recall = ApproximateSearch.build(gallery.vectors)
            news.append(
                f"Approximate search has a recall of {recall:.3f} among the exact best ten."
            )
    notice("\n".join([*news, f"{output} holds {len(gallery):,} images."]))


@recipe.command
def search(
    run: Run,
    gallery: Annotated[
        list[str],
        Option(help="The images to search, their index, or their .npz. It may be repeated."),
    ],
    query: Annotated[
        list[str], Option(help="An image, several, or their .npz. It may be repeated.")
    ],
    output: Annotated[Path, Option(help="A .csv file.")],
    top: Annotated[int, Option(min=1, help="Hits for each query.")] = 10,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
    sheet: Annotated[Path | None, Option(help="A .png file to show the hits in.")] = None,
    reading: Reading | None = None,
) -> None:
    """Find each query's nearest images in a gallery."""
    searcher = open_run(run, reading=reading)
    searcher.search(gallery, query, top, Refinement(centre, dba, qe), output, sheet)


@recipe.command
def evaluate(
    run: Run,
    data: DataPath,
    label_column: Annotated[str | None, Option(help="The column that names the class.")] = None,
    centre: Centre = False,
    dba: Dba = 0,
    qe: Qe = 0,
    reading: Reading | None = None,
    gallery: Annotated[
        list[str] | None, Option(help="Images or an index to search, in place of --data itself.")
    ] = None,
) -> None:
    """Let every image search the others, or a gallery, and print recall and MAP@R as JSON."""
    opened = open_run(run, label_column, reading)
    if gallery:
        return print_metrics(opened.evaluate(data, gallery, Refinement(centre, dba, qe)))
    images = searchable(opened.reader.read(data), data)
    or_default(reading).refuse_unused_options()
    print_metrics(
        evaluate_retrieval(opened.model, opened.evaluator, images, Refinement(centre, dba, qe))
    )


if __name__ == "__main__":
    recipe.main()
