"""The optimizer, its learning rate as a function of the step, and the moving average of weights."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.core.console import flag, notice
from common.core.errors import UserError, suggest
from common.settings.config import Config
from common.training.optim.muon import MuonWithAdamW, suits_muon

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


def is_matrix(parameter: nn.Parameter) -> bool:
    """Whether a parameter has several axes, unlike a bias or a gain. It suits `Weights.decays`."""
    return parameter.ndim > 1


def make_optimizer(
    config: Config,
    model: nn.Module,
    layers: Sequence[nn.Module],
    decays: Callable[[nn.Parameter], bool] | None = None,
) -> Optimizer:
    """Make the optimizer. The step multiplies the scheduled rate by each group's `lr_scale`."""
    layers = layers or list(model.children())
    scales = {
        parameter: config.layer_decay**depth
        for depth, layer in enumerate(reversed(layers))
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
        self.decay, self.model, self.omitted = decay, model, omitted
        self.values = {name: tensor.clone() for name, tensor in self._live().items()}

    def _live(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict().items()
        return {n: t for n, t in tensors if t.is_floating_point() and n not in self.omitted}

    def update(self, step: int) -> None:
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
