"""Models that DDP alone would refuse or round differently after a resume. They fill buckets."""

from typing import Annotated, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from common import Config, Recipe, Task
from common.settings.sections import ADJUSTABLE


class Settings(Config):
    recipe = "awkward"

    kind: Literal["plain", "reentrant", "layer-drop", "sparse"] = "plain"
    steps: int | None = 6
    batch_size: int = 6
    micro_batch_size: Annotated[int | None, ADJUSTABLE] = 2
    optimizer: str = "sgd"


def build(config):
    model = nn.ModuleList(nn.Linear(512, 512) for _ in range(5))
    rows = torch.randn(20, 512)
    model.append(nn.Embedding(9, 512, sparse=config.kind == "sparse"))

    def forward(model, x, step):
        x = x + model[5](x.argmax(1) % 9)
        order = (3, 0, 2, 0, 1) if step % 2 else (0, 1, 2, 4)  # not their own
        if config.kind == "layer-drop":  # each layer once at most, and at first none
            order = [number for number in range(5) if step > 1 and (step + number) % 3]
        for number in order:
            if config.kind in ("reentrant", "layer-drop"):
                x = checkpoint(model[number], x.requires_grad_(), use_reentrant=True).tanh()
            else:
                x = model[number](x).tanh()
        return {"loss": x.square().sum()}

    def load(examples):
        return rows[examples.indices]

    return Task(model=model, train_size=20, load=load, forward=forward, reduction="sum")


recipe = Recipe(Settings, build)
