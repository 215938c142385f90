"""Momentum Contrast (He et al. 2020; Chen et al. 2020), fed by actor processes.

Two views of one image should lie closer to each other than to a queue of other images. A query
encoder learns that, against keys from a second encoder that follows it slowly. No label is used.
"""

from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from common import Exported, Recipe, Task, TensorDict, notice
from common.methods import moco

DEMO = dict(
    image_size=16, view_scale=1, width=24, min_crop=0.7, flip=0, warp=1, queue_size=512,
    temperature=0.2, round_size=256, steps=1000, batch_size=64, eval_every=250, val_fraction=0.2,
)  # fmt: skip
FRAMES = dict(actors=1, passes=4, flip=0, min_crop=0.7)
STREAMED = dict(round_size=512)  # the first step waits for a whole round
PRETRAINED = dict(view_scale=1, lr=1e-4, batch_size=64, log_every=10, eval_every=100)
PAPER = dict(
    backbone="resnet18", image_size=32, view_scale=1, min_crop=0.08, jitter=0.4, greyscale=0.2,
    head_width=512, head_norm=False, queue_size=4096, key_momentum=0.99, temperature=0.1,
    group_size=64, optimizer="sgd", lr=0.06, momentum=0.9, weight_decay=5e-4, warmup_steps=0,
    batch_size=512, steps=None, epochs=200, actors=4, round_size=16_384,
)  # fmt: skip
COLLAPSED = 0.05


class Settings(moco.ViewSettings):
    """Train an image encoder without labels, on images or on a simulator's frames."""

    title = "Model and loss"
    recipe = "moco"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    help_example = "--data images/ --output runs/features"
    help_settings = ("env", "backbone", "image_size")
    card_example = 'embeddings = predictor.embed(["photo.jpg"])'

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
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. By default 4,000, and more by the data and --effort."""
    batch_size: int = 128
    lr: float = 8e-3
    weight_decay: float = 0.1
    warmup_steps: int = 50
    eval_every: int = 1000

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        if self.preset != "small":
            return {}
        frames = FRAMES if self.env else {}
        streamed = STREAMED if self.stream else {}
        return frames | streamed | (PRETRAINED if self.pretrained_part else {})


def make_encoder(config: Settings, assets: Mapping[str, Any] | None = None) -> Any:
    """Return the network that is kept: uint8 (batch, side, side, 3) -> (batch, features)."""
    return moco.make_image_encoder(config, assets)


def make_model(config: Settings, encoder: Any) -> moco.MoCo:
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
    return {
        "loss": F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long)),
        "positive_first": (logits.argmax(1) == 0).to(logits.dtype).mean(),
        "spread": moco.dispersion(queries.detach()),
    }


def usual_steps(config: Settings, images: int) -> int:
    if config.pretrained_part:
        return config.steps_for(0 if config.env else images, 300, epochs=2)
    if config.env:  # whose frames have no end, and so no epochs
        return config.steps_for(0, 2000, epochs=0)
    return config.steps_for(images, 4000, epochs=20)


def build(config: Settings) -> Task:
    encoder = make_encoder(config)
    train = moco.TrainingSet(config, encoder)
    model = make_model(config, encoder)

    def forward(model: nn.Module, batch: TensorDict, step: int) -> TensorDict:
        queries, keys = model(batch["query"], batch["key"])
        return {"query": queries, "key": keys, "owner": batch["owner"]}

    def keys_in_order(outputs: TensorDict) -> Tensor:
        """Undo the shuffle that keeps a query and its key in different BatchNorm groups."""
        return outputs["key"].detach()[outputs["owner"].argsort()]

    def batch_loss(outputs: TensorDict, step: int) -> TensorDict:
        return info_nce(outputs["query"], keys_in_order(outputs), model.queue, config.temperature)

    def after_step(outputs: TensorDict, step: int) -> None:
        model.momentum_update(config.key_momentum)
        model.enqueue(keys_in_order(outputs))
        if step % config.log_every == 0 and moco.dispersion(outputs["query"]) < COLLAPSED:
            warn_of_collapse()

    @cache
    def warn_of_collapse() -> None:
        notice(
            f"Warning: the embeddings have collapsed (train/spread is below {COLLAPSED}). Check "
            "that the images differ, then lower --lr or raise --key-momentum."
        )

    next_command = "lockstep {recipe} embed {run} --data IMAGES/ --output features.npz"
    if not (config.data or config.env):
        next_command = "lockstep {recipe} --data IMAGES/  # no labels needed"

    return Task(
        model=model,
        train_size=len(train),
        load=train.load,
        data=train.data,
        steps=usual_steps(config, len(train)),
        forward=forward,
        batch_loss=batch_loss,
        after_step=after_step,
        start=lambda _: model.momentum_update(0),  # the key encoder starts as the query encoder
        layers=[*encoder.layers(), model.head],
        evaluate=partial(train.evaluate, config.temperature),
        evaluate_at_end=train.linear_probe,
        evaluate_untrained=not config.stream,
        val=train.val,
        test=train.test,
        best_by=train.best_by,
        exported=("encoder.",),
        assets=train.assets,
        next_command=next_command,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    return saved.load_into(make_encoder(saved.config, saved.assets), "encoder.")


recipe = Recipe(Settings, build, restore, moco.make_predictor, moco.portable, moco.COMMANDS)

if __name__ == "__main__":
    recipe.main()
