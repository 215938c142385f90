"""A recipe with everything that makes results depend on the hardware, and faults to order."""

import math
import os
import random
import signal
import time
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from common import Config, Recipe, Report, Task
from common.core.randomness import generator
from common.run.history import History
from common.settings.sections import ADJUSTABLE, THIS_LAUNCH


class Settings(Config):
    recipe = "toy"

    loss: Literal["tokens", "coupled"] = "tokens"
    noisy: bool = True
    """Dropout, sampled noise and BatchNorm."""
    loss_factor: float = 1.0
    is_mean: bool = False
    reduction: Literal["sum", "mean"] | None = "sum"
    global_noise: bool = False
    """`load` draws from NumPy's and Python's global generators."""
    train_size: int = 23
    val_size: int = 7
    test_size: int = 0
    overfits: bool = False
    """Validation wants the opposite of training, so the first validation is the best."""
    data_version: Annotated[int, ADJUSTABLE] = 0
    fault: Annotated[str, ADJUSTABLE, THIS_LAUNCH] = ""
    fault_steps: Annotated[tuple[int, ...], ADJUSTABLE, THIS_LAUNCH] = (5,)
    fault_rank: Annotated[int, ADJUSTABLE, THIS_LAUNCH] = 0
    fits: Annotated[int, ADJUSTABLE] = 3
    """The largest micro-batch that the `memory` fault lets through."""

    steps: int | None = 20
    batch_size: int = 11
    optimizer: str = "sgd"
    lr: float = 0.05
    momentum: float = 0.9
    weight_decay: float = 0.01
    log_every: int = 3
    eval_every: int = 10
    save_every: int = 4


class Net(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        self.noisy = noisy
        self.first = nn.Linear(4, 8, bias=False)
        self.norm = nn.BatchNorm1d(8) if noisy else nn.Identity()
        self.rare = nn.Linear(8, 8)
        self.never = nn.Linear(8, 8)
        self.last = nn.Linear(8, 3)
        self.temperature = nn.Parameter(torch.ones(()))
        self.register_buffer("queue", torch.zeros(16, 3))

    def forward(self, x, is_rare):
        hidden = torch.tanh(self.norm(self.first(x).transpose(1, 2)).transpose(1, 2))
        if self.noisy and self.training:
            hidden = F.dropout(hidden, 0.2) + 0.1 * torch.randn_like(hidden)
        if is_rare.any():
            hidden = hidden + is_rare[:, None, None] * self.rare(hidden)
        return self.last(hidden)  # (batch, tokens, 3)


def examples_at(indices, rngs=None):
    """Up to 30 tokens each; every fifth example has them all, the others one or two."""
    rows = [generator(0, "toy", index).standard_normal((30, 4)) for index in indices]
    if rngs:
        rows = [row + rng.normal(0, 0.1, row.shape) for row, rng in zip(rows, rngs, strict=True)]
    x = torch.stack([torch.from_numpy(row) for row in rows]).to(torch.get_default_dtype())
    index = torch.tensor(list(indices))
    tokens = torch.where(index % 5 == 0, 30, 1 + index % 2)
    mask = torch.arange(30) < tokens[:, None]
    return {"x": x, "y": x[..., :3].sin(), "mask": mask, "is_rare": index == 3}


def token_errors(model, batch):
    return (model(batch["x"], batch["is_rare"]) - batch["y"]).square().mean(2) * batch["mask"]


def embed(model, batch):
    return {"z": model(batch["x"], batch["is_rare"]).mean(1), "key": batch["y"].mean(1)}


def contrast(model, outputs):
    logits = outputs["z"] @ torch.cat([outputs["key"], model.queue]).T * model.temperature
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def build(config):
    model = Net(config.noisy)

    exhausted = []

    def run_out_of_memory(*_):
        if exhausted and exhausted.pop():
            raise torch.OutOfMemoryError

    def in_mid_backward(module, inputs, output):
        if output.requires_grad:
            output.register_hook(run_out_of_memory)

    def hungry_optimizer(model):
        """It fails once, when it has changed the weights already."""
        optimizer = torch.optim.SGD(model.parameters(), config.lr, config.momentum, 0, 0.01)
        optimizer.register_step_post_hook(run_out_of_memory)
        exhausted.append(bool(strikes("optimizer", config.fault_steps[0])))
        return optimizer

    if config.fault.startswith("backward:"):
        model.first.register_forward_hook(in_mid_backward)

    def strikes(place, step):
        here = int(os.environ.get("RANK", 0)) == config.fault_rank
        if not (here and config.fault.startswith(f"{place}:") and step in config.fault_steps):
            return ""
        fault = config.fault.partition(":")[2]
        if fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
        elif fault == "raise":
            raise ValueError("a bug in the recipe")
        elif fault == "hang":
            Path(config.output, "hanging").touch()
            time.sleep(300)
        return fault

    def load(examples):
        strikes("load", examples.step)
        batch = examples_at(examples.indices, examples.generators())
        if config.global_noise:
            batch["x"] += np.random.normal() + random.random()
        return batch

    def forward(model, batch, step):
        assert model.training
        fault = strikes("forward", step)
        if fault == "nan":
            batch = batch | {"x": batch["x"] * torch.nan}
        if config.loss == "coupled":
            outputs = embed(model, batch)
        else:
            errors = token_errors(model, batch)
            outputs = {
                "loss": config.loss_factor * errors.sum(),
                "root": errors.detach().sqrt().sum(),
            }
        if config.is_mean:
            outputs = {name: value / batch["mask"].sum() for name, value in outputs.items()}
        if fault == "memory" and len(batch["x"]) > config.fits:
            torch.empty(2**50, dtype=torch.uint8, device=batch["x"].device)
        if strikes("backward", step) == "memory" and len(batch["x"]) > config.fits:
            exhausted.append(True)
        if fault == "nan-gradient":
            outputs["loss"] = outputs["loss"] + (model.temperature * 0).sqrt()
        if fault == "last-bits":  # as a kernel that sums in any order
            outputs["loss"] = outputs["loss"] * (1 + 1e-6 * (time.time_ns() % 9973) / 9973)
        if fault == "unkeyed":
            outputs["loss"] = (
                outputs["loss"] + model.last.bias.sum() * (time.time_ns() % 9973) / 9973
            )
        return outputs

    def enqueue(outputs, step):
        model.queue.copy_(torch.cat([outputs["z"], model.queue])[: len(model.queue)])

    def evaluate(model, evaluator, indices):
        assert not model.training and not torch.is_grad_enabled()
        if strikes("evaluate", config.fault_steps[0]) == "nan":
            return Report({"loss": math.nan})

        def score(index):
            batch = {name: t.to(evaluator.device) for name, t in examples_at([index]).items()}
            batch["y"] *= -10 if config.overfits else 1
            errors = token_errors(model, batch).sum().item()
            return index, errors, batch["mask"].sum().item(), torch.rand(()).item()

        seen, errors, tokens, noise = zip(*evaluator.map(score, indices), strict=True)
        assert list(seen) == list(indices)
        return Report({"loss": sum(errors) / sum(tokens), "count": len(seen), "noise": sum(noise)})

    coupled = config.loss == "coupled"
    return Task(
        model=model,
        train_size=config.train_size,
        load=load,
        weight=lambda batch: batch["mask"].sum().item(),
        forward=forward,
        reduction=config.reduction,
        batch_loss=(lambda outputs, step: {"loss": contrast(model, outputs)}) if coupled else None,
        after_step=enqueue if coupled else None,
        optimizer=hungry_optimizer if config.fault.startswith("optimizer:") else None,
        name_of=lambda index: f"toy-{index}",
        evaluate=evaluate,
        val=range(100, 100 + config.val_size) or None,
        test=range(100, 100 + config.test_size) or None,
        fingerprint={"training": f"version {config.data_version}"},
    )


recipe = Recipe(Settings, build)

if __name__ == "__main__":
    History.draw = lambda history, overview: None  # which takes a fifth of a launch
    recipe.main()
