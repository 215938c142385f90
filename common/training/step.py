"""One optimizer update. Every recipe's training goes through `train_step`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from common.core.batches import TensorDict
from common.core.profiling import phase
from common.core.randomness import seed_everything
from common.training.gradient_cache import GradientCache
from common.training.learner import Learner
from common.training.loader import LocalBatch, MicroBatch
from common.training.optim import learning_rate

Sums = list[tuple[float, dict[str, float]]]
"""Each micro-batch's weight and named loss sums, in batch order."""


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    gradient_norm: float
    """The norm before clipping."""
    skipped: bool
    """Whether something was not finite, so that nothing was changed."""


@dataclass(frozen=True)
class Accumulated:
    """What every process knows once all have run their backward passes."""

    losses: dict[str, float]
    """Means over the whole batch."""
    gradient_scale: float
    """The factor that turns the sum of all gradients into the gradient of the mean loss."""
    used: list[bool]
    """Which tensors got a gradient in any process."""
    outputs: TensorDict = field(default_factory=dict)
    """The whole batch's outputs, where the task has a `batch_loss`."""


@phase("optimizer")
def train_step(learner: Learner, share: LocalBatch) -> StepResult:
    """Make one update from the whole batch, of which `share` is this process's part.

    If any process runs out of memory, all raise `OutOfMemory` before a weight has changed.
    """
    config, objective, step = learner.config, learner.task.objective, share.step
    accumulate = accumulate_batch_loss if objective.batch_loss else accumulate_sums

    # Accumulate: each process runs forward and backward over its own micro-batches.
    learner.gradients.clear()
    learner.statistics.begin_step()
    accumulated = accumulate(learner, share)

    # Sync: the gradients are summed over the processes, once.
    learner.gradients.combine(share, accumulated.used)
    learner.scaler.unscale_(learner.optimizer)

    # Normalise: the loss is a mean over the whole batch, whose total weight is known only now.
    scale = accumulated.gradient_scale
    summed_norm, *statistics_norms = learner.norms()
    norm = summed_norm * scale

    # Check: an update that is not finite is skipped by all processes.
    if not all(map(math.isfinite, (accumulated.losses["loss"], norm, *statistics_norms))):
        learner.scaler.update()
        return StepResult(accumulated.losses, norm, skipped=True)

    # Clip: one multiplication both normalises and clips.
    if 0 < config.clip_norm < norm:
        scale *= config.clip_norm / norm
    if scale != 1 and (gradients := [p.grad for p in learner.parameters if p.grad is not None]):
        torch._foreach_mul_(gradients, scale)

    # Update: first the weights, then the state that no gradient trains.
    rate = learning_rate(config, step)
    for group in learner.optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]
    learner.optimizer.step()
    learner.scaler.update()
    learner.statistics.apply()
    if objective.after_step:
        seed_everything(learner.processes.device, config.seed, "after step", step)
        with torch.no_grad():
            objective.after_step(accumulated.outputs, step)
    if learner.average:
        learner.average.update(step)
    return StepResult(accumulated.losses, norm, skipped=False)


def accumulate_sums(learner: Learner, share: LocalBatch) -> Accumulated:
    """Accumulate the gradient of a loss that is a sum, or a mean, over examples."""
    is_mean = learner.task.objective.reduction == "mean"

    @phase("backward")
    def run_own_micro_batches() -> tuple[Sums, list[bool]]:
        sums: list[TensorDict] = []
        for micro_batch in share.micro_batches:
            losses = learner.forward(micro_batch, share.step)
            if is_mean:
                losses = {name: _mean_to_sum(value, micro_batch) for name, value in losses.items()}
            # The gradient of a mean over nothing is not a number. FSDP needs the pass even so.
            if micro_batch.weight or not is_mean or learner.shards:
                learner.scaler.scale(losses["loss"] / share.batch_size).backward()
            sums.append({name: value.detach() for name, value in losses.items()})
            _collect(learner, share, micro_batch)
        if learner.shards:
            learner.shards.take_gradients()
        weights = [micro_batch.weight for micro_batch in share.micro_batches]
        return list(zip(weights, _to_floats(sums), strict=True)), learner.gradients.used()

    reports = learner.processes.each(run_own_micro_batches)
    total_weight = 0.0
    totals: dict[str, float] = defaultdict(float)
    for sums, _ in reports:
        for weight, losses in sums:
            total_weight += weight
            for name, value in losses.items():
                totals[name] += value
    total_weight = total_weight or 1.0
    return Accumulated(
        losses={name: total / total_weight for name, total in totals.items()},
        gradient_scale=share.batch_size / total_weight,
        used=_used_anywhere(used for _, used in reports),
    )


def accumulate_batch_loss(learner: Learner, share: LocalBatch) -> Accumulated:
    """Accumulate the gradient of a loss that couples examples, by gradient caching."""
    cache = GradientCache(learner, share)  # runs forward, and gathers every example's outputs

    @phase("backward")
    def run_own_micro_batches() -> list[bool]:
        cache.take_loss()
        for micro_batch in share.micro_batches:
            cache.backward(micro_batch)
            _collect(learner, share, micro_batch)
        return learner.gradients.used()

    used = _used_anywhere(learner.processes.each(run_own_micro_batches))
    (losses,) = _to_floats([cache.losses])
    return Accumulated(losses, gradient_scale=1.0, used=used, outputs=cache.outputs)


def _mean_to_sum(mean: torch.Tensor, micro_batch: MicroBatch) -> torch.Tensor:
    return mean * micro_batch.weight if micro_batch.weight else 0 * mean.nan_to_num()


def _collect(learner: Learner, share: LocalBatch, micro_batch: MicroBatch) -> None:
    """Add a micro-batch's gradient, and its change to BatchNorm's statistics, to the step's."""
    learner.statistics.set_aside(micro_batch.size / share.batch_size)
    learner.gradients.add(micro_batch.number)


def _used_anywhere(used_by_process: Iterable[list[bool]]) -> list[bool]:
    return [any(flags) for flags in zip(*used_by_process, strict=True)]


def _to_floats(parts: list[TensorDict]) -> list[dict[str, float]]:
    """Turn scalar tensors into floats, with a single read of the device."""
    values = [value.detach().reshape(()) for part in parts for value in part.values()]
    if not values:
        return []
    numbers = iter(torch.stack([value.to(values[0].device) for value in values]).tolist())
    return [{name: next(numbers) for name in part} for part in parts]
