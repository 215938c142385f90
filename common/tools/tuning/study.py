"""A search's record in `trials.json`, from which Optuna's study is made anew for each decision."""

import math
import warnings
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from common.core.errors import UserError
from common.core.keys import key
from common.core.storage import read_json, write_json
from common.tools.tuning.space import Space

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
        self.path, self.space, self.seed = folder / "trials.json", space, seed
        assert space.metric
        self.metric, self.record = space.metric, record | {"search": identity}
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
