"""A search's trials: their record in `trials.json`, and running one as an ordinary run."""

import errno
import math
import os
import shutil
import signal
import subprocess
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from common.core.errors import LockstepError, Stopped, UserError, first_few
from common.core.keys import key
from common.core.storage import read_json, write_json, writing
from common.run.history import read_history
from common.run.reports.summary import is_held, read_summary
from common.tools.tuning.space import Space

# A search's record in `trials.json`, from which Optuna's study is made anew for each decision.

RANDOM_TRIALS = 5
"""So many trials are drawn at random, before earlier results guide the choice."""
FINISHED_BEFORE_PRUNING = 3

STATES = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


@dataclass
class Trial:
    """One run of a hyperparameter search."""

    number: int
    settings: dict[str, Any]
    """What was drawn. The first trial draws nothing, and has the defaults."""
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    value: float | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)
    """The metric at each validation."""

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"


class Study:
    """The trials of the search in a folder."""

    def __init__(
        self,
        folder: Path,
        space: Space,
        seed: int,
        identity: dict[str, Any],
        record: dict[str, Any],
    ) -> None:
        """`identity` holds all that must stay the same. `record` is the rest of trials.json."""
        self.path = folder / "trials.json"
        self.space = space
        self.seed = seed
        assert space.metric
        self.metric = space.metric
        self.record = record | {"search": identity}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        was = record.get("search", identity)
        if changed := [name for name in identity | was if was.get(name) != identity.get(name)]:
            raise UserError(
                f"{folder} holds another search: its {changed[0]} was {was.get(changed[0])}, "
                f"and is now {identity.get(changed[0])}. Keep it, or give another --output."
            )
        stored = read_json(self.path)["trials"] if self.path.exists() else []
        self.trials = [Trial(**trial) for trial in stored]

    def save(self) -> None:
        """Write the search's record."""
        write_json(self.path, self.record | {"trials": list(map(asdict, self.trials))})

    def next_trial(self, wanted: int) -> Trial | None:
        """Return the trial that was cut off, or a new one, or None once there are enough."""
        if self.trials and self.trials[-1].state == "running":
            return self.trials[-1]
        if len(self.trials) >= wanted or (settings := self._draw()) is None:
            return None
        self.trials.append(Trial(len(self.trials), settings))
        self.save()
        return self.trials[-1]

    def is_hopeless(self, trial: Trial) -> bool:
        """Whether its best so far is worse than the median of the finished trials at that step."""
        pruner = optuna.pruners.MedianPruner(FINISHED_BEFORE_PRUNING)
        return pruner.prune(self._study(), self._frozen(trial))

    def ranked(self) -> list[Trial]:
        """Return the finished trials, the best first."""
        finished = [trial for trial in self.trials if trial.state == "finished"]
        return sorted(finished, key=lambda trial: trial.value or 0, reverse=self.space.maximise)

    def _draw(self) -> dict[str, Any] | None:
        searched: dict[str, Any] = self.space.searched
        if not self.trials:
            return {}
        if self.space.method != "grid":
            return self._study().ask(searched).params
        choices = product(*(distribution.choices for distribution in searched.values()))
        grid = [dict(zip(searched, values, strict=True)) for values in choices]
        drawn = sum(bool(trial.settings) for trial in self.trials)
        return grid[drawn] if drawn < len(grid) else None

    def _study(self) -> optuna.Study:
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS
            if self.space.method == "bayes"
            else len(self.trials) + 1,
            seed=key(self.seed, "trial", len(self.trials)) % 2**32,
        )
        direction: Any = "maximize" if self.space.maximise else "minimize"
        study = optuna.create_study(sampler=sampler, direction=direction)
        study.add_trials(self._frozen(trial) for trial in self.trials if trial.state != "running")
        return study

    def _frozen(self, trial: Trial) -> FrozenTrial:
        """A failed trial counts as the worst, so that its surroundings are not tried again."""
        has_failed = trial.state == "failed"
        worst = -math.inf if self.space.maximise else math.inf
        with warnings.catch_warnings(action="ignore"):
            return optuna.trial.create_trial(
                state=TrialState.PRUNED if has_failed else STATES[trial.state],
                value=trial.value if trial.state == "finished" else None,
                params=trial.settings,
                distributions={name: self.space.searched[name] for name in trial.settings},
                intermediate_values={0: worst} if has_failed else dict(trial.curve),
            )


# Running one trial as an ordinary run, and stopping it if it is going nowhere.

POLL_SECONDS = 0.2
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
LEAST_FREE_BYTES = 1 << 20
SAFE_SHARE, LAST_SHARE = 0.2, 0.8
"""A trial is pruned only between these shares of its steps."""


def run_trial(study: Study, trial: Trial, command: Sequence[str], run: Path) -> None:
    """Train until the trial is finished, pruned or has failed, and note that in `trial`."""
    while is_held(run):  # by the trial of a search that was killed
        time.sleep(POLL_SECONDS)
    log = run.with_suffix(".log")
    with writing(log), log.open("a") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        is_pruned = _watch(study, trial, process, run)
    finally:
        if process.poll() is None:
            process.terminate()  # at which it saves
            process.wait()

    metric = study.metric
    if (run / "results.json").is_file():
        _follow(trial, run, metric)
        results = read_json(run / "results.json")
        if metric not in results:
            known = first_few([name for name in results if name.startswith("val/")], 10)
            raise UserError(f"The trials give no {metric}, only {known}. Name one in the space.")
        trial.value = results[metric]
        trial.state = "failed" if trial.value is None else "finished"
    elif is_pruned:
        trial.state = "pruned"
        trial.value = trial.curve[-1][1]
    elif (number := process.returncode - 128) in (signal.SIGINT, signal.SIGTERM):
        raise Stopped(number, reached_launcher=True)  # the trial is saved, and not at fault
    elif _had_no_room(log):
        raise LockstepError(
            f"{trial.name} could not write to the disk: {last_error(run)} It is not at fault, and "
            "does not count. Make room, and the same command takes it up again."
        )
    else:
        trial.state = "failed"


def _had_no_room(log: Path) -> bool:
    """Whether a full disk ended a trial. It may have been too full for the message."""
    text = last_error(log.with_suffix(""))
    is_named = any(os.strerror(number) in text for number in NO_ROOM)
    return is_named or shutil.disk_usage(log).free < LEAST_FREE_BYTES


def last_error(run: Path) -> str:
    """Return the line of a failed trial's log that says why."""
    lines = run.with_suffix(".log").read_text(errors="replace").strip().splitlines()
    return next((line for line in reversed(lines) if "Error" in line), "it was killed")


def _watch(study: Study, trial: Trial, process: "subprocess.Popen[bytes]", run: Path) -> bool:
    """Wait for the process, and return True as soon as it should be pruned."""
    size = 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
            return False
        with suppress(FileNotFoundError, UserError):  # the run is only beginning
            before = size
            size = (run / "metrics.jsonl").stat().st_size
            if size != before and _follow(trial, run, study.metric):
                share = trial.curve[-1][0] / read_summary(run).settings["steps"]
                if SAFE_SHARE <= share <= LAST_SHARE and study.is_hopeless(trial):
                    return True


def _follow(trial: Trial, run: Path, metric: str) -> bool:
    """Bring the trial's curve up to date, and return whether it has grown."""
    rows = read_history(run / "metrics.jsonl")
    known = len(trial.curve)
    trial.curve = [(row["step"], row[metric]) for row in rows if row.get(metric) is not None]
    return len(trial.curve) > known
