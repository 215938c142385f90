"""`--fit-minutes`: the number of steps that ends a whole schedule in a given time."""

import math
import time
from contextlib import closing
from itertools import pairwise
from statistics import fmean
from typing import Any

from common.core.console import notice
from common.core.errors import UserError
from common.distributed.processes import Processes
from common.run.checkpoint import Progress
from common.settings.config import Config
from common.settings.sections import IN_STEPS
from common.training.learner import Learner
from common.training.probes.rehearsal import ready_learner, rehearse
from common.training.task import Task
from common.training.validation import Validator

MEASURED_FRACTION, MOST_MEASURED_SECONDS = 0.05, 60.0
FEWEST_MEASURED_STEPS = 4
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
    measured = min(MEASURED_FRACTION * 60 * config.fit_minutes, MOST_MEASURED_SECONDS)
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
    with closing(rehearse(learner, config, max(config.steps, FEWEST_MEASURED_STEPS))) as results:
        for _ in results:
            ends.append(time.monotonic())
            if len(ends) >= FEWEST_MEASURED_STEPS and learner.processes.out_of_time:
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
