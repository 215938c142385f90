"""Models that DDP alone would refuse or round differently after a resume. They fill buckets."""

from typing import Annotated, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from common import Config, Recipe, Task
from common.settings.sections import ADJUSTABLE


class Settings(Config):
    recipe = "awkward"

    kind: Literal["plain", "reentrant"] = "plain"
    steps: int | None = 6
    batch_size: int = 6
    micro_batch_size: Annotated[int | None, ADJUSTABLE] = 2
    optimizer: str = "sgd"


def build(config):
    model = nn.ModuleList(nn.Linear(512, 512) for _ in range(5))
    rows = torch.randn(20, 512)

    def forward(model, x, step):
        for number in (3, 0, 2, 0, 1) if step % 2 else (0, 1, 2, 4):  # not in their own order
            if config.kind == "reentrant":
                x = checkpoint(model[number], x.requires_grad_(), use_reentrant=True).tanh()
            else:
                x = model[number](x).tanh()
        return {"loss": x.square().sum()}

    def load(examples):
        return rows[examples.indices]

    return Task(model=model, train_size=20, load=load, forward=forward, reduction="sum")


recipe = Recipe(Settings, build)
