"""Momentum Contrast (He et al. 2020; Chen et al. 2020), fed by actor processes.

Two views of one image should lie closer to each other than to a queue of other images. A query
encoder learns that, against keys from a second encoder that follows it slowly. No label is used.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch.nn import functional as F
from typer import Option

from common import Evaluator, Examples, Exported, Recipe, Report, Task, UserError
from common.commands.recipe import Run
from common.core.batches import Named
from common.core.console import notice
from common.core.evaluation import print_metrics
from common.core.randomness import generator
from common.core.storage import check_output
from common.data.splits import hold_out
from common.distributed.rounds import ActorConfig
from common.methods.moco.evaluation import KNN, LINEAR, match_views, probe
from common.methods.moco.losses import info_nce_logits, spread
from common.methods.moco.model import MoCo
from common.methods.moco.simulator import Simulator
from common.methods.moco.views import Source, from_images, from_simulator, pair_rounds, show_pairs
from common.run.export import initialise_from, read_export
from common.vision.dataset import Images
from common.vision.demo import digit_rows
from common.vision.embedding import embed_images, write_embeddings
from common.vision.encoders import ImageEncoder
from common.vision.settings import ImageSettings, is_pretrained

DEMO = dict(
    image_size=16, view_scale=1, width=24, min_crop=0.7, flip=0, warp=1, queue_size=512,
    temperature=0.2, round_size=256, steps=1000, batch_size=64, eval_every=250, val_fraction=0.2,
)  # fmt: skip
FRAMES = dict(actors=1, passes=4, flip=0, min_crop=0.7, steps=2000)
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
        return frames | (PRETRAINED if is_pretrained(given.get("backbone")) else {})

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.env and self.data:
            raise ValueError("Give either --data or --env")
        with suppress(ValueError):
            if isinstance(json.loads(self.env_options), dict):
                return self
        raise ValueError("--env-options must be a JSON object, such as '{\"size\": 8}'")


def open_source(config: Settings, encoder: ImageEncoder) -> Source:
    reader = config.image_reader(encoder)
    if not config.env:
        split = partial(hold_out, fraction=config.val_fraction, seed=config.seed)
        return from_images(config, *reader.splits(config, digit_rows, split))
    given = {"val": config.val_data, "test": config.test_data}
    others = {name: reader.read(path, name) for name, path in given.items() if path}
    options = config.env_options, config.frame_skip, encoder.framing, config.seed
    return from_simulator(config, Simulator(config.env, *options), config.walk_length, others)


def build(config: Settings) -> Task:
    encoder = config.image_encoder()
    source = open_source(config, encoder)
    encoder.adapt(source.sample.sample())
    augment = config.augmentation(round(config.view_scale * encoder.framing.size))
    rounds = pair_rounds(config, source, augment)
    sizes = config.head_width, config.embedding_size, config.queue_size, config.group_size
    model = MoCo(encoder, *sizes, config.head_norm)

    def load(examples: Examples) -> Named:
        # A micro-batch makes the keys of other examples than its queries. Otherwise the two would
        # share BatchNorm statistics, and a query could find its key by those.
        regrouped = generator(config.seed, "keys", examples.step).permutation(config.batch_size)
        owners = regrouped[examples.positions]
        keyed = np.array(rounds.batch(examples.step))[owners]
        return {
            "query": torch.from_numpy(rounds.read(examples.indices, 0)),
            "key": torch.from_numpy(rounds.read(keyed.tolist(), 1)),
            "owner": torch.from_numpy(owners),
        }

    def forward(model: MoCo, batch: Named, step: int) -> Named:
        queries, keys = model(batch["query"], batch["key"])
        return {"query": queries, "key": keys, "owner": batch["owner"]}

    def keys_in_order(outputs: Named) -> torch.Tensor:
        return outputs["key"].detach()[outputs["owner"].argsort()]

    def batch_loss(outputs: Named, step: int) -> Named:
        queries = outputs["query"]
        logits = info_nce_logits(queries, keys_in_order(outputs), model.queue, config.temperature)
        return {
            "loss": F.cross_entropy(logits, torch.zeros_like(outputs["owner"])),
            "positive_first": (logits.argmax(1) == 0).to(logits.dtype).mean(),
            "spread": spread(queries.detach()),
        }

    def after_step(outputs: Named, step: int) -> None:
        model.follow(config.key_momentum)
        model.enqueue(keys_in_order(outputs))
        if step % config.log_every == 0 and spread(outputs["query"]) < COLLAPSED:
            warn_of_collapse()

    @cache
    def warn_of_collapse() -> None:
        notice(
            f"Warning: the embeddings have collapsed (train/spread is below {COLLAPSED}). Check "
            "that the images differ, then lower --lr or raise --key-momentum."
        )

    def initialise(run: str) -> None:
        initialise_from(run, model)
        model.follow(0)

    def assess(model: MoCo, evaluator: Evaluator, images: Images) -> Report:
        matched = match_views(augment, config.temperature, model, evaluator, images)
        return matched | probe(KNN, source.sample, model.encoder, evaluator, images)

    return Task(
        model=model,
        layers=[*encoder.layers(), model.head],
        initialise=initialise,
        exported=("encoder.",),
        assets={"backbone": encoder.assets},
        train_size=source.size,
        name_of=source.name_of,
        rounds=rounds,
        batches=rounds.batch,
        load=load,
        preview=partial(show_pairs, source, rounds),
        forward=forward,
        batch_loss=batch_loss,
        after_step=after_step,
        evaluate=assess,
        evaluate_at_end=lambda model, *rest: probe(LINEAR, source.sample, model.encoder, *rest),
        evaluate_untrained=True,
        val=source.val,
        test=source.test,
        fingerprint=source.fingerprint,
        next_command=(
            "lockstep moco embed {run} --data IMAGES/ --output features.npz"
            if config.data or config.env
            else "lockstep moco --data IMAGES/  # no labels needed"
        ),
    )


def restore(saved: Exported[Settings]) -> ImageEncoder:
    return saved.load_into(saved.config.image_encoder(saved.assets), "encoder.")


recipe = Recipe(Settings, build, restore)

Data = Annotated[str, Option(help="An image, or a folder or zip of them, as for training.")]


@recipe.command
def embed(run: Run, data: Data, output: Annotated[Path, Option(help="A .npz file.")]) -> None:
    """Write each image's name and its features from before the head."""
    output, saved = check_output(output, ".npz"), read_export(run, Settings)
    encoder = restore(saved)
    images = saved.config.image_reader(encoder).for_other_data().read_all(data)
    features = embed_images(encoder, images, saved.evaluator)
    write_embeddings(output, images.names, features, saved.digest)


@recipe.command
def evaluate(
    run: Run,
    data: Data,
    known: Annotated[
        str | None, Option(help="Labelled images to classify from. By default, half of --data.")
    ] = None,
    label_column: Annotated[str | None, Option(help="The column that names the class.")] = None,
) -> None:
    """Print the features' spread and, with classes, kNN and linear accuracy as JSON."""
    saved = read_export(run, Settings)
    encoder = restore(saved)
    reader = saved.config.image_reader(encoder).for_other_data(label_column)
    teachers = images = reader.read(data)
    if known:
        teachers = reader.read(known, "train")
        if not set(teachers.classes) & set(images.classes):
            raise UserError(f"--known {known} shares no class with {data}. Give images that do.")
    elif len(images.classes) > 1:
        teachers, images = map(images.take, hold_out(images.labels, 0.5, saved.config.seed))
    print_metrics(probe(KNN | LINEAR, teachers, encoder, saved.evaluator, images))


if __name__ == "__main__":
    recipe.main()
