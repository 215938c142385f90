"""my_recipe: classifies images, with a torch Dataset, a random transform and its own optimizer."""

import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from common import (
    Config,
    Exported,
    Recipe,
    Task,
    dataset_task,
    file_predictor,
    load_image_folder,
    read_image,
)


class Settings(Config):
    """Train an image classifier. --data has a folder for each class; without it, digits."""

    recipe = "my_recipe"

    size: PositiveInt = 16
    """The side of an image in pixels. This text is the help of --size."""
    width: PositiveInt = 32
    """The channels of the first convolution."""
    steps: int | None = 600
    lr: float = 3e-3
    weight_decay: float = 0.05
    val_fraction: float = 0.1
    eval_every: int = 100


def make_model(width: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (
        (3, width, 1),
        (width, 2 * width, 2),
        (2 * width, 2 * width, 2),
    ):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(1, outputs), nn.SiLU()]
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pooling, nn.Linear(2 * width, classes))


def augment(image: Image.Image) -> Tensor:
    """Any transform will do, torchvision's too: its random numbers are keyed for each example."""
    turned = image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(turned)).permute(2, 0, 1) / 255
    return pixels * np.random.uniform(0.8, 1.2) + 0.02 * torch.randn_like(pixels)


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    images, labels = batch
    logits = model(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}  # means, as usual


def build(config: Settings) -> Task:
    data = load_image_folder(config, config.size)  # or any Dataset of your own
    classes = list(data.train.classes)

    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": weights},
            {"params": others, "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, config.lr, weight_decay=config.weight_decay)

    return dataset_task(
        config,
        make_model(config.width, len(classes)),
        data.train.with_transform(augment),
        loss,
        val=data.val,
        test=data.test,
        optimizer=optimizer,
        assets={"classes": classes},  # stored in model/, for `restore`
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    return saved.load_into(make_model(saved.config.width, len(saved.assets["classes"])))


def read(file: Any, saved: Exported[Settings]) -> Tensor:
    """With `describe`, this gives the recipe its predictor and the page of `lockstep serve`."""
    return read_image(file, saved.config.size)


def describe(logits: Tensor, image: Tensor, saved: Exported[Settings]) -> dict[str, Any]:
    confidence, number = logits.softmax(0).max(0)
    return {"label": saved.assets["classes"][number], "confidence": confidence, "image": image}


recipe = Recipe(Settings, build, restore, file_predictor(read, describe))

if __name__ == "__main__":
    recipe.main()
