"""The learning-rate range test (Smith 2017): raise the rate at every step until the loss turns."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.ndimage import gaussian_filter1d

from common.core.errors import LockstepError
from common.core.progress import progress
from common.core.samples import new_figure, to_png
from common.data.reading import with_reading
from common.data.splits.folds import folding
from common.distributed.processes import Processes
from common.run.script import Script
from common.settings.config import Config
from common.training.complete_settings import open_layers, with_layers
from common.training.probes.rehearsal import ready_learner, rehearse
from common.training.start import build_task, with_steps
from common.training.task import Task

C = TypeVar("C", bound=Config)

LOWEST, HIGHEST, STEPS_PER_DECADE = 1e-6, 100.0, 40
BELOW_LOWEST_LOSS = 2.0
"""Where the loss is lowest, the rate is a little too high. benchmarks/own_model.py measures it."""


@dataclass(frozen=True)
class RangeTest:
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
        smoothed, first = self.smoothed, self.losses[:STEPS_PER_DECADE]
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
        figure = new_figure(7, 4)
        axes, smoothed = figure.add_subplot(), self.smoothed
        axes.semilogx(self.rates, self.losses, ".", color="0.7", label="each step")
        axes.semilogx(self.rates, smoothed, label="smoothed")
        axes.axvline(self.suggestion, color="C1", label=f"--lr {self.suggestion:g}")
        low, high = smoothed.min(), smoothed[: smoothed.argmin() + 1].max()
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
        config = with_layers(config, processes.on_main(lambda: open_layers(config)))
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
