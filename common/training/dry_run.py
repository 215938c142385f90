"""What a task's forward pass is like, found out by passes that leave no trace on the run."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from common.core.batches import Examples, TensorDict, chunks
from common.core.devices import DeviceTransfer, full_precision
from common.core.errors import UserError
from common.core.evaluation import evaluating
from common.core.randomness import preserved_random_state, seed_everything
from common.models.own_network import describe_inputs
from common.settings.config import Config
from common.training.loader import batch_of
from common.training.task import Task

EXAMPLES_COMPARED = 4
TRIALS = 2
BATCHES_SEARCHED = 50
TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 2e-4
TENSORS_COMPARED = 4
CPU = torch.device("cpu")
MEAN = (
    "The loss does not grow with the number of examples, so it is a mean where a sum is expected, "
    'and would depend on the micro-batch size. Give the Task reduction="mean", or return sums.'
)
COUPLED = (
    "The gradient of a few examples together is not the sum of theirs one by one, so training "
    "would depend on the micro-batch size. If the loss couples examples, as Dice over the batch "
    "does, return the model's outputs and take the loss in `batch_loss`, which Task and "
    "dataset_task both have. If padding changes the loss, mask that."
)


def materialise_lazy_layers(task: Task, config: Config) -> None:
    """Give layers such as `nn.LazyLinear` their weights, before anything counts or copies those."""
    if any(map(is_lazy, chain(task.model.parameters(), task.model.buffers()))):
        with evaluating(task.model):
            _forward(task, config, task.model, list(batch_of(task, config, 1))[:2], CPU)


class _Called(Exception):
    """Ends a forward pass at its first call of the model."""


def network_inputs(task: Task, config: Config, device: torch.device) -> list[dict[str, Any]]:
    """Describe what the task calls its model with, for an export. Return nothing if it does not."""

    def stop(_: nn.Module, arguments: Any, options: Any) -> None:
        raise _Called(describe_inputs(arguments, options))

    if task.data.rounds:
        return []
    try:
        with (
            _stand_in(task, device) as model,
            model.register_forward_pre_hook(stop, with_kwargs=True),
            torch.no_grad(),
        ):
            _forward(task, config, model, list(batch_of(task, config, 1))[:2], device)
    except _Called as call:
        return call.args[0]
    except Exception:  # a fault of the task's own shows in its first real step
        return []
    return []


def check_loss(task: Task, config: Config, device: torch.device) -> bool:
    """Refuse a task that has nothing to learn, or whose loss depends on how a batch is cut.

    Evaluation mode has no noise, and so tells most. Some models give a loss only in training mode.
    Return whether the loss could be checked.
    """
    if task.objective.batch_loss or task.data.rounds:
        return bool(task.objective.batch_loss)
    for is_training in (False, True):
        try:
            with _stand_in(task, device) as model, torch.no_grad(), full_precision(device):
                for part in model.train(is_training).modules():
                    if isinstance(part, _BatchNorm):
                        part.eval()
                problem = _problem_of_loss(task, config, model, device)
        except Exception:  # a fault of the task's own shows in its first real step
            continue
        if problem:
            raise UserError(problem)
        return True
    return False


def _problem_of_loss(
    task: Task, config: Config, model: nn.Module, device: torch.device
) -> str | None:
    def weight_of(data: Any, count: int) -> float:
        return float(task.objective.weight(data)) if task.objective.weight else count

    def loss_sum(indices: Sequence[int], start: int = 0) -> Tensor:
        data = task.load(Examples(indices, range(start, start + len(indices)), 1, config.seed))
        weight = weight_of(data, len(indices))
        loss = task.forward(model, DeviceTransfer(device)(data), 1)["loss"]
        if task.objective.reduction == "mean":
            return loss * weight if weight else torch.zeros(())
        return loss

    def summed(indices: Sequence[int], start: int = 0) -> float:
        return float(loss_sum(indices, start))

    size = EXAMPLES_COMPARED
    batches = (list(batch_of(task, config, step)) for step in range(1, BATCHES_SEARCHED + 1))
    runs = (batch[run.start : run.stop] for batch in batches for run in chunks(len(batch), size))
    for indices in runs:
        if weight_of(task.load(Examples(indices, range(len(indices)), 1, config.seed)), 1):
            break
    else:
        return (
            f"Nothing counts in the first {BATCHES_SEARCHED} batches: every label is masked, or "
            "`weight` is 0. Check the labels, and that no truncation cuts them off."
        )

    seed_everything(device, config.seed, "dry run")
    before = _random_state(device)
    whole = summed(indices)
    if _random_state(device) != before:  # with noise, only a gross difference can be told

        def with_noise(some: Sequence[int], trial: int) -> float:
            seed_everything(device, config.seed, "dry run", trial)  # so that mixup mixes alike
            return summed(some)

        pairs = [indices[i : i + 2] for i in range(0, len(indices), 2)] * TRIALS
        ratios = [with_noise(pair * 4, i) / with_noise(pair, i) for i, pair in enumerate(pairs)]
        return MEAN if all(0.5 < ratio < 2 for ratio in ratios) else None
    singles = [summed([index], i) for i, index in enumerate(indices)]
    if not abs(whole - sum(singles)) > TOLERANCE * sum(map(abs, singles)):
        trials = (indices, *islice(runs, TRIALS))
        differs = any(_gradient_differs(model, loss_sum, trial) for trial in trials)
        return COUPLED if differs else None
    if task.objective.reduction != "mean" and min(singles) <= whole <= max(singles):
        return MEAN
    return (
        f"The loss of {len(indices)} examples is {whole:.4g} together and {sum(singles):.4g} one "
        "by one, so it would depend on the micro-batch size. If it is a mean over tokens or class "
        "weights, give `weight`, which counts those in a batch. A `loss` of dataset_task must be a "
        "mean. If padding changes it, mask that. If it couples examples, use `batch_loss`."
    )


@torch.enable_grad()
def _gradient_differs(
    model: nn.Module, loss_sum: Callable[[Sequence[int], int], Tensor], indices: Sequence[int]
) -> bool:
    """Whether the last weights' gradient is another for some examples together than one by one.

    An untrained model's losses may add up by chance, as Dice's do, where their gradients do not.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad][-TENSORS_COMPARED:]

    def gradient(some: Sequence[int], start: int) -> Tensor:
        loss = loss_sum(some, start)
        if not loss.requires_grad:
            return torch.zeros(())
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts]).cpu()

    difference = gradient(indices, 0)
    scale = 0.0
    for position, index in enumerate(indices):
        single = gradient([index], position)
        difference = difference - single
        scale += float(single.norm())
    return float(difference.norm()) > GRADIENT_TOLERANCE * scale + 1e-7


def depends_on_micro_batches(task: Task, config: Config, device: torch.device) -> str | None:
    """Say why the promise lets this task's gradient depend on the micro-batch size, if it does."""
    with _stand_in(task, device) as model:
        if any(isinstance(part, _BatchNorm) and part.training for part in model.modules()):
            return "the model has BatchNorm"
        if task.data.rounds:
            return "its examples come from actors"
        indices = list(batch_of(task, config, 1))[:2]
        seed_everything(device, config.seed, "dry run")
        before = _random_state(device)
        _forward(task, config, model, indices, device)
        return "it draws noise, such as dropout" if _random_state(device) != before else None


@contextmanager
def _stand_in(task: Task, device: torch.device) -> Iterator[nn.Module]:
    """Yield a copy of the model that shares its weights, and undo what a pass changes elsewhere."""
    model = task.model.to(device)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with preserved_random_state():
            yield deepcopy(model, {id(weight): weight for weight in model.parameters()}).train()
    finally:
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


def _forward(
    task: Task, config: Config, model: nn.Module, indices: list[int], device: torch.device
) -> TensorDict:
    data = task.load(Examples(indices, range(len(indices)), 1, config.seed))
    return task.forward(model, DeviceTransfer(device)(data), 1)


def _random_state(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state())
    numpy_state: Any = np.random.get_state()
    return [
        [s.tolist() for s in states],
        numpy_state[1].tolist(),
        numpy_state[2],
        random.getstate(),
    ]
