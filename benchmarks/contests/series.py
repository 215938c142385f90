"""The time to the classifier's test accuracy on OSULeaf, against the published ResNet recipe.

That is the network of Wang, Yan and Oates (2017) as Ismail Fawaz et al. (2019) train it. Its clock
stops at the first epoch whose test accuracy is as good as Lockstep's final one, and does not run
while it is tested. Both favour it: a real run could not look at the test data.
"""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from running import data
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from common import fit
from common.core.devices import default_device
from common.core.storage import read_json
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.series.inputs import read_series
from contests.timing import Row, alone, now, recipe_task, require_same, row
from recipes.classifier import example_losses

PEER = "the published ResNet as a plain loop"
MAX_TIMES_OURS = 4


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()

        def normed(inputs: int, kernel: int) -> list[nn.Module]:
            return [nn.Conv1d(inputs, after, kernel, padding="same"), nn.BatchNorm1d(after)]

        layers = [*normed(before, 8), nn.ReLU(), *normed(after, 5), nn.ReLU(), *normed(after, 3)]
        self.branch = nn.Sequential(*layers)
        self.shortcut = nn.Sequential(*normed(before, 1)[before == after :])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x))


def file_of(split: str) -> str:
    return str(data("timeseries", "OSULeaf", f"OSULeaf_{split}.ts"))


def tensors(split: str) -> tuple[Tensor, Tensor]:
    (items,) = read_series(file_of(split), ReaderOptions(Reading())).values()
    x = torch.from_numpy(np.stack([item.values.T for item in items])).float()
    y = torch.tensor([int(next(iter(item.label))) - 1 for item in items])
    return x.to(default_device()), y.to(default_device())


def lockstep(seed: int) -> tuple[float, float]:
    """Seconds from the first step to the exported model and its test, and the accuracy."""
    flags = "--data", file_of("TRAIN"), "--test-data", file_of("TEST"), "--seed", seed
    config, task = recipe_task("classifier", *flags, "--preset", "small")
    times: list[float] = []

    def load(examples: Any) -> Any:
        times.extend([] if times else [now()])
        return task.load(examples)

    run = fit(config, lambda _: replace(task, load=load), owns_process=True)
    return now() - times[0], read_json(run / "results.json")["test/accuracy"]


def plain(seed: int, wanted: float, most_seconds: float) -> tuple[float, float]:
    """Seconds of training until the accuracy is reached or the time is up, and the best seen."""
    torch.manual_seed(seed)
    (x, y), (test_x, test_y) = tensors("TRAIN"), tensors("TEST")
    blocks = Block(1, 64), Block(64, 128), Block(128, 128)
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 6))
    optimizer = torch.optim.Adam(model.to(default_device()).parameters(), 1e-3, fused=True)
    plateaus = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 50, min_lr=1e-4)
    loader = DataLoader(TensorDataset(x, y), min(len(x) // 10, 64), shuffle=True)
    seconds = best = 0.0
    while best < wanted - 1e-6 and seconds < most_seconds:
        started, total = now(), 0.0
        model.train()
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
        plateaus.step(total)
        seconds += now() - started
        with torch.no_grad():
            guesses = torch.cat([model.eval()(part).argmax(1) for part in test_x.split(16)])
        best = max(best, (guesses == test_y).float().mean().item())
    return seconds, best


def check() -> None:
    logits, labels = torch.randn(20, 6), torch.arange(20) % 6
    ours = example_losses(logits, {"targets": F.one_hot(labels).float()}, "hard").mean()
    require_same("the loss without smoothing", ours.item(), F.cross_entropy(logits, labels).item())


def run(repeats: int) -> list[Row]:
    alone(check)
    turns: dict[str, list[float]] = {"Lockstep": [], PEER: []}
    notes = []
    for seed in range(min(repeats, 3)):
        seconds, accuracy = alone(partial(lockstep, seed))
        theirs, best = alone(partial(plain, seed, accuracy, MAX_TIMES_OURS * seconds))
        turns["Lockstep"].append(seconds)
        turns[PEER].append(theirs)
        notes.append(
            f"{accuracy:.3f}" + f" (peer cut off at {best:.3f})" * (best < accuracy - 1e-6)
        )
        print(f"Measured {seconds:.4g} against {theirs:.4g}: {notes[-1]}", file=sys.stderr)
    return [row("OSULeaf, time to accuracy", PEER, turns, "s", 3, f"Accuracy {', '.join(notes)}")]
