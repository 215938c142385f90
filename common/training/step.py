"""One optimizer update. Every recipe's training goes through `train_step`."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from common.core.batches import Named
from common.core.profiling import phase
from common.core.randomness import seed_torch
from common.training.gradient_cache import WholeBatch
from common.training.learner import Learner
from common.training.loader import Share
from common.training.optim import learning_rate

Sums = list[tuple[float, dict[str, float]]]
"""Each micro-batch's weight and named loss sums, in batch order."""


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    gradient_norm: float
    """Before clipping."""
    skipped: bool
    """Something was not finite, so nothing was changed."""


@phase("optimizer")
def train_step(learner: Learner, share: Share) -> StepResult:
    """Raises `OutOfMemory` in all processes, before any weight changes, if one of them runs out."""
    task, step = learner.task, share.step
    learner.gradients.clear()
    learner.statistics.begin_step()
    whole = WholeBatch(learner, share) if task.batch_loss else None

    # Each process back-propagates its own micro-batches. Gradients are then synced once.
    reports = learner.processes.each(lambda: _backward(learner, share, whole))
    used = [any(flags) for flags in zip(*(flags for _, flags in reports), strict=True)]
    learner.gradients.combine(share, used)
    learner.scaler.unscale_(learner.optimizer)

    # The loss is a mean over the whole batch, whose total weight is known only now.
    sums = [part for parts, _ in reports for part in parts]
    total_weight = sum(weight for weight, _ in sums) or 1.0
    losses = _numbers([whole.losses])[0] if whole else _means(sums, total_weight)
    factor = 1.0 if whole else share.batch_size / total_weight
    norm, *other_norms = learner.norms()
    norm *= factor

    finite = all(math.isfinite(value) for value in (losses["loss"], norm, *other_norms))
    if finite:
        if 0 < learner.config.clip_norm < norm:
            factor *= learner.config.clip_norm / norm
        _update(learner, step, factor, whole.outputs if whole else {})
    learner.scaler.update()
    return StepResult(losses, norm, skipped=not finite)


@phase("backward")
def _backward(learner: Learner, share: Share, whole: WholeBatch | None) -> tuple[Sums, list[bool]]:
    """This process's loss sums, and which gradients it has."""
    sums: list[Named] = []
    if whole:
        whole.take_loss()
    for micro_batch in share.micro_batches:
        if whole:
            whole.backward(micro_batch)
        else:
            losses = learner.forward(micro_batch, share.step)
            learner.scaler.scale(losses["loss"] / share.batch_size).backward()
            sums.append({name: value.detach() for name, value in losses.items()})
        learner.statistics.set_aside(micro_batch.size / share.batch_size)
        learner.gradients.add(micro_batch.number)
    if learner.shards:
        learner.shards.take_gradients()
    weights = (micro_batch.weight for micro_batch in share.micro_batches)
    return list(zip(weights, _numbers(sums), strict=False)), learner.gradients.used()


def _update(learner: Learner, step: int, factor: float, outputs: Named) -> None:
    if factor != 1:
        torch._foreach_mul_([p.grad for p in learner.parameters if p.grad is not None], factor)
    rate = learning_rate(learner.config, step)
    for group in learner.optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]
    learner.optimizer.step()
    learner.statistics.apply()
    if learner.task.after_step:
        seed_torch(learner.processes.device, learner.config.seed, "after step", step)
        with torch.no_grad():
            learner.task.after_step(outputs, step)
    if learner.average:
        learner.average.update(step)


def _numbers(parts: list[Named]) -> list[dict[str, float]]:
    """All in one read of the device."""
    values = [value.detach().reshape(()) for part in parts for value in part.values()]
    numbers = iter(torch.stack([v.to(values[0].device) for v in values]).tolist() if values else ())
    return [{name: next(numbers) for name in part} for part in parts]


def _means(sums: Sums, total_weight: float) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for _, losses in sums:
        for name, value in losses.items():
            totals[name] += value
    return {name: total / total_weight for name, total in totals.items()}
