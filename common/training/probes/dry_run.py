"""What a task's forward pass is like, found out by passes that leave no trace on the run."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from common.core.batches import Examples, TensorDict
from common.core.console import notice
from common.core.devices import DeviceTransfer
from common.core.randomness import preserved_random_state, seed_everything
from common.settings.config import Config
from common.training.loading.loader import batch_of
from common.training.task import Task

MOST_EXAMPLES = 16
TRIALS = 2
MEAN_ADVICE = (
    "the loss does not grow with the number of examples, so it looks like a mean where a sum is "
    'expected. Give the Task reduction="mean", or return sums from forward'
)


def warn_of_mean_loss(task: Task, config: Config, size: int, device: torch.device) -> None:
    if looks_like_mean(task, config, size, device):
        notice(
            f"Warning: {MEAN_ADVICE}. As it is, the logged loss and the gradient are too small, "
            f"and depend on the micro-batch size."
        )


def looks_like_mean(task: Task, config: Config, size: int, device: torch.device) -> bool:
    """Whether repeating a few examples leaves the loss as it is. `size` examples fit in memory."""
    if task.objective.batch_loss or task.data.rounds:
        return False
    few = 1 if size < 4 else 2 if size < MOST_EXAMPLES else MOST_EXAMPLES // 4
    repeats = 2 if size < 8 else 4
    try:
        with _stand_in(task, device) as model:
            batch = list(batch_of(task, config, 1))
            for trial in range(TRIALS):
                indices = [batch[(trial * few + at) % len(batch)] for at in range(few)]
                once, repeated = (
                    _forward(task, config, model, indices * times, device)["loss"].item()
                    for times in (1, repeats)
                )
                if not 1 / math.sqrt(repeats) < repeated / once < math.sqrt(repeats):
                    return False
    except Exception:  # a fault of the task's own shows in its first real step
        return False
    return True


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
