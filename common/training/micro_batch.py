"""Choosing the micro-batch size. A run keeps it in `Progress.micro_batch_size`, and only there."""

import math
import os
from typing import TypeVar

from torch import nn

from common.core.console import notice
from common.core.devices import default_device
from common.run.checkpoint import Progress
from common.settings.config import Config

C = TypeVar("C", bound=Config)

EXACT_MICRO_BATCHES = 4


def asked_micro_batch_size(config: Config, process_count: int) -> int | None:
    """Return the size that the settings or the launcher ask for, or None if they leave it open."""
    if config.micro_batch_size:
        return min(config.micro_batch_size, config.batch_size)
    passes = config.gradient_accumulation_steps
    if passes is None:
        passes = int(os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1))
        if passes <= 1:
            return None
    return math.ceil(config.batch_size / (passes * process_count))


def first_micro_batch_size(
    config: Config, process_count: int, stored: int | None, model: nn.Module
) -> int:
    """Return a new run's size. `stored` is that of a launch that saved no checkpoint."""
    asked = asked_micro_batch_size(config, process_count)
    if asked and config.micro_batch_size:
        return asked
    parts = EXACT_MICRO_BATCHES if config.exact else process_count
    size = math.ceil(config.batch_size / parts)
    if config.exact or default_device().type == "cpu":
        size = min(size, config.max_cpu_micro_batch_size or size)
    size = asked or stored or size
    if any(isinstance(part, nn.BatchNorm1d) and part.training for part in model.modules()):
        while size < config.batch_size and 1 in (size, config.batch_size % size):
            size += 1  # it has no statistics of one example
    return size


def resume_micro_batch_size(progress: Progress, config: Config, process_count: int) -> None:
    """Keep the checkpoint's size, unless the settings ask for one that the run has not had."""
    asked = asked_micro_batch_size(config, process_count)
    if asked is None or asked in (progress.asked_micro_batch_size, progress.micro_batch_size):
        return
    notice(
        f"The micro-batch size changes from {progress.micro_batch_size} to {asked}. Batches "
        "and losses stay the same; noise and BatchNorm groups do not."
    )
    progress.micro_batch_size = progress.asked_micro_batch_size = asked


def halve_micro_batch_size(progress: Progress) -> None:
    """Halve the micro-batch size, after a step that did not fit in memory."""
    progress.micro_batch_size = math.ceil(progress.micro_batch_size / 2)


def with_micro_batch_size(config: C, size: int | None) -> C:
    """Return the settings with this size, in place of either way to ask for one."""
    return config.model_copy(update={"micro_batch_size": size, "gradient_accumulation_steps": None})
