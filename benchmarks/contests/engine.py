"""The engine's own cost: steps of a tiny MLP, with a row to offline W&B every 50."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from common import Config, Task
from common.core.devices import default_device
from contests.timing import Clock, Row, alone, interleaved, require_same, row, timed_fit

BATCH, BATCHES, LOG_EVERY, RATE = 32, 128, 50, 1e-3

Side = Callable[[nn.Module, Tensor, Tensor, Clock], None]
"""Trains the model on batches in the data's order, so that all sides end with the same weights."""


def lockstep(model: nn.Module, x: Tensor, y: Tensor, clock: Clock) -> None:
    task = Task(
        model=model,
        train_size=len(x),
        batches=lambda step: range((step - 1) % BATCHES * BATCH, len(x))[:BATCH],
        load=lambda examples: (x[rows := torch.tensor(examples.indices)], y[rows]),
        forward=lambda model, batch, _: {
            "loss": F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
        },
    )
    settings = Config(lr=RATE, schedule="constant", log_every=LOG_EVERY, save_every=10**9)
    timed_fit(settings, task, clock)


def bare(model: nn.Module, x: Tensor, y: Tensor, clock: Clock) -> None:
    """The least that a step can cost: no loader, no log, no check."""
    model, x, y = model.to(default_device()), x.to(default_device()), y.to(default_device())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    for step in range(clock.steps):
        clock.begin(step + 1)
        rows = slice(step % BATCHES * BATCH, (step % BATCHES + 1) * BATCH)
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def accelerate(model: nn.Module, x: Tensor, y: Tensor, clock: Clock) -> None:
    accelerator = Accelerator(log_with="wandb")
    accelerator.init_trackers("benchmark")
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    loader = DataLoader(TensorDataset(x, y), BATCH)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for step, (inputs, labels) in zip(range(1, clock.steps + 1), endless(loader), strict=False):
        clock.begin(step)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        accelerator.backward(loss)
        optimizer.step()
        if step % LOG_EVERY == 0:
            accelerator.log({"loss": loss.item()}, step=step)
    accelerator.end_training()


def trainer(model: nn.Module, x: Tensor, y: Tensor, clock: Clock) -> None:
    from transformers import Trainer, TrainingArguments

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.step = model, 0

        def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
            self.step += 1
            clock.begin(self.step)
            return {"loss": F.cross_entropy(self.model(inputs), labels)}

    arguments = TrainingArguments(
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        max_steps=clock.steps,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=LOG_EVERY,
        report_to="wandb",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=default_device().type == "cpu",
    )
    rows: Any = [{"inputs": a, "labels": b} for a, b in zip(x, y, strict=True)]
    Trainer(WithLoss(), arguments, train_dataset=rows).train()


def lightning(model: nn.Module, x: Tensor, y: Tensor, clock: Clock) -> None:
    from lightning.pytorch import LightningModule, Trainer, loggers

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor], index: int) -> Tensor:
            clock.begin(self.global_step + 1)
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), RATE, weight_decay=0, fused=True)

    Trainer(
        accelerator=default_device().type,
        devices=1,
        max_steps=clock.steps,
        logger=loggers.WandbLogger(),
        log_every_n_steps=LOG_EVERY,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), DataLoader(TensorDataset(x, y), BATCH))


def endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def train(side: Side, steps: int) -> tuple[float, float]:
    """Steps a second, and the loss over all the data afterwards."""
    os.environ.update(WANDB_MODE="offline", WANDB_DIR=str(Path.cwd()))
    x = torch.randn(BATCHES * BATCH, 16)
    y = (x @ torch.randn(16, 4)).argmax(1)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    side(model, x, y, clock := Clock(steps // 10, steps))
    return clock.steps_a_second, F.cross_entropy(model.cpu()(x), y).item()


def rate(side: Side, steps: int, loss: float) -> float:
    steps_a_second, own = train(side, steps)
    require_same(f"the final loss of {side.__name__}", own, loss)
    return steps_a_second


def run(repeats: int, steps: int = 2000) -> list[Row]:
    peers: dict[str, tuple[Side, float | None]] = {
        "a plain Accelerate loop": (accelerate, 1),
        "Hugging Face Trainer": (trainer, 1),
        "Lightning": (lightning, 1.5),
        "a bare loop": (bare, None),
    }
    _, loss = alone(partial(train, bare, steps))
    sides = {"Lockstep": lockstep} | {name: side for name, (side, _) in peers.items()}
    turns = interleaved({n: partial(rate, s, steps, loss) for n, s in sides.items()}, repeats)
    return [row("Tiny MLP", name, turns, "steps/s", target) for name, (_, target) in peers.items()]
