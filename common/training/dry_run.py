"""What a task's forward pass is like, found out by passes that leave no trace on the run."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from common.core.batches import Examples, TensorDict, chunks
from common.core.devices import DeviceTransfer
from common.core.errors import UserError
from common.core.evaluation import evaluating
from common.core.randomness import preserved_random_state, seed_everything
from common.settings.config import Config
from common.training.loading.loader import batch_of
from common.training.task import Task

EXAMPLES_COMPARED, TRIALS, BATCHES_SEARCHED = 4, 2, 50
TOLERANCE = 1e-3
CPU = torch.device("cpu")
MEAN = (
    "The loss does not grow with the number of examples, so it is a mean where a sum is expected, "
    'and would depend on the micro-batch size. Give the Task reduction="mean", or return sums.'
)


def materialise_lazy_layers(task: Task, config: Config) -> None:
    """Give layers such as `nn.LazyLinear` their weights, before anything counts or copies those."""
    if any(map(is_lazy, chain(task.model.parameters(), task.model.buffers()))):
        with evaluating(task.model):
            _forward(task, config, task.model, list(batch_of(task, config, 1))[:2], CPU)


def check_loss(task: Task, config: Config, device: torch.device) -> None:
    """Refuse a task that has nothing to learn, or whose loss depends on how a batch is cut.

    Evaluation mode has no noise, and so tells most. Some models give a loss only in training mode.
    """
    if task.objective.batch_loss or task.data.rounds:
        return
    for is_training in (False, True):
        try:
            with _stand_in(task, device) as model, torch.no_grad():
                for part in model.train(is_training).modules():
                    if isinstance(part, _BatchNorm):
                        part.eval()
                problem = _problem_of_loss(task, config, model, device)
        except Exception:  # a fault of the task's own shows in its first real step
            continue
        if problem:
            raise UserError(problem)
        return


def _problem_of_loss(
    task: Task, config: Config, model: nn.Module, device: torch.device
) -> str | None:
    def weight_of(data: Any, count: int) -> float:
        return float(task.objective.weight(data)) if task.objective.weight else count

    def summed(indices: Sequence[int], start: int = 0) -> float:
        data = task.load(Examples(indices, range(start, start + len(indices)), 1, config.seed))
        weight = weight_of(data, len(indices))
        loss = float(task.forward(model, DeviceTransfer(device)(data), 1)["loss"])
        if task.objective.reduction == "mean":
            return loss * weight if weight else 0.0
        return loss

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
    before, whole = _random_state(device), summed(indices)
    if _random_state(device) != before:  # with noise, only a gross difference can be told
        few = [indices[at : at + 2] for at in range(0, len(indices), 2)][:TRIALS]
        ratios = [summed(own * 4) / summed(own) for own in few]
        return MEAN if all(0.5 < ratio < 2 for ratio in ratios) else None
    singles = [summed([index], at) for at, index in enumerate(indices)]
    if not abs(whole - sum(singles)) > TOLERANCE * sum(map(abs, singles)):
        return None
    if task.objective.reduction != "mean" and min(singles) <= whole <= max(singles):
        return MEAN
    return (
        f"The loss of {len(indices)} examples is {whole:.4g} together and {sum(singles):.4g} one "
        "by one, so it would depend on the micro-batch size. If it is a mean over tokens or class "
        "weights, give `weight`, which counts those in a batch. A `loss` of dataset_task must be a "
        "mean. If padding changes it, mask that. If it couples examples, use `batch_loss`."
    )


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
