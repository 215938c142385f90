"""Optimizers, with their schedules, their state and the moving average of the weights."""

import inspect
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from common.core.batches import shard
from common.core.console import flag, notice
from common.core.errors import UserError, suggest
from common.settings.config import Config
from common.training.gradients import GradientSum
from common.training.task import Turn, Weights

# Muon for a model's hidden matrices, and AdamW for all else (Jordan et al. 2024).


def suits_muon(model: nn.Module) -> set[Tensor]:
    """Return the parameters with two axes that are no embedding tables."""
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    return {p for p in model.parameters() if p.ndim == 2 and p not in tables}


class MuonWithAdamW(Optimizer):
    """Muon's update is scaled to the size of AdamW's (Liu et al. 2025), so one rate serves both."""

    def __init__(
        self,
        groups: Sequence[Mapping[str, Any]],
        matrices: Collection[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float,
        betas: tuple[float, float] | None,
    ) -> None:
        def part(is_muon: bool) -> list[dict[str, Any]]:
            part_groups = (
                {**group, "params": [p for p in group["params"] if (p in matrices) == is_muon]}
                for group in groups
            )
            return [group for group in part_groups if group["params"]]

        self._parts: list[Optimizer] = [
            torch.optim.AdamW(
                part(False), lr, betas or (0.9, 0.999), 1e-8, weight_decay, fused=True
            )
        ]
        if part(True):
            self._parts.append(
                torch.optim.Muon(
                    part(True), lr, weight_decay, momentum or 0.95, adjust_lr_fn="match_rms_adamw"
                )
            )
        self._counts = [len(optimizer.param_groups) for optimizer in self._parts]
        super().__init__([group for part in self._parts for group in part.param_groups], {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Have each part update its own groups, with the state that this optimizer keeps."""
        groups = iter(self.param_groups)
        for optimizer, count in zip(self._parts, self._counts, strict=True):
            optimizer.state = self.state
            optimizer.param_groups = [next(groups) for _ in range(count)]
            optimizer.step()


# The optimizer, its learning rate as a function of the step, and the moving average of weights.

UNUSABLE = {"lbfgs": "it repeats the forward pass", "sparseadam": "it needs sparse gradients"}
STRETCHED = ("cosine", "linear", "wsd")
"""The schedules that follow the run's length."""


def learning_rate(config: Config, step: int) -> float:
    """Return the rate of update `step`, counted from 1."""
    assert config.steps is not None
    done = step - 1
    if done < config.warmup_steps:
        return config.warmup_lr + (config.lr - config.warmup_lr) * done / config.warmup_steps
    floor = min(config.min_lr, config.lr)
    if config.schedule in STRETCHED:
        share = (done - config.warmup_steps) / (config.steps - config.warmup_steps)
        if config.schedule == "cosine":
            return floor + (config.lr - floor) * (1 + math.cos(math.pi * share)) / 2
        decaying = config.decay_fraction if config.schedule == "wsd" else 1.0
        return floor + (config.lr - floor) * min(1.0, (1 - share) / decaying)
    drops = {
        "constant": 0,
        "step": done // config.decay_every,
        "multistep": sum(done >= milestone for milestone in config.milestones),
    }
    return max(floor, config.lr * config.decay_rate ** drops[config.schedule])


def optimizer_class(name: str) -> type[Optimizer]:
    """Return the class in torch.optim that `--optimizer` names."""
    known = {
        title.lower(): kind
        for title, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
    }
    if name.lower() in UNUSABLE:
        raise UserError(f"--optimizer cannot be {name}: {UNUSABLE[name.lower()]}. Try adamw.")
    if name.lower() not in known:
        hint = suggest(name.lower(), known) or f" Choose from {', '.join(sorted(known))}."
        raise UserError(f"--optimizer cannot be {name}: torch.optim has none so named.{hint}")
    return known[name.lower()]


def make_optimizer(
    config: Config,
    model: nn.Module,
    layers: Sequence[nn.Module],
    decays: Callable[[nn.Parameter], bool] | None = None,
) -> Optimizer:
    """Make the optimizer. The step multiplies the scheduled rate by each group's `lr_scale`."""
    layers = layers or list(model.children())
    count = config.layer_groups or len(layers)
    tiers = [shard(len(layers), count, number) for number in range(count)]
    depths = [tier[len(tier) // 2] for tier in tiers for _ in tier]
    scales = {
        parameter: config.layer_decay**depth
        for depth, layer in zip(depths, reversed(layers), strict=True)
        for parameter in layer.parameters()
    }
    members: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            is_spared = bool(decays and not decays(parameter))
            members.setdefault((scales.get(parameter, 1.0), is_spared), []).append(parameter)
    groups = [
        {"params": parameters, "lr_scale": scale, **({"weight_decay": 0.0} if is_spared else {})}
        for (scale, is_spared), parameters in members.items()
    ]

    kind = optimizer_class(config.optimizer)
    trained = [parameter for group in members.values() for parameter in group]
    if kind.__name__ == "Muon" and any(parameter.ndim != 2 for parameter in trained):
        rates = config.lr, config.weight_decay, config.momentum, config.betas
        return MuonWithAdamW(groups, suits_muon(model), *rates)
    accepted = inspect.signature(kind).parameters
    options: dict[str, Any] = {"lr": config.lr}
    for name in ("betas", "momentum", "amsgrad", "weight_decay"):
        value = getattr(config, name)
        if name in accepted and value is not None:
            options[name] = value
        elif value:
            notice(f"{kind.__name__} has no use for {flag(name)}, so it is ignored.")
    if issubclass(kind, torch.optim.Adam):
        options["fused"] = True
    try:
        return kind(groups, **options)
    except ValueError as error:
        raise UserError(
            f"--optimizer {config.optimizer} cannot train this model: {error}"
        ) from None


class MovingAverage:
    """An exponential moving average of a model's weights and running statistics."""

    def __init__(self, model: nn.Module, decay: float, omitted: Collection[str] = ()) -> None:
        self.decay = decay
        self.model = model
        self.omitted = omitted
        self.values = {name: tensor.clone() for name, tensor in self._live().items()}

    def _live(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict().items()
        return {n: t for n, t in tensors if t.is_floating_point() and n not in self.omitted}

    def update(self, step: int) -> None:
        """Move the average towards the weights."""
        # Early on this is the plain mean of all steps, so the initial weights leave no trace.
        rate = max(1 - self.decay, 1 / step)
        torch._foreach_lerp_(list(self.values.values()), list(self._live().values()), rate)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a while."""
        live = {name: tensor.clone() for name, tensor in self._live().items()}
        self.model.load_state_dict(self.values, strict=False)
        try:
            yield
        finally:
            self.model.load_state_dict(live, strict=False)


# One optimizer with its schedule and the parameters that it trains. A GAN has two.

ONLY_SETTINGS = "LOCKSTEP_OPTIMIZER_FROM_SETTINGS"
"""`verify` sets this variable, to put plain SGD in the place of a task's own optimizer."""


class Optimization:
    """What one turn of a step updates, and how."""

    gradients: GradientSum

    def __init__(self, config: Config, turn: Turn, weights: Weights) -> None:
        self.config = config
        self.turn = turn
        self.parameters = [p for p in turn.trains.parameters() if p.requires_grad]
        self.rate_of: Callable[[int], float] | None = None
        """step -> a learning rate that overrules the schedule, as in a range test."""
        make = turn.optimizer or weights.optimizer
        schedule = turn.scheduler or weights.scheduler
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
        """Return a step's learning rate, for the log."""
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
