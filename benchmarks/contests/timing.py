"""Timing several sides of one contest in turns, each turn in a process of its own."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from common import Config, Task, fit
from common.cli.catalogue import load_recipe
from common.core.devices import default_device
from common.training.task import Evaluation

T = TypeVar("T")
C = TypeVar("C", bound=Config)

Turns = dict[str, list[float]]
"""side -> what it measured in each turn."""


@dataclass(frozen=True)
class Row:
    work: str
    against: str
    ours: str
    theirs: str
    ratios: list[float]
    """One for each turn."""
    target: float | None = None
    note: str = ""

    @property
    def is_missed(self) -> bool:
        return self.target is not None and median(self.ratios) < self.target


def row(
    work: str, against: str, turns: Turns, unit: str, target: float | None = None, note: str = ""
) -> Row:
    """Lockstep's rate over that of the side `against`; for seconds, the other way round."""
    ours, theirs = turns["Lockstep"], turns[against]
    ratios = [b / a if unit == "s" else a / b for a, b in zip(ours, theirs, strict=True)]
    shown = (
        f"{m:,.0f} {unit}" if (m := median(x)) > 99 else f"{m:.3g} {unit}" for x in (ours, theirs)
    )
    return Row(work, against, next(shown), next(shown), ratios, target, note)


def alone(function: Callable[[], T]) -> T:
    """Call it in a new process and an empty folder, so that no side sees another's settings."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["common.training.fit", "datasets", "sklearn.metrics", "torch._dynamo"]
    )
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_inside, scratch, function).result()


def _inside(folder: str, function: Callable[[], T]) -> T:
    os.dup2(2, 1)  # the peers print their logs, and standard output is for the table
    torch.manual_seed(0)
    with chdir(folder):
        return function()


def in_turns(sides: Mapping[str, Callable[[], T]], repeats: int) -> Iterator[tuple[str, T]]:
    """Give each side's name and result. The order is reversed in every other turn."""
    for turn in range(repeats):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            yield name, alone(sides[name])


def interleaved(sides: Mapping[str, Callable[[], float]], repeats: int) -> Turns:
    turns: Turns = {name: [] for name in sides}
    for name, figure in in_turns(sides, repeats):
        turns[name].append(figure)
        print(f"Measured {name}: {figure:.4g}", file=sys.stderr)
    return turns


def require_same(what: str, ours: float, theirs: float) -> None:
    """A race between two different computations would say nothing."""
    tolerance = 1e-4 if default_device().type == "cpu" else 1e-2  # TF32 has ten bits
    if not abs(ours - theirs) <= tolerance * abs(theirs):
        raise SystemExit(f"The sides differ in {what}: {ours} against {theirs}.")


def now() -> float:
    """The time, once the device has done what it was given."""
    if default_device().type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


class Clock:
    """Tell it of each step. It times all that happens from one given step to another."""

    def __init__(self, warm_up: int, timed: int) -> None:
        self.first, self.steps = warm_up + 1, warm_up + timed + 1
        self.times: dict[int, float] = {}

    def begin(self, step: int) -> None:
        if step in (self.first, self.steps) and step not in self.times:
            self.times[step] = now()

    @property
    def steps_a_second(self) -> float:
        return (self.steps - self.first) / (self.times[self.steps] - self.times[self.first])


def recipe_task(name: str, *flags: object) -> tuple[Any, Task]:
    recipe, _ = load_recipe(name)
    config = recipe.parse([str(flag) for flag in flags])
    return config, recipe.build(config)


def timed_fit(config: C, task: Task, clock: Clock) -> Path:
    """The real `fit`, with its data, logging and checks, and nothing validated."""

    def forward(model: Any, batch: Any, step: int) -> Any:
        clock.begin(step)
        return task.forward(model, batch, step)

    timed = replace(task, forward=forward, evaluation=Evaluation())
    return fit(
        config.model_copy(update={"steps": clock.steps, "epochs": None}),
        lambda _: timed,
        owns_process=True,
    )
