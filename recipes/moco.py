"""Momentum Contrast (He et al. 2020; Chen et al. 2020), fed by actor processes.

Two views of one image should lie closer to each other than to a queue of other images. A query
encoder learns that, against keys from a second encoder that follows it slowly. No label is used.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch.nn import functional as F
from typer import Option

from common import (
    Evaluation,
    Evaluator,
    Examples,
    Export,
    Exported,
    Objective,
    Recipe,
    Report,
    Task,
    TrainingData,
    UserError,
    Weights,
)
from common.commands.recipe import Run
from common.core.batches import TensorDict
from common.core.config import TRUE
from common.core.console import notice
from common.core.devices import Deferred, default_device
from common.core.evaluation import print_metrics
from common.core.portable import Portable
from common.core.randomness import generator
from common.core.storage import check_output
from common.data.intake import or_default
from common.data.loading import training_reading
from common.data.reading import Reading
from common.data.splits import hold_out
from common.distributed.rounds import ActorConfig
from common.methods.moco.evaluation import KNN, LINEAR, match_views, probe
from common.methods.moco.losses import dispersion, info_nce_logits
from common.methods.moco.model import MoCo
from common.methods.moco.simulator import Simulator
from common.methods.moco.views import (
    ViewSource,
    deferred_views,
    from_images,
    from_simulator,
    pair_rounds,
    show_pairs,
)
from common.run.export import initialise_from, read_export
from common.vision.auto import advise_pretrained
from common.vision.build import make_augmentation, make_image_encoder, make_image_reader
from common.vision.dataset import Images, load_images
from common.vision.demo import digit_rows
from common.vision.embedding import write_embeddings
from common.vision.encoders import ImageEncoder
from common.vision.inputs import ImageInputs
from common.vision.predictor import EmbeddingPredictor
from common.vision.settings import ImageSettings, is_pretrained

DEMO = dict(
    image_size=16, view_scale=1, width=24, min_crop=0.7, flip=0, warp=1, queue_size=512,
    temperature=0.2, round_size=256, steps=1000, batch_size=64, eval_every=250, val_fraction=0.2,
)  # fmt: skip
FRAMES = dict(actors=1, passes=4, flip=0, min_crop=0.7, steps=2000)
STREAMED = dict(round_size=512)  # the first step waits for a whole round
PRETRAINED = dict(view_scale=1, lr=1e-4, steps=300, batch_size=64, log_every=10, eval_every=100)
PAPER = dict(
    backbone="resnet18", image_size=32, view_scale=1, min_crop=0.08, jitter=0.4, greyscale=0.2,
    head_width=512, head_norm=False, queue_size=4096, key_momentum=0.99, temperature=0.1,
    group_size=64, optimizer="sgd", lr=0.06, momentum=0.9, weight_decay=5e-4, warmup_steps=0,
    batch_size=512, steps=None, epochs=200, actors=4, round_size=16_384,
)  # fmt: skip
COLLAPSED = 0.05


class Settings(ImageSettings, ActorConfig):
    """Train an image encoder without labels, on images or on a simulator's frames."""

    title = "Model and loss"
    recipe = "moco"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    sources = ("data", "env")
    help_example = "--data images/ --output runs/features"
    help_settings = ("env", "backbone", "image_size")

    env: str | None = None
    """A Gymnasium environment to take frames from, instead of --data: ID, or MODULE:ID."""
    env_options: str = "{}"
    """Arguments for the environment, as a JSON object."""
    frame_skip: PositiveInt = 4
    """Random actions from one frame to the next."""
    walk_length: PositiveInt = 128
    """Frames in one walk, which starts from a reset."""
    view_scale: float = Field(0.75, ge=0.5, le=1)
    """A view's side as a share of --image-size. Crops are small anyway, and this is faster."""
    head_width: PositiveInt = 256
    """The hidden width of the MLP head."""
    head_norm: bool = True
    """Standardise the features before the head. The paper does not."""
    embedding_size: PositiveInt = 128
    """The length of a query or key."""
    queue_size: PositiveInt = 1024
    """How many earlier keys serve as negatives."""
    key_momentum: float = Field(0.99, ge=0, le=1)
    """How much of the key encoder stays at each update."""
    temperature: float = Field(0.1, gt=0)
    """Similarities are divided by this."""
    group_size: int = Field(32, ge=2)
    """Views that BatchNorm sees together. Keys are grouped otherwise than their queries."""

    min_crop: float = 0.35
    flip: float = 0.5
    jitter: float = 0.25
    greyscale: float = 0.1
    steps: int | None = 4000
    batch_size: int = 128
    lr: float = 8e-3
    weight_decay: float = 0.1
    warmup_steps: int = 50
    eval_every: int = 1000

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given["preset"] != "small":
            return {}
        frames = FRAMES if given.get("env") else {}
        streamed = STREAMED if str(given.get("stream")).lower() in TRUE else {}
        return frames | streamed | (PRETRAINED if is_pretrained(given.get("backbone")) else {})

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.env and self.data:
            raise ValueError("Give either --data or --env")
        with suppress(ValueError):
            if isinstance(json.loads(self.env_options), dict):
                return self
        raise ValueError("--env-options must be a JSON object, such as '{\"size\": 8}'")


def make_model(config: Settings, encoder: ImageEncoder) -> MoCo:
    return MoCo(
        encoder,
        head_width=config.head_width,
        size=config.embedding_size,
        queue_size=config.queue_size,
        group_size=config.group_size,
        head_norm=config.head_norm,
    )


def load_data(
    config: Settings, encoder: ImageEncoder, reading: Reading | None = None
) -> ViewSource:
    """Open the images of `--data`, or the simulator of `--env`."""
    reader = make_image_reader(config, encoder, reading)
    if not config.env:
        split = partial(hold_out, fraction=config.val_fraction, seed=config.seed_of_split)
        data = load_images(config, reader, digit_rows, split)
        return from_images(config, data.train, data.val, data.test)
    paths = {"val": config.val_data, "test": config.test_data}
    others = {name: reader.read(path, name) for name, path in paths.items() if path}
    simulator = Simulator(
        config.env, config.env_options, config.frame_skip, encoder.framing, config.seed
    )
    return from_simulator(config, simulator, config.walk_length, others)


def build(config: Settings) -> Task:
    encoder = make_image_encoder(config)
    reading = training_reading(config)
    source = load_data(config, encoder, reading)
    if source.val and len(source.val) == 1:
        notice("One validation image gives no loss, so the last weights are exported.")
    sample = source.sample.sample()
    encoder.adapt(sample)
    if config.data and not (is_pretrained(config.backbone) or config.init_from):
        advise_pretrained(sample.numpy(), source.size)
    augment = make_augmentation(config, round(config.view_scale * encoder.framing.size))
    rounds = pair_rounds(config, source, augment)
    model = make_model(config, encoder)

    # A GPU makes views of images faster than any number of actors, so it needs no rounds.
    views_on_device = source.stored is not None and default_device().type == "cuda"

    def views(examples: Sequence[int], view: int) -> torch.Tensor | Deferred:
        if views_on_device:
            return deferred_views(config, source, augment, examples, view)
        return torch.from_numpy(rounds.read(examples, view))

    def load(examples: Examples) -> dict[str, Any]:
        # A micro-batch makes the keys of other examples than its queries. Otherwise the two would
        # share BatchNorm statistics, and a query could find its key by those.
        regrouped = generator(config.seed, "keys", examples.step).permutation(config.batch_size)
        owners = regrouped[examples.positions]
        keyed = np.array(rounds.batch(examples.step))[owners]
        return {
            "query": views(examples.indices, 0),
            "key": views(keyed.tolist(), 1),
            "owner": torch.from_numpy(owners),
        }

    def forward(model: MoCo, batch: TensorDict, step: int) -> TensorDict:
        queries, keys = model(batch["query"], batch["key"])
        return {"query": queries, "key": keys, "owner": batch["owner"]}

    def keys_in_order(outputs: TensorDict) -> torch.Tensor:
        return outputs["key"].detach()[outputs["owner"].argsort()]

    def batch_loss(outputs: TensorDict, step: int) -> TensorDict:
        queries = outputs["query"]
        logits = info_nce_logits(queries, keys_in_order(outputs), model.queue, config.temperature)
        return {
            "loss": F.cross_entropy(logits, torch.zeros_like(outputs["owner"])),
            "positive_first": (logits.argmax(1) == 0).to(logits.dtype).mean(),
            "spread": dispersion(queries.detach()),
        }

    def after_step(outputs: TensorDict, step: int) -> None:
        model.momentum_update(config.key_momentum)
        model.enqueue(keys_in_order(outputs))
        if step % config.log_every == 0 and dispersion(outputs["query"]) < COLLAPSED:
            warn_of_collapse()

    @cache
    def warn_of_collapse() -> None:
        notice(
            f"Warning: the embeddings have collapsed (train/spread is below {COLLAPSED}). Check "
            "that the images differ, then lower --lr or raise --key-momentum."
        )

    def initialise(run: str) -> None:
        initialise_from(run, model)
        model.momentum_update(0)

    def assess(model: MoCo, evaluator: Evaluator, images: Images) -> Report:
        matched = match_views(augment, config.temperature, model, evaluator, images)
        return matched | probe(KNN, source.sample, model.encoder, evaluator, images)

    def linear_probe(model: MoCo, evaluator: Evaluator, images: Images) -> Report:
        return probe(LINEAR, source.sample, model.encoder, evaluator, images)

    next_command = "lockstep moco embed {run} --data IMAGES/ --output features.npz"
    if not (config.data or config.env):
        next_command = "lockstep moco --data IMAGES/  # no labels needed"

    return Task(
        model=model,
        train_size=source.size,
        load=load,
        forward=forward,
        data=TrainingData(
            rounds=None if views_on_device else rounds,
            batches=rounds.batch,
            name_of=source.name_of,
            preview=partial(show_pairs, source, rounds),
            fingerprint=source.fingerprint,
            reading=reading,
        ),
        objective=Objective(batch_loss=batch_loss, after_step=after_step),
        weights=Weights(layers=[*encoder.layers(), model.head], initialise=initialise),
        evaluation=Evaluation(
            evaluate=assess,
            evaluate_at_end=linear_probe,
            evaluate_untrained=not config.stream,
            val=source.val,
            test=source.test,
            best_by="loss" if source.val and len(source.val) > 1 else None,
        ),
        export=Export(
            exported=("encoder.",),
            assets={"backbone": encoder.assets, "pixel_range": reading.pixel_range},
            next_command=next_command,
        ),
    )


def restore(saved: Exported[Settings]) -> ImageEncoder:
    return saved.load_into(make_image_encoder(saved.config, saved.assets), "encoder.")


def make_predictor(saved: Exported[Settings]) -> EmbeddingPredictor:
    encoder = restore(saved)
    inputs = ImageInputs.of(encoder.framing, saved.assets)
    return EmbeddingPredictor(encoder, inputs, has_unit_length=False)


def portable(saved: Exported[Settings], reading: Reading) -> Portable:
    predictor = make_predictor(saved)
    return predictor.portable(predictor.reader(saved.config.label_column, reading))


recipe = Recipe(Settings, build, restore, make_predictor, portable)

DataPaths = Annotated[
    list[str], Option(help="An image, or a folder or zip of them. It may be repeated.")
]
DataPath = Annotated[str, Option(help="An image, or a folder or zip of them, as for training.")]


@recipe.command
def embed(
    run: Run,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .npz file.")],
    reading: Reading | None = None,
) -> None:
    """Write each image's name and its features from before the head."""
    output = check_output(output, ".npz")
    saved = read_export(run, Settings, reading)
    predictor = make_predictor(saved)
    reader = predictor.reader(saved.config.label_column, reading)
    names, features = predictor.embed_sources(reader, data)
    write_embeddings(output, names, features, saved.digest)


@recipe.command
def evaluate(
    run: Run,
    data: DataPath,
    known: Annotated[
        str | None, Option(help="Labelled images to classify from. By default, half of --data.")
    ] = None,
    label_column: Annotated[str | None, Option(help="The column that names the class.")] = None,
    reading: Reading | None = None,
) -> None:
    """Print the features' spread and, with classes, kNN and linear accuracy as JSON."""
    saved = read_export(run, Settings, reading)
    encoder = restore(saved)
    reader = make_image_reader(saved.config, encoder, reading).for_other_data(label_column)
    train = images = reader.read(data)
    if known:
        train = reader.read(known, "train")
        if not set(train.classes) & set(images.classes):
            raise UserError(f"--known {known} shares no class with {data}. Give images that do.")
    elif len(images.classes) > 1:
        first_half, second_half = hold_out(images.labels, 0.5, saved.config.seed)
        train, images = images.take(first_half), images.take(second_half)
    or_default(reading).refuse_unused_options()
    print_metrics(probe(KNN | LINEAR, train, encoder, saved.evaluator, images))


if __name__ == "__main__":
    recipe.main()
