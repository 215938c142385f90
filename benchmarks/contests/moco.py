"""MoCo with its data, against a DataLoader of Pillow views and the same network in plain layers."""

import random
from copy import deepcopy
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from common.core.devices import default_device
from common.run.history import read_history
from contests.engine import endless
from contests.timing import (
    Clock,
    Row,
    alone,
    interleaved,
    recipe_task,
    require_same,
    row,
    timed_fit,
)

BATCH, GROUP, IMAGES, QUEUE, TEMPERATURE = 128, 32, 512, 1024, 0.1


def clock(size: int) -> Clock:
    """Whole rounds of four steps, so that the time holds the making of every view that is used."""
    rounds = 100 if default_device().type != "cpu" else 10 if size < 64 else 3
    return Clock(4, 4 * rounds)


def generated_images(size: int) -> list[Image.Image]:
    coarse = np.random.default_rng(0).integers(0, 256, (IMAGES, 8, 8, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((size, size)) for pixels in coarse]


def moco_task(size: int, *flags: object) -> tuple[Any, Any]:
    Path("images").mkdir()
    for number, image in enumerate(generated_images(size)):
        image.save(f"images/{number}.bmp")
    own = "--data images --val-fraction 0 --view-scale 1 --round-size".split()  # noqa: SIM905
    return recipe_task("moco", *own, IMAGES, "--image-size", size, *flags)


class Pairs(Dataset[tuple[Tensor, Tensor]]):
    """The recipe's augmentation, one image at a time. The images are decoded already."""

    def __init__(self, size: int) -> None:
        self.size, self.images = size, generated_images(size)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.view(self.images[index]), self.view(self.images[index])

    def view(self, image: Image.Image) -> Tensor:
        size, area, aspect = self.size, random.uniform(0.35, 1), (4 / 3) ** random.uniform(-1, 1)
        width, height = (size * min(1, (area * a) ** 0.5) for a in (aspect, 1 / aspect))
        left, top = random.uniform(0, size - width), random.uniform(0, size - height)
        box = left, top, min(size, left + width), min(size, top + height)
        image = image.resize((size, size), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if random.random() < 0.8:
            for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = change(image).enhance(random.uniform(0.75, 1.25))
            hue, *others = image.convert("HSV").split()
            hue = Image.fromarray(np.asarray(hue) + np.uint8(random.randint(-16, 16) % 256))
            image = Image.merge("HSV", [hue, *others]).convert("RGB")
        if random.random() < 0.1:
            image = image.convert("L").convert("RGB")
        return standardised(torch.from_numpy(np.array(image)))


def standardised(pixels: Tensor) -> Tensor:
    return (pixels.movedim(-1, -3).contiguous() / 255 - 0.5) / 0.25


class Encoder(nn.Module):
    """Its parameters come in the order of the recipe's encoder and head."""

    def __init__(self, size: int) -> None:
        super().__init__()
        widths = [3, *[32] * ((size // 24).bit_length() - 1), 32, 64, 128]
        self.stages = nn.Sequential()
        for before, after in pairwise(widths):
            self.stages.append(nn.Conv2d(before, after, 3, padding=1, bias=False))
            self.stages.extend([nn.SiLU(), nn.AvgPool2d(2), nn.BatchNorm2d(after), nn.SiLU()])
        self.branch = nn.Sequential(
            *(nn.Conv2d(128, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.SiLU()),
            *(nn.Conv2d(64, 128, 1, bias=False), nn.BatchNorm2d(128)),
        )
        self.head = nn.Sequential(
            nn.BatchNorm1d(128, affine=False), nn.Linear(128, 256), nn.SiLU(), nn.Linear(256, 128)
        )

    def forward(self, views: Tensor) -> Tensor:
        """BatchNorm sees one group at a time, as it saw one GPU's share in the paper."""
        maps = (self.stages(group) for group in views.split(GROUP))
        return F.normalize(torch.cat([self.head((x + self.branch(x)).mean((2, 3))) for x in maps]))


def plain_loss(
    query: Encoder, key: Encoder, queue: Tensor, first: Tensor, second: Tensor, order: Tensor
) -> tuple[Tensor, Tensor]:
    queries = query(first)
    with torch.no_grad():
        keys = key(second[order])[order.argsort()]
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1)
    return F.cross_entropy(logits / TEMPERATURE, torch.zeros_like(order)), keys


def plain(size: int) -> float:
    device, timer = default_device(), clock(size)
    query = Encoder(size).to(device)
    key, queue = deepcopy(query), F.normalize(torch.randn(QUEUE, 128, device=device))
    optimizer = torch.optim.AdamW(query.parameters(), 8e-3, weight_decay=0.1, fused=True)
    loader = DataLoader(Pairs(size), BATCH, shuffle=True)
    for step, (first, second) in zip(range(1, timer.steps + 1), endless(loader), strict=False):
        timer.begin(step)
        order = torch.randperm(BATCH, device=device)
        loss, keys = plain_loss(query, key, queue, first.to(device), second.to(device), order)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for follower, leader in zip(key.parameters(), query.parameters(), strict=True):
                follower.lerp_(leader, 0.01)
        queue = torch.cat([queue[BATCH:], keys])
    return BATCH * timer.steps_a_second


def lockstep(size: int) -> float:
    timed_fit(*moco_task(size), timer := clock(size))
    return BATCH * timer.steps_a_second


def data_wait(size: int) -> float:
    timer = clock(size)
    run = timed_fit(*moco_task(size, "--log-every", timer.steps - 5), timer)
    return read_history(run / "metrics.jsonl")[-1]["train/data_wait"]


def check(size: int) -> None:
    _, task = moco_task(size)
    ours, theirs = task.model, Encoder(size)
    weights = [*ours.encoder.parameters(), *ours.head.parameters()]
    weights[0] = (weights[0] @ ours.encoder.stages[0][0].whitening).view(-1, 3, 3, 3)
    for own, other in zip(weights, theirs.parameters(), strict=True):
        other.data.copy_(own)
    ours.key.load_state_dict(nn.Sequential(ours.encoder, ours.head).state_dict())
    first, second = torch.from_numpy(np.array(generated_images(size)[: 2 * BATCH])).chunk(2)
    order = torch.randperm(BATCH)
    outputs = task.forward(ours, {"query": first, "key": second[order], "key_index": order}, 1)
    views = standardised(first), standardised(second)
    their_loss, _ = plain_loss(theirs, theirs, ours.queue, *views, order)
    require_same(
        "MoCo's loss", task.objective.batch_loss(outputs, 1)["loss"].item(), their_loss.item()
    )


def run(repeats: int) -> list[Row]:
    rows = []
    for size in (32, 96):
        alone(partial(check, size))
        sides = {"Lockstep": partial(lockstep, size), "the plain loop": partial(plain, size)}
        turns = interleaved(sides, repeats)
        rows.append(row(f"MoCo, {size} pixels", "the plain loop", turns, "images/s", 1.7))
    return rows
