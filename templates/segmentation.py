"""my_recipe: marks the pixels of a defect or an object, with a U-Net (Ronneberger et al. 2015)."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from common import (
    Config,
    Evaluator,
    Exported,
    Picture,
    Recipe,
    Report,
    Task,
    UserError,
    dataset_task,
    file_predictor,
    hold_out,
)  # fmt: skip

Pair = tuple[Tensor, Tensor]
"""An image, (3, height, width) from 0 to 1, and its mask, (1, height, width) of 0 and 1."""


class Settings(Config):
    """Train a segmenter. --data has NAME.jpg beside NAME_mask.png; without it, generated spots."""

    recipe = "my_recipe"

    height: int = Field(32, gt=0, multiple_of=8)
    width: int = Field(32, gt=0, multiple_of=8)
    """Images are resized to --height and this."""
    channels: PositiveInt = 8
    """Of the first convolution."""
    mask_suffix: str = "_mask"
    """What follows an image's name in that of its mask."""
    steps: int | None = 600
    batch_size: int = 16
    lr: float = 5e-3
    val_fraction: float = 0.2
    eval_every: int = 100


def block(before: int, after: int) -> nn.Module:
    first, second = (nn.Conv2d(size, after, 3, padding=1, bias=False) for size in (before, after))
    return nn.Sequential(first, nn.BatchNorm2d(after), nn.SiLU(), second, nn.SiLU())


class UNet(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        sizes = [channels << level for level in range(4)]
        self.down = nn.ModuleList(map(block, [3, *sizes], sizes))
        self.up = nn.ModuleList(block(3 * size, size) for size in reversed(sizes[:-1]))
        self.head = nn.Conv2d(channels, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.down[0](images - 0.5)]
        for down in self.down[1:]:
            levels.append(down(F.avg_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2.0), levels.pop()], dim=1))
        return self.head(x) - 3  # logits, which start with few pixels marked


def resized(image: Image.Image, config: Settings) -> Tensor:
    pixels = np.array(image.convert("RGB").resize((config.width, config.height)))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def read_folder(config: Settings, source: str) -> dict[Path, Pair]:
    files = {path.with_suffix(""): path for path in sorted(Path(source).rglob("*.*"))}
    pairs = {}
    for stem, path in files.items():
        if mask := files.get(stem.with_name(stem.name + config.mask_suffix)):
            marked = Image.fromarray(np.asarray(Image.open(mask).convert("L")) > 0)
            pairs[path] = resized(Image.open(path), config), resized(marked, config)[:1].round()
    if not pairs:
        raise UserError(f"No image of {source} has a mask NAME{config.mask_suffix} beside it.")
    return pairs


def generated(config: Settings, seed: int) -> Pair:
    rng = np.random.default_rng(seed)
    left, top, side = rng.uniform((0, 0, 10), (70, 70, 30))
    spot = Image.new("L", (100, 100))
    ImageDraw.Draw(spot).ellipse((left, top, left + side, top + side), 255)
    mask = resized(spot, config)[:1].round()
    return 0.7 * torch.from_numpy(rng.random((3, *mask.shape[1:]), np.float32)) + 0.2 * mask, mask


def outputs(model: nn.Module, batch: Pair) -> dict[str, Tensor]:
    """Return a row for each example, from which `dice_loss` takes the loss of the whole batch."""
    images, masks = batch
    logits = model(images)
    entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none")
    overlap, total = logits.sigmoid() * masks, logits.sigmoid() + masks
    parts = {"entropy": entropy, "overlap": overlap, "total": total}
    return {name: part.mean((1, 2, 3)) for name, part in parts.items()}


def dice_loss(rows: dict[str, Tensor]) -> Tensor:
    """Dice (Milletari et al. 2016) over the batch, which also suits images with an empty mask."""
    dice = 2 * rows["overlap"].sum() / (rows["total"].sum() + 1e-6)
    return 1 - dice + rows["entropy"].mean()


def overlay(image: Tensor, mask: Tensor) -> Tensor:
    return image.lerp(torch.tensor([1.0, 0, 0])[:, None, None], 0.6 * mask.float())


def evaluate(model: nn.Module, evaluator: Evaluator, pairs: list[Pair]) -> Report:
    marked = evaluator.map(
        lambda pair: model(pair[0][None].to(evaluator.device))[0].cpu() > 0, pairs
    )
    found, truth = torch.stack(marked), torch.stack([mask for _, mask in pairs])
    largest = truth.sum((1, 2, 3)).argsort(descending=True, stable=True)[:4]
    shown = [overlay(pairs[i][0], masks[i]) for masks in (truth, found) for i in largest]
    dice = 2 * (found * truth).sum() / (found.sum() + truth.sum()).clamp(min=1)
    return Report({"dice": dice.item()}, {"true_above_found": Picture(shown, len(largest))})


class Mirrored(list[Pair]):
    def __getitem__(self, index: Any) -> Any:
        axes = [axis for axis in (1, 2) if torch.rand(()) < 0.5]  # keyed for each example
        return tuple(part.flip(axes) for part in super().__getitem__(index))


def build(config: Settings) -> Task:
    pairs = [generated(config, seed) for seed in range(200)]
    if config.data:
        pairs = list(read_folder(config, config.data).values())
    train, val = hold_out([bool(mask.any()) for _, mask in pairs], config.val_fraction, config.seed)
    return dataset_task(
        config,
        UNet(config.channels),
        Mirrored(pairs[index] for index in train),
        outputs,
        batch_loss=dice_loss,
        evaluate=evaluate,
        val=[pairs[index] for index in val] or None,
        test=list(read_folder(config, config.test_data).values()) if config.test_data else None,
        best_by="dice",
        higher_is_better=True,
    )


def restore(saved: Exported[Settings]) -> UNet:
    return saved.load_into(UNet(saved.config.channels))


def read(file: Any, saved: Exported[Settings]) -> Tensor:
    return resized(Image.open(file), saved.config)


def describe(logits: Tensor, image: Tensor, saved: Exported[Settings]) -> dict[str, Any]:
    return {"marked_share": (logits > 0).float().mean(), "overlay": overlay(image, logits > 0)}


recipe = Recipe(Settings, build, restore, file_predictor(read, describe))

if __name__ == "__main__":
    recipe.main()
