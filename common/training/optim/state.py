"""One optimizer with its schedule and the parameters that it trains. A GAN has two."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from common.core.errors import UserError
from common.settings.config import Config
from common.training.gradients.summation import GradientSum
from common.training.optim.optimizers import learning_rate, make_optimizer
from common.training.task import Turn, Weights

ONLY_SETTINGS = "LOCKSTEP_OPTIMIZER_FROM_SETTINGS"
"""`verify` sets this variable, to put plain SGD in the place of a task's own optimizer."""


class Optimization:
    """What one turn of a step updates, and how."""

    gradients: GradientSum

    def __init__(self, config: Config, turn: Turn, weights: Weights) -> None:
        self.config, self.turn = config, turn
        self.parameters = [p for p in turn.trains.parameters() if p.requires_grad]
        self.rate_of: Callable[[int], float] | None = None
        """step -> a learning rate that overrules the schedule, as in a range test."""
        make, schedule = turn.optimizer or weights.optimizer, turn.scheduler or weights.scheduler
        if os.environ.get(ONLY_SETTINGS):
            make = schedule = None
        if make:
            self.optimizer = self._adopted(make(turn.trains))
        else:
            self.optimizer = make_optimizer(config, turn.trains, weights.layers, weights.decays)
        self._is_own = bool(make)
        self._scheduler: LRScheduler | None = None
        if schedule:
            assert config.steps is not None
            for group in self.optimizer.param_groups:
                group["lr"] = config.lr * group["lr_scale"]
            self._scheduler = schedule(self.optimizer, config.steps)
            _check_scheduler(self._scheduler)
        self._scheduled_step = 1
        self.has_stepped = False

    def _adopted(self, optimizer: Optimizer) -> Optimizer:
        """Check a task's own optimizer. Each group's rate becomes the peak of its schedule."""
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"Task.optimizer must return an optimizer, not {optimizer!r:.60}.")
        held = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        if not held <= set(self.parameters):
            raise UserError(
                "The task's optimizer holds a parameter that is not in the module that it was "
                "given. Make it a part of that module, so that checkpoints keep it."
            )
        for parameter in self.parameters:
            parameter.requires_grad_(parameter in held)
        self.parameters = [parameter for parameter in self.parameters if parameter in held]
        for group in optimizer.param_groups:
            group["lr_scale"] = float(group.get("lr") or 0) / self.config.lr
        return optimizer

    def set_rate(self, step: int) -> None:
        """Give each group the learning rate of update `step`."""
        if self._scheduler and not self.rate_of:
            with warnings.catch_warnings(action="ignore"):  # of the order of the two `step` calls
                for _ in range(self._scheduled_step, step):
                    self._scheduler.step()
            self._scheduled_step = max(step, self._scheduled_step)
            return
        rate = self.rate_of(step) if self.rate_of else learning_rate(self.config, step)
        for group in self.optimizer.param_groups:
            if group["lr_scale"] or not self._is_own:  # without one, it finds its rate by itself
                group["lr"] = rate * group["lr_scale"]

    def logged_rate(self, step: int) -> float:
        if not (self._is_own or self._scheduler):
            return learning_rate(self.config, step)
        self.set_rate(step)
        return max(float(group.get("lr") or 0) for group in self.optimizer.param_groups)

    def load(self, state: dict[str, Any]) -> None:
        """Load the optimizer's state. A scheduler is replayed instead, from its first step."""
        groups = [dict(group) for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(state)
        self.has_stepped = bool(self.optimizer.state)
        if self._scheduler:
            for loaded, first in zip(self.optimizer.param_groups, groups, strict=True):
                loaded.update({name: first[name] for name in _SCHEDULED if name in first})


_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas")


def _check_scheduler(scheduler: object) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UserError(
            "ReduceLROnPlateau is not supported: a learning rate must follow from the step alone. "
            "Use another scheduler, and --patience to end a run that has stopped improving."
        )
    if not hasattr(scheduler, "step"):
        raise UserError(f"Task.scheduler must return a scheduler, not {scheduler!r:.60}.")
