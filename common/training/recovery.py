"""Going on after a step that did not fit in memory, or whose update was not finite."""

import gc
import math

import torch

from common.core.console import notice
from common.core.errors import LockstepError, first_few
from common.distributed.processes import OutOfMemory
from common.run.checkpoint import Progress
from common.training.learner import Learner
from common.training.loader import batch_of
from common.training.micro_batch import halve_micro_batch_size
from common.training.step import StepResult


def halve_micro_batch(learner: Learner, progress: Progress, error: OutOfMemory) -> None:
    """Prepare to redo the step in micro-batches of half the size."""
    if progress.micro_batch_size == 1:
        raise LockstepError(
            f"{error} Step {progress.step + 1} does not fit even one example at a time. Use a "
            "smaller model or shorter examples, mixed precision, or a device with more memory."
        ) from None
    halve_micro_batch_size(progress)
    size = progress.micro_batch_size
    notice(f"{error} Redoing step {progress.step + 1} in micro-batches of {size}.")
    learner.statistics.undo()
    learner.gradients.clear()
    error.__traceback__ = None  # its frames hold the graph that did not fit
    gc.collect()
    if learner.processes.device.type == "cuda":
        torch.cuda.empty_cache()


def count_skipped(learner: Learner, progress: Progress, result: StepResult) -> None:
    """Count a skipped update, and end the run after too many in a row."""
    progress.skipped_steps += 1
    if math.isfinite(result.losses["loss"]) and learner.scaler.get_scale() > 1:
        return  # fp16 is still finding its loss scale
    progress.skipped_in_a_row += 1
    batch = list(batch_of(learner.task, learner.config, progress.step))
    names = (
        [learner.task.data.name_of(index) for index in batch]
        if learner.task.data.name_of
        else batch
    )
    what = f"loss {result.losses['loss']:.3g}, gradient norm {result.gradient_norm:.3g}"
    if progress.skipped_in_a_row >= learner.config.max_skipped_steps:
        raise LockstepError(
            f"{progress.skipped_in_a_row} updates in a row were not finite, up to step "
            f"{progress.step} ({what}), whose examples are {first_few(names, 64)}. The checkpoints "
            "are clean. Check those examples, or start a run with a lower --lr."
        )
    if progress.skipped_steps <= 10:
        notice(f"Skipped step {progress.step} ({what}), with examples {first_few(names)}.")
