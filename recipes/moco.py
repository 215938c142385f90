"""Momentum Contrast (He et al. 2020; Chen et al. 2020), fed by actor processes.

Two views of one image should lie closer to each other than to a queue of other images. A query
encoder learns that, against keys from a second encoder that follows it slowly. No label is used.

`config.mode` says what learns, and each mode has a loss of its own:

- `adapter`, by `neighbour_nce`: the backbone is frozen, and an adapter on its features learns. The
  steps see those features, and no pixels. Photographs get this; `--no-adapter` gives `contrast`.
- `student`, by `seed_loss`: with `--teacher` as the key encoder, a student learns its answers.
- `contrast`, by `info_nce`: the whole encoder learns from augmented views, as in the papers.
"""

from collections.abc import Collection
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from common import ByEffort, Choice, Evaluator, Exported, FromData, Length, Recipe, Task, TensorDict
from common.methods import moco

DEMO = dict(
    image_size=16, view_scale=1, width=24, min_crop=0.7, flip=0, warp=1, queue_size=512,
    temperature=0.2, round_size=256, steps=1000, batch_size=64, eval_every=250, val_fraction=0.2,
)  # fmt: skip
PAPER = dict(
    backbone="resnet18", image_size=32, view_scale=1, min_crop=0.08, jitter=0.4, greyscale=0.2,
    head_width=512, head_norm=False, queue_size=4096, key_momentum=0.99, temperature=0.1,
    group_size=64, optimizer="sgd", lr=0.06, momentum=0.9, weight_decay=5e-4, warmup_steps=0,
    batch_size=512, steps=None, epochs=200, actors=4, round_size=16_384,
)  # fmt: skip
# `--help` and the manual are made from this table. A flag overrules it.
DEFAULTS: dict[str, dict[str, Any]] = {
    # What `auto` takes.
    "photographs": dict(
        backbone=ByEffort("facebook/dinov2-small", best="facebook/dinov2-base"),
        adapter=True, image_size=FromData("84 to 224"),
        queue_size=FromData("up to 4,096"), val_fraction=FromData("0.05 to 0.15"),
    ),
    "photographs, where that gains": dict(  # in its place or beside it, if the pool has classes
        second_backbone=ByEffort(
            "google/siglip2-base-patch16-224", best="google/siglip2-large-patch16-256"
        ),
    ),
    "a student of photographs": dict(backbone="mobilenet"),
    # What suits each mode.
    "an adapter": dict(
        steps=Length(300, epochs=20), view_scale=1, embedding_size=64, temperature=0.6,
        key_momentum=0.98, greyscale=0, lr=2e-3, weight_decay=0.05, eval_every=100,
    ),
    "a student": dict(
        adapter=True, view_scale=1, min_crop=0.6, jitter=0.1, greyscale=0, batch_size=64,
        log_every=10, eval_every=100,
    ),
    "a pretrained network as student": dict(steps=Length(100, epochs=6), lr=5e-4),
    "a new network as student": dict(steps=Length(2000, epochs=20), lr=4e-3),
    "a pretrained network": dict(
        steps=Length(300, epochs=2), view_scale=1, lr=1e-4, batch_size=64,
        log_every=10, eval_every=100,
    ),
    "a new network": dict(steps=Length(4000, epochs=20)),
    # Where a thing is may be a simulator's state, so its frames are neither cropped nor mirrored.
    "frames": dict(
        actors=1, passes=8, time_gap=1, view_scale=1, min_crop=1, flip=0, greyscale=0,
        eval_every=100,
    ),
    "a pretrained network on frames": dict(steps=Length(300, epochs=0)),
    "a new network on frames": dict(steps=Length(1000, epochs=0)),
    "an adapter or frames, without --steps": dict(patience=4),  # early stopping
    # A stream's first step waits for a whole round, and a frozen backbone encodes each image anew.
    "a stream": dict(round_size=512),
    "an adapter on a stream": dict(steps=Length(300, epochs=1)),
    "a pretrained network as student on a stream": dict(steps=Length(100, epochs=2)),
    "a new network as student on a stream": dict(steps=Length(2000, epochs=2)),
}  # fmt: skip


class Settings(moco.ViewSettings):
    """Train an image encoder without labels, on images or on a simulator's frames."""

    title = "Model and loss"
    recipe = "moco"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    defaults = DEFAULTS
    help_example = "--data images/ --output runs/features"
    help_settings = ("env", "backbone", "teacher", "image_size")
    card_example = 'embeddings = predictor.embed(["photo.jpg"])'

    head_width: PositiveInt = 256
    """The hidden width of the MLP head."""
    head_norm: bool = True
    """Standardise the features before the head. The paper does not."""
    queue_size: PositiveInt = 1024
    """How many earlier keys serve as negatives."""
    key_momentum: float = Field(0.99, ge=0, le=1)
    """How much of the key encoder stays at each update."""
    neighbours: PositiveInt = 6
    """For an adapter: how many keys are a query's positives, with its own."""
    group_size: int = Field(32, ge=2)
    """Views that BatchNorm sees together. Keys are grouped otherwise than their queries."""

    min_crop: float = 0.35
    flip: float = 0.5
    jitter: float = 0.25
    greyscale: float = 0.1
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. --effort best takes four times the epochs, and quick the fewest steps."""
    batch_size: int = 128
    lr: float = 8e-3
    weight_decay: float = 0.1
    warmup_steps: int = 50
    eval_every: int = 1000

    def cases(self, given: Collection[str]) -> list[str]:
        """Name the rows of `DEFAULTS` that suit the mode and the source of the images."""
        cases = ["a stream"] if self.stream else []
        network = "a pretrained network" if self.pretrained_part else "a new network"
        if (self.mode == "adapter" or self.env) and not {"steps", "epochs"} & set(given):
            cases.append("an adapter or frames, without --steps")
        if self.mode == "student":
            return [*cases, "a student", f"{network} as student"]
        if self.mode == "adapter":
            return [*cases, "an adapter"]
        if self.preset != "small":
            return []
        return [*cases, "frames", network] if self.env else [*cases, network]

    def choose(self, given: Collection[str]) -> Choice:
        return moco.choose(self, given)


def make_encoder(config: Settings, backbone: Any) -> Any:
    """Return the network that is kept: uint8 (batch, side, side, 3) -> (batch, features).

    An `AdaptedEncoder` projects several of the backbone's layers, and adds a residual MLP to that.
    """
    encoder = backbone
    if config.mode == "adapter":
        moco.freeze(backbone)
        encoder = moco.AdaptedEncoder(backbone, config.embedding_size)
    elif config.mode == "student":
        encoder = moco.AdaptedEncoder(backbone, moco.PROJECTED)
    return encoder


def make_model(config: Settings, encoder: Any) -> moco.QueueModel:
    """Add the key encoder and the queue, which only training needs."""
    if teacher := moco.make_teacher(config, encoder):
        return moco.Distillation(encoder, teacher, config.queue_size)
    if config.mode == "adapter":
        return moco.Adaptation(encoder, config.queue_size)
    return moco.MoCo(
        encoder,
        head_width=config.head_width,
        size=config.embedding_size,
        queue_size=config.queue_size,
        group_size=config.group_size,
        head_norm=config.head_norm,
    )


def info_nce(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> TensorDict:
    """Have each query pick its own key from the queue. All are unit vectors, (count, size)."""
    positives = (queries * keys).sum(1, keepdim=True)
    logits = torch.cat([positives, queries @ queue.T], dim=1) / temperature  # (batch, 1 + queue)
    loss = F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))
    top_1_accuracy = (logits.argmax(1) == 0).to(logits.dtype).mean()
    return {"loss": loss, "positive_first": top_1_accuracy}


def neighbour_nce(queries: Tensor, keys: Tensor, queue: Tensor, config: Settings) -> TensorDict:
    """Have each query pick its nearest neighbours' keys (Dwibedi et al. 2021).

    After each key come the frozen features, which choose the neighbours and so anchor the adapter.
    """
    size = queries.shape[1]
    candidates, frozen = torch.cat([keys, queue]).tensor_split([size], dim=1)
    positives = (keys[:, size:] @ frozen.T).topk(min(config.neighbours, len(frozen))).indices
    log_probs = (queries @ candidates.T / config.temperature).log_softmax(1)
    return {"loss": -log_probs.gather(1, positives).mean()}


def seed_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> TensorDict:
    """Have the student rank the queue as the teacher does (Fang et al. 2021), and point its way."""
    candidates = torch.cat([keys, queue]).T / temperature
    student = (queries @ candidates).log_softmax(1)
    teacher = (keys @ candidates).log_softmax(1)
    kl = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
    cosine = (queries * keys).sum(1).mean()
    return {"loss": temperature * kl + 1 - cosine, "kl": kl, "teacher_cosine": cosine}


def build(config: Settings) -> Task:
    """Read the data, make the model, and say how it trains."""
    data = moco.load(config)
    model = make_model(config, make_encoder(config, data.modality.encoder))
    warn_of_collapse = moco.CollapseWatch(config.log_every)

    def start(evaluator: Evaluator) -> None:
        """Solve what has a closed form: a frozen backbone's projection, by PCA whitening."""
        if config.mode == "adapter":
            features = moco.frozen_features(data, model, evaluator)
            features.solve(evaluator, model.encoder.projection.whiten)
        elif config.mode == "student":
            features = moco.frozen_features(data, model, evaluator)
            features.solve(evaluator, model.key.projection.whiten)
            moco.regress_on_teacher(data, model, evaluator)
        model.momentum_update(0)  # the key encoder starts as the query encoder

    def forward(model: nn.Module, batch: TensorDict, step: int) -> TensorDict:
        if "features" not in batch:  # two views of each image
            queries, keys = model(batch["query"], batch["key"])
        elif config.mode == "student":  # a view, and the teacher's features of the plain image
            queries, keys = model(batch["query"], batch["features"])
        else:  # the frozen backbone's features, whose neighbours stand in for views
            queries, keys = model(batch["features"], batch["features"])
        return {"query": queries, "key": keys, "key_index": batch["key_index"]}

    def keys_in_order(outputs: TensorDict) -> Tensor:
        """Undo the shuffle that keeps a query and its key in different BatchNorm groups."""
        return outputs["key"].detach()[outputs["key_index"].argsort()]

    def batch_loss(outputs: TensorDict, step: int) -> TensorDict:
        vectors = outputs["query"], keys_in_order(outputs), model.queue
        if config.mode == "student":
            losses = seed_loss(*vectors, config.temperature)
        elif config.mode == "adapter":
            losses = neighbour_nce(*vectors, config)
        else:
            losses = info_nce(*vectors, config.temperature)
        return losses | {"spread": moco.dispersion(outputs["query"].detach())}

    def after_step(outputs: TensorDict, step: int) -> None:
        model.momentum_update(config.key_momentum)
        model.enqueue(keys_in_order(outputs))
        warn_of_collapse(outputs["query"], step)

    return Task(
        model=model,
        data=moco.make_batches(data, model),
        start=start,
        forward=forward,
        batch_loss=batch_loss,
        after_step=after_step,
        weights=moco.make_weights(data, model),
        evaluation=moco.make_evaluation(data),
        start_competes=config.mode != "contrast" or config.best_by_probe,  # step 0 may be exported
        export=moco.make_export(data, model),
        description=data.description,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    """Make a trained run's encoder again, without its data."""
    return saved.load_into(make_encoder(saved.config, moco.backbone_of(saved)), "encoder.")


recipe = Recipe(Settings, build, restore, moco.make_predictor, moco.portable, moco.COMMANDS)

if __name__ == "__main__":
    recipe.main()
