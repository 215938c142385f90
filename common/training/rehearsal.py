"""Steps on a model that is then thrown away: to find a learning rate, or a run's length."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from scipy.ndimage import gaussian_filter1d

from common.core.console import notice
from common.core.errors import LockstepError, UserError
from common.core.evaluation import Evaluator, evaluating
from common.core.progress import progress
from common.core.samples import new_figure, to_png
from common.data.reading import with_reading
from common.data.splits.holding_out import folding
from common.distributed.processes import OutOfMemory, Processes
from common.run.checkpoint import Progress
from common.run.script import Script
from common.settings.config import Config
from common.settings.sections import IN_STEPS
from common.training.complete_settings import open_layers, with_layers
from common.training.learner import Learner, load_weights
from common.training.loader import LocalBatches, load
from common.training.micro_batch import first_micro_batch_size, with_micro_batch_size
from common.training.recovery import halve_micro_batch
from common.training.start import build_task, first_weights, solve_start, with_steps
from common.training.step import StepResult, Turns
from common.training.task import Task
from common.training.validation import Validator

# Steps that are taken only to learn something, on a model that is then thrown away.


def ready_learner(config: Config, task: Task, processes: Processes) -> Learner:
    """Return a learner as a new run has it before its first step, with its caches filled."""
    omitted = load_weights(task, processes.on_main(lambda: first_weights(task, config.init_from)))
    solve_start(task, config, processes, omitted)
    learner = Learner(with_micro_batch_size(config, None), task, processes, omitted)
    if task.data.prepare:
        with evaluating(task.model):
            task.data.prepare(Evaluator(processes.device, config.seed, processes))
    return learner


def rehearse(learner: Learner, config: Config, steps: int) -> Generator[StepResult, None, None]:
    """Take the first steps of a run, and write nothing. Close the iterator to stop early."""
    processes = learner.processes
    turns = Turns(learner)
    progress = Progress(first_micro_batch_size(config, processes.count, None, learner.task.model))
    while progress.step < steps:
        batches = LocalBatches(learner.task, learner.config, progress.micro_batch_size, processes)
        with closing(load(batches, range(progress.step + 1, steps + 1))) as stream:
            try:
                for local_batch in stream:
                    yield turns.take(local_batch)
                    progress.step = local_batch.step
            except OutOfMemory as error:
                halve_micro_batch(learner, progress, error)


# The learning-rate range test (Smith 2017): raise the rate at every step until the loss turns.

C = TypeVar("C", bound=Config)

LOWEST = 1e-6
HIGHEST = 100.0
STEPS_PER_DECADE = 40
BELOW_LOWEST_LOSS = 2.0
"""Where the loss is lowest, the rate is a little too high. benchmarks/own_model.py measures it."""


@dataclass(frozen=True)
class RangeTest:
    """The result of a learning-rate range test."""

    rates: np.ndarray
    losses: np.ndarray

    @property
    def smoothed(self) -> np.ndarray:
        capped = self.losses.clip(max=_ceiling(self.losses))  # so one explosion spoils no others
        return gaussian_filter1d(capped, STEPS_PER_DECADE / 8, mode="nearest")

    @property
    def bottom(self) -> int:
        """The lowest step of the first valley, which ends where a quarter of the fall is lost.

        A model may settle again at far higher rates, which no whole run could use.
        """
        smoothed = self.smoothed
        first = self.losses[:STEPS_PER_DECADE]
        lowest = np.minimum.accumulate(smoothed)
        fall = first.mean() - lowest
        has_ended = (fall > first.std()) & (smoothed - lowest > fall / 4)
        return int(smoothed[: has_ended.argmax() if has_ended.any() else None].argmin())

    @property
    def suggestion(self) -> float:
        return float(f"{self.rates[self.bottom] / BELOW_LOWEST_LOSS:.2g}")

    @property
    def has_valley(self) -> bool:
        """Whether the loss falls by more than the batches' noise, and rises again."""
        first = self.losses[:STEPS_PER_DECADE]
        has_fallen = self.smoothed[self.bottom] < first.mean() - first.std()
        return bool(has_fallen and self.rates[self.bottom] < HIGHEST / 2)

    def draw(self) -> bytes:
        """Draw the loss against the learning rate."""
        figure = new_figure(7, 4)
        axes = figure.add_subplot()
        smoothed = self.smoothed
        axes.semilogx(self.rates, self.losses, ".", color="0.7", label="each step")
        axes.semilogx(self.rates, smoothed, label="smoothed")
        axes.axvline(self.suggestion, color="C1", label=f"--lr {self.suggestion:g}")
        low = smoothed.min()
        high = smoothed[: smoothed.argmin() + 1].max()
        margin = 0.3 * (high - low) or 1.0
        axes.set(xlabel="learning rate", ylabel="loss", ylim=(low - margin, high + margin))
        axes.grid(alpha=0.3)
        axes.legend()
        return to_png(figure)


def range_test(config: C, build: Callable[[C], Task]) -> RangeTest:
    """Run the test from a new run's first weights. Every process calls this."""
    processes = Processes(config)
    with closing(processes.watchdog):
        config = with_reading(config, Script.of(type(config), build).program)
        config = with_layers(config, open_layers(config, None, processes))
        with folding(config):
            task = build_task(config, build, processes)
        config = with_steps(config, task)
        learner = ready_learner(config, task, processes)
        count = round(STEPS_PER_DECADE * math.log10(HIGHEST / LOWEST))
        rates = np.geomspace(LOWEST, HIGHEST, count)
        for optimization in learner.optimizations:
            optimization.rate_of = lambda step: float(rates[step - 1])
        losses: list[float] = []
        with (
            closing(rehearse(learner, config, count)) as results,
            progress("Raising the rate", count, transient=True) as show,
        ):
            for result in results:
                if not math.isfinite(result.losses["loss"]):
                    break
                losses.append(result.losses["loss"])
                show(len(losses), f"lr {rates[len(losses) - 1]:.1e}")
                if _has_diverged(losses):
                    break
    if len(losses) < STEPS_PER_DECADE:
        raise LockstepError(
            "The loss is not finite even at a tiny learning rate. Look at the data with `inspect`."
        )
    return RangeTest(rates[: len(losses)], np.array(losses))


def _has_diverged(losses: list[float]) -> bool:
    latest = losses[STEPS_PER_DECADE:][-5:]
    return len(latest) == 5 and bool(np.median(latest) > _ceiling(np.array(losses)))


def _ceiling(losses: np.ndarray) -> float:
    """Return a loss far above those at the start, which show the batches' noise."""
    first = losses[:STEPS_PER_DECADE]
    return float(first.mean() + max(abs(first.mean()), 4 * first.std()))


# `--fit-minutes`: the number of steps that ends a whole schedule in a given time.

MEASURED_FRACTION = 0.05
MAX_MEASURED_SECONDS = 60.0
MIN_MEASURED_STEPS = 4
CLOSING_SECONDS = 2.0
"""About what a second `build`, the export and the pictures of a small model take."""


def fitted_settings(
    config: Config, task: Task, processes: Processes, deadline: float
) -> dict[str, Any]:
    """Time some steps and a validation of a task that is then of no more use.

    Return `steps`, and the places of the schedule in proportion if the run has become shorter.
    """
    assert config.fit_minutes and config.steps
    learner = ready_learner(config, task, processes)
    measured = min(MEASURED_FRACTION * 60 * config.fit_minutes, MAX_MEASURED_SECONDS)
    step_seconds = _step_seconds(learner, config, measured)
    started = time.monotonic()
    if task.evaluation.val is not None:
        Validator(learner, Progress(1)).validate()
    evaluation_seconds = time.monotonic() - started

    def count_steps() -> int:
        evaluations = 1 + (task.evaluation.test is not None) + task.evaluation.evaluate_untrained
        left = deadline - time.monotonic() - CLOSING_SECONDS
        left -= evaluations * evaluation_seconds
        return math.floor(left / (step_seconds + evaluation_seconds / config.eval_every))

    if (steps := processes.on_main(count_steps)) < 1:
        raise UserError(
            f"--fit-minutes {config.fit_minutes:g} leaves no time for a step after the start. "
            "Give more, or try again: the data is now in the cache."
        )
    notice(f"A step takes {step_seconds:.3g} s, so {steps:,} fit into {config.fit_minutes:g} min.")
    return {"steps": steps, "epochs": None, **_shrunk_places(config, steps / config.steps)}


def _step_seconds(learner: Learner, config: Config, seconds: float) -> float:
    """Return the mean time of a step. The first quarter, which fills caches, does not count."""
    assert config.steps
    ends: list[float] = []
    with closing(rehearse(learner, config, max(config.steps, MIN_MEASURED_STEPS))) as results:
        for _ in results:
            ends.append(time.monotonic())
            if len(ends) >= MIN_MEASURED_STEPS and learner.processes.out_of_time:
                break
            learner.processes.wants_pause = ends[-1] - ends[0] > seconds
    learner.processes.wants_pause = False
    return fmean(after - before for before, after in pairwise(ends[len(ends) // 4 :]))


def _shrunk_places(config: Config, ratio: float) -> dict[str, Any]:
    places: dict[str, Any] = {}
    for name in config.marked(IN_STEPS) if ratio < 1 else ():
        value = getattr(config, name)
        if isinstance(value, tuple):
            places[name] = [math.ceil(place * ratio) for place in value]
        else:
            places[name] = math.ceil(value * ratio)
    return places
