"""Momentum Contrast (He et al. 2020; Chen et al. 2020), fed by actor processes.

Two views of one image should lie closer to each other than to a queue of other images. A query
encoder learns that, against keys from a second encoder that follows it slowly. No label is used.
On photographs only an adapter on a pretrained backbone learns, and an image's neighbours count as
its views. With a teacher as the key encoder, a small student learns to give the teacher's answers.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from common import Choice, Exported, Recipe, Task, TensorDict
from common.methods import moco

DEMO = dict(
    image_size=16, view_scale=1, width=24, min_crop=0.7, flip=0, warp=1, queue_size=512,
    temperature=0.2, round_size=256, steps=1000, batch_size=64, eval_every=250, val_fraction=0.2,
)  # fmt: skip
# Where a thing is may be a simulator's state, so its frames are neither cropped nor mirrored.
FRAMES = dict(actors=1, passes=8, time_gap=1, view_scale=1, min_crop=1, flip=0, greyscale=0)
STREAMED = dict(round_size=512)  # the first step waits for a whole round
PRETRAINED = dict(view_scale=1, lr=1e-4, batch_size=64, log_every=10, eval_every=100)
ADAPTER = dict(
    view_scale=1, embedding_size=64, temperature=0.6, key_momentum=0.98, greyscale=0,
    lr=2e-3, weight_decay=0.05, eval_every=100,
)  # fmt: skip
STUDENT = PRETRAINED | dict(adapter=True, min_crop=0.6, jitter=0.1, greyscale=0, lr=5e-4)
PAPER = dict(
    backbone="resnet18", image_size=32, view_scale=1, min_crop=0.08, jitter=0.4, greyscale=0.2,
    head_width=512, head_norm=False, queue_size=4096, key_momentum=0.99, temperature=0.1,
    group_size=64, optimizer="sgd", lr=0.06, momentum=0.9, weight_decay=5e-4, warmup_steps=0,
    batch_size=512, steps=None, epochs=200, actors=4, round_size=16_384,
)  # fmt: skip


class Settings(moco.ViewSettings):
    """Train an image encoder without labels, on images or on a simulator's frames."""

    title = "Model and loss"
    recipe = "moco"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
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
    """Optimizer updates. By default 4,000, and more by the data and --effort."""
    batch_size: int = 128
    lr: float = 8e-3
    weight_decay: float = 0.1
    warmup_steps: int = 50
    eval_every: int = 1000

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        streamed = STREAMED if self.stream else {}
        if self.teacher:
            return streamed | STUDENT | ({} if self.pretrained_part else {"lr": 4e-3})
        if self.adapter:
            return streamed | ADAPTER
        if self.preset != "small":
            return {}
        return (
            streamed | (FRAMES if self.env else {}) | (PRETRAINED if self.pretrained_part else {})
        )

    def choose(self, given: Collection[str]) -> Choice:
        return moco.choose(self, given)


def make_encoder(config: Settings, assets: Mapping[str, Any] | None = None) -> Any:
    """Return the network that is kept: uint8 (batch, side, side, 3) -> (batch, features)."""
    return moco.make_encoder(config, assets)


def make_model(config: Settings, encoder: Any, teacher: moco.Teacher | None) -> moco.QueueModel:
    if teacher:
        return moco.Distillation(encoder, teacher, config.queue_size)
    if config.adapter:
        return moco.Adaptation(encoder, config.queue_size)
    sizes = config.head_width, config.embedding_size, config.queue_size, config.group_size
    return moco.MoCo(encoder, *sizes, config.head_norm)


def info_nce(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> TensorDict:
    """Have each query pick its own key from the queue. All are unit vectors, (count, size)."""
    positives = (queries * keys).sum(1, keepdim=True)
    logits = torch.cat([positives, queries @ queue.T], dim=1) / temperature  # (batch, 1 + queue)
    loss = F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))
    return {"loss": loss, "positive_first": (logits.argmax(1) == 0).to(logits.dtype).mean()}


def neighbour_nce(queries: Tensor, keys: Tensor, queue: Tensor, config: Settings) -> TensorDict:
    """Have each query pick its nearest neighbours' keys (Dwibedi et al. 2021).

    After each key come the frozen features, which choose the neighbours and so anchor the adapter.
    """
    size = queries.shape[1]
    candidates, frozen = torch.cat([keys, queue]).tensor_split([size], dim=1)
    positives = (keys[:, size:] @ frozen.T).topk(min(config.neighbours, len(frozen))).indices
    chances = (queries @ candidates.T / config.temperature).log_softmax(1)
    return {"loss": -chances.gather(1, positives).mean()}


def seed_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> TensorDict:
    """Have the student rank the queue as the teacher does (Fang et al. 2021), and point its way."""
    candidates = torch.cat([keys, queue]).T / temperature
    ours, theirs = ((own @ candidates).log_softmax(1) for own in (queries, keys))
    kl = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    cosine = (queries * keys).sum(1).mean()
    return {"loss": temperature * kl + 1 - cosine, "kl": kl, "teacher_cosine": cosine}


def build(config: Settings) -> Task:
    encoder = make_encoder(config)
    teacher = moco.make_teacher(config, encoder)
    train = moco.training_set(config, encoder, teacher)
    model = make_model(config, encoder, teacher)

    def forward(model: nn.Module, batch: TensorDict, step: int) -> TensorDict:
        queries, keys = model(batch["query"], batch["key"])
        return {"query": queries, "key": keys, "owner": batch["owner"]}

    def keys_in_order(outputs: TensorDict) -> Tensor:
        """Undo the shuffle that keeps a query and its key in different BatchNorm groups."""
        return outputs["key"].detach()[outputs["owner"].argsort()]

    def batch_loss(outputs: TensorDict, step: int) -> TensorDict:
        vectors = outputs["query"], keys_in_order(outputs), model.queue
        if teacher:
            losses = seed_loss(*vectors, config.temperature)
        elif config.adapter:
            losses = neighbour_nce(*vectors, config)
        else:
            losses = info_nce(*vectors, config.temperature)
        return losses | {"spread": moco.dispersion(outputs["query"].detach())}

    def after_step(outputs: TensorDict, step: int) -> None:
        model.momentum_update(config.key_momentum)
        model.enqueue(keys_in_order(outputs))
        train.watch(outputs["query"], step)

    next_command = "lockstep {recipe} embed {run} --data IMAGES/ --output features.npz"
    if config.adapter:
        next_command = "lockstep classifier --backbone {run} --data LABELLED/"
    if not (config.data or config.env):
        next_command = "lockstep {recipe} --data IMAGES/  # no labels needed"

    return Task(
        model=model,
        train_size=len(train),
        load=train.load,
        data=train.data,
        steps=train.usual_steps,
        forward=forward,
        batch_loss=batch_loss,
        after_step=after_step,
        start=partial(train.start, model),
        finish=partial(train.refuse_collapse, model),
        frozen=train.frozen,
        layers=model.layers(),
        evaluate=train.evaluate,
        evaluate_at_end=train.evaluate_at_end,
        evaluate_untrained=not config.stream,
        start_competes=train.start_competes,
        val=train.val,
        test=train.test,
        best_by=train.best_by,
        higher_is_better=train.higher_is_better,
        exported=("encoder.",),
        assets=train.assets,
        next_command=next_command,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    return saved.load_into(make_encoder(saved.config, saved.assets), "encoder.")


recipe = Recipe(Settings, build, restore, moco.make_predictor, moco.portable, moco.COMMANDS)

if __name__ == "__main__":
    recipe.main()
