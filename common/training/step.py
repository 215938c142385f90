"""One optimizer update. Every recipe's training goes through `train_step`."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from common.core.batches import TensorDict
from common.core.devices import is_out_of_memory
from common.core.errors import LocalError, LockstepError
from common.core.profiling import phase
from common.core.randomness import seed_everything
from common.training.gradient_cache import GradientCache
from common.training.learner import Learner
from common.training.loader import LocalBatch, MicroBatch

Sums = list[tuple[float, dict[str, float]]]
"""Each micro-batch's weight and named loss sums, in batch order."""
Names = list[tuple[str, ...]]


@dataclass(frozen=True)
class StepResult:
    """What one update gave."""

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
def train_step(learner: Learner, local_batch: LocalBatch) -> StepResult:
    """Make one update from the whole batch, of which `share` is this process's part.

    If any process runs out of memory, all raise `OutOfMemory` before a weight has changed.
    """
    config = learner.config
    objective = learner.task.objective
    step = local_batch.step
    accumulate = accumulate_batch_loss if objective.batch_loss else accumulate_sums

    # Accumulate: each process runs forward and backward over its own micro-batches. DDP sums the
    # gradients over the processes during the last backward pass.
    learner.gradients.clear()
    learner.statistics.begin_step()
    accumulated = accumulate(learner, local_batch)

    # Sync: what DDP does not carry is summed now, once.
    learner.gradients.combine(local_batch, accumulated.used)
    learner.scaler.unscale_(learner.optimizer)

    # Normalise: the loss is a mean over the whole batch, whose total weight is known only now.
    scale = accumulated.gradient_scale * learner.gradients.divisor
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
    learner.active.set_rate(step)
    with learner.allocating_state():
        learner.optimizer.step()
    learner.scaler.update()
    learner.statistics.apply()
    if not learner.is_last_turn(step):
        return StepResult(accumulated.losses, norm, skipped=False)
    if objective.after_step:
        seed_everything(learner.processes.device, config.seed, "after step", step)
        with torch.no_grad():
            objective.after_step(accumulated.outputs, step)
    if learner.average:
        learner.average.update(step)
    return StepResult(accumulated.losses, norm, skipped=False)


def accumulate_sums(learner: Learner, local_batch: LocalBatch) -> Accumulated:
    """Accumulate the gradient of a loss that is a sum, or a mean, over examples."""
    is_mean = learner.task.objective.reduction == "mean"

    def run_own_micro_batches() -> list[TensorDict]:
        sums: list[TensorDict] = []
        for micro_batch in local_batch.micro_batches:
            losses = learner.forward(micro_batch, local_batch.step)
            if is_mean:
                losses = {name: _mean_to_sum(value, micro_batch) for name, value in losses.items()}
            # The gradient of a mean over nothing is not a number. FSDP needs the pass even so.
            if micro_batch.weight or not is_mean or learner.shards:
                loss = learner.scaler.scale(losses["loss"] / local_batch.batch_size)
                learner.gradients.backward(
                    [loss], [None], micro_batch is local_batch.micro_batches[-1]
                )
            sums.append({name: value.detach() for name, value in losses.items()})
            _collect(learner, local_batch, micro_batch)
        if learner.shards:
            learner.shards.take_gradients()
        return sums

    sums, used = _in_every_process(learner, local_batch, run_own_micro_batches)
    total_weight = 0.0
    totals: dict[str, float] = defaultdict(float)
    for weight, losses in sums:
        total_weight += weight
        for name, value in losses.items():
            totals[name] += value
    total_weight = total_weight or 1.0
    return Accumulated(
        losses={name: total / total_weight for name, total in totals.items()},
        gradient_scale=local_batch.batch_size / total_weight,
        used=used,
    )


def accumulate_batch_loss(learner: Learner, local_batch: LocalBatch) -> Accumulated:
    """Accumulate the gradient of a loss that couples examples, by gradient caching."""
    cache = GradientCache(learner, local_batch)  # runs forward, and gathers every example's outputs

    def run_own_micro_batches() -> list[TensorDict]:
        cache.take_loss()
        for micro_batch in local_batch.micro_batches:
            cache.backward(micro_batch)
            _collect(learner, local_batch, micro_batch)
        return []

    _, used = _in_every_process(learner, local_batch, run_own_micro_batches)
    (losses,) = _to_floats([cache.losses])
    return Accumulated(losses, gradient_scale=1.0, used=used, outputs=cache.outputs)


def _in_every_process(
    learner: Learner, local_batch: LocalBatch, passes: Callable[[], list[TensorDict]]
) -> tuple[Sums, list[bool]]:
    """Run each process's passes. Return all micro-batches' sums, and what got any gradient."""
    gradients = learner.gradients

    @phase("backward")
    def report() -> tuple[Names, list[float]]:
        try:
            tensors = passes()
        except Exception as error:
            is_shared = isinstance(error, LockstepError) and not isinstance(error, LocalError)
            if is_shared or is_out_of_memory(error):
                gradients.abandon(local_batch)
            raise
        numbers = list(map(float, gradients.used()))
        gradients.finish(local_batch)
        parts = _to_floats(tensors)
        for micro_batch, part in zip(local_batch.micro_batches, parts, strict=False):
            numbers += [micro_batch.weight, *part.values()]
        return [tuple(part) for part in parts], numbers

    sums: Sums = []
    used = [False] * len(gradients.tensors)
    for names, numbers in learner.processes.each_numbers(
        f"sums {learner.active.turn.name}", report
    ):
        values = iter(numbers)
        used = [bool(next(values)) or is_used for is_used in used]
        sums += [
            (next(values), {name: next(values) for name in part_names}) for part_names in names
        ]
    return sums, used


def _mean_to_sum(mean: torch.Tensor, micro_batch: MicroBatch) -> torch.Tensor:
    return mean * micro_batch.weight if micro_batch.weight else 0 * mean.nan_to_num()


def _collect(learner: Learner, local_batch: LocalBatch, micro_batch: MicroBatch) -> None:
    """Add a micro-batch's gradient, and its change to BatchNorm's statistics, to the step's."""
    learner.statistics.set_aside(micro_batch.size / local_batch.batch_size)
    learner.gradients.add(micro_batch.number)
    if micro_batch is not local_batch.micro_batches[-1]:
        learner.keep_gradients()


def _to_floats(parts: list[TensorDict]) -> list[dict[str, float]]:
    """Turn scalar tensors into floats, with a single read of the device."""
    values = [value.detach().reshape(()) for part in parts for value in part.values()]
    if not values:
        return []
    numbers = iter(torch.stack([value.to(values[0].device) for value in values]).tolist())
    return [{name: next(numbers) for name in part} for part in parts]


# A whole step: one update, or one for each of a task's turns.


class Turns:
    """Takes the turns of a step. After one has run out of memory, it goes on with that one."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self._results: dict[str, StepResult] = {}

    @property
    def is_in_mid_step(self) -> bool:
        """Whether the weights lie between two steps, so that they must not be saved."""
        return bool(self._results)

    def take(self, local_batch: LocalBatch) -> StepResult:
        """Make the step's updates. With several, `loss` is the sum of theirs."""
        learner = self.learner
        for optimization in learner.due(local_batch.step)[len(self._results) :]:
            with learner.turn_of(optimization):
                self._results[optimization.turn.name] = train_step(learner, local_batch)
        results = self._results
        self._results = {}
        if not learner.task.objective.turns:
            return results[""]
        losses = {
            f"{turn}_{name}": value
            for turn, result in results.items()
            for name, value in result.losses.items()
        }
        return StepResult(
            {"loss": sum(result.losses["loss"] for result in results.values()), **losses},
            sum(result.gradient_norm**2 for result in results.values()) ** 0.5,
            skipped=any(result.skipped for result in results.values()),
        )
