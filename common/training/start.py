"""From settings to a learner that stands at its first step, or where its run left off."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from hashlib import file_digest
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from common.core.batches import TensorDict
from common.core.console import notice
from common.core.environment import machine_count
from common.core.errors import UserError
from common.core.evaluation import Evaluator
from common.core.randomness import seed_everything
from common.data.cache.features import digest_of_weights
from common.data.reading import training_reading, with_changed_reading, with_reading
from common.distributed.processes import Processes
from common.run.checkpoint import Checkpoints, Progress
from common.run.earlier_run import initialise_from
from common.run.folder import RunFolder
from common.run.migrations import settled_reading
from common.settings.config import Config
from common.training.complete_settings import (
    open_layers,
    reads_in_parallel,
    with_changes,
    with_layers,
)
from common.training.dataset_task import fingerprint_of_files
from common.training.dry_run import materialise_lazy_layers
from common.training.learner import load_weights, on_cpu
from common.training.micro_batch import (
    asked_micro_batch_size,
    first_micro_batch_size,
    resume_micro_batch_size,
)
from common.training.optimizers import STRETCHED
from common.training.task import Task

C = TypeVar("C", bound=Config)


def claim(folder: RunFolder, config: C, processes: Processes) -> C:
    """Lock the run folder, and refuse settings that would make it another experiment.

    Return the settings, with what the run has stored or else what `auto` has chosen.
    """
    processes.on_main(lambda: folder.claim(config))
    if machine_count() > 1 and config.shared_disk:
        holders = processes.each(folder.holder)
        if apart := [rank for rank, holder in enumerate(holders) if holder != holders[0]]:
            raise UserError(
                f"Process {apart[0]} does not see the {folder.path} of process 0. Put --output on "
                "a disk that all machines share, or pass --no-shared-disk and always resume with "
                "the same machine first."
            )
    config = with_reading(config, folder.script.program)
    layers = open_layers(config, folder, processes)
    folder.choice = layers["chosen"]
    config = with_layers(config, layers)
    if config.fit_minutes:  # a run that exists has measured its pace
        config = with_changes(config, processes.on_main(lambda: folder.fitted_before))
    processes.on_main(lambda: folder.check_settings(config))
    processes.configure(config)
    if record := processes.on_main(lambda: folder.record):  # its settings say how to read
        config = with_reading(config, folder.script.program, settled_reading(record))
    folder.ancestry = processes.on_main(lambda: folder.find_ancestry(config))
    return with_changed_reading(config, ancestry=folder.ancestry)


def build_task(config: C, build: Callable[[C], Task], processes: Processes) -> Task:
    """Build the task in every process, and check that all have the same data."""
    seed_everything(processes.device, config.seed, "build")
    in_turn = processes.all_at_once if reads_in_parallel(config) else processes.main_first
    task = in_turn(lambda: build(config))
    if config.preset == "auto" and task.data.reading not in (None, training_reading(config)):
        raise UserError(
            "This task was built before `auto` had chosen its settings. Give `fit` the function "
            'that builds it, or make the settings with preset="small".'
        )
    if task.data.absent and not task.objective.turns:
        task = replace(task, forward=partial(_explaining_absent, task.forward, task.data.absent))
    materialise_lazy_layers(task, config)
    _check_precision(task)
    if not task.data.fingerprint:
        task = replace(task, data=replace(task.data, fingerprint=fingerprint_of_files(config)))
    if not task.weights.frozen:
        task = replace(task, weights=replace(task.weights, frozen=_constant_weights(task)))
    if task.weights.frozen:
        fingerprint = {**task.data.fingerprint, "pretrained": _frozen_digest(task)}
        task = replace(task, data=replace(task.data, fingerprint=fingerprint))
    seen = processes.each(lambda: (task.train_size, dict(task.data.fingerprint)))
    for rank, data in enumerate(seen):
        if data != seen[0]:
            raise UserError(
                f"Process {rank} has other data than process 0. Give all the same copy."
            )
    if task.train_size < 1:
        raise UserError("There is no example to train on. Check --data and --val-fraction.")
    is_its_own_choice = "patience" not in config.model_fields_set
    if config.patience and not is_its_own_choice:  # which has no effect without validation
        _check_patience(task)
    elif config.fold is not None:  # weights that the fold had chosen would flatter its score
        task = replace(task, evaluation=replace(task.evaluation, best_by=None))
    if processes.shard:
        _check_sharding(config, task)
    return task


def _explaining_absent(
    forward: Callable[..., TensorDict], absent: Mapping[str, str], *arguments: Any
) -> TensorDict:
    try:
        return forward(*arguments)
    except KeyError as error:
        if error.args and (reason := absent.get(error.args[0])):
            raise UserError(f"The batch has no {error.args[0]!r}. {reason}") from None
        raise


def _constant_weights(task: Task) -> tuple[str, ...]:
    """Name the parameters without a gradient, if they are most of the model, as under LoRA.

    A task that may change them by other means, as MoCo does, keeps them in its checkpoints.
    """
    sizes = {True: 0, False: 0}
    for parameter in task.model.parameters():
        sizes[parameter.requires_grad] += parameter.numel()
    if task.objective.after_step or task.data.prepare or sizes[False] <= sizes[True]:
        return ()
    tensors = task.model.state_dict(keep_vars=True)
    names = {n for n, t in tensors.items() if isinstance(t, Parameter) and not t.requires_grad}
    others = tensors.keys() - names
    return tuple(sorted(n for n in names if not any(other.startswith(n) for other in others)))


def _check_precision(task: Task) -> None:
    for name, weight in task.model.named_parameters():
        if weight.requires_grad and weight.dtype in (torch.bfloat16, torch.float16):
            raise UserError(
                f"{name} is trained in {weight.dtype}, which rounds small updates away. Load the "
                "model with dtype=torch.float32, or call .float() on it. For speed, choose bf16 in "
                "`accelerate config`, which keeps the weights in fp32."
            )


def _check_patience(task: Task) -> None:
    remedy = "Give --val-data, or a larger --val-fraction."
    if task.evaluation.val is None:
        raise UserError(f"--patience needs validation. {remedy}")
    if task.evaluation.best_by is None:
        raise UserError(
            f"--patience needs more validation examples, to tell what is best. {remedy}"
        )


def _check_sharding(config: Config, task: Task) -> None:
    needs_matrices = config.optimizer.lower() in ("adafactor", "muon")
    obstacles = {
        f"the {config.recipe} recipe, which has no blocks to shard": not task.weights.blocks,
        "a loss over the whole batch": task.objective.batch_loss,
        "several turns": task.objective.turns,
        "the task's own optimizer": task.weights.optimizer,
        "--exact": config.exact,
        "--ema": config.ema,
        f"--optimizer {config.optimizer}, which needs whole matrices": needs_matrices,
    }
    for what, is_there in obstacles.items():
        if is_there:
            raise UserError(f"FSDP is not supported with {what}. Use multi_gpu.yaml instead.")


def _frozen_digest(task: Task) -> str:
    """Digest the weights that checkpoints omit, so that a resume can tell if they changed."""
    tensors = task.model.state_dict().items()
    frozen = (tensor for name, tensor in tensors if name.startswith(task.weights.frozen))
    return f"weights {digest_of_weights(frozen)}"


def with_steps(config: C, task: Task) -> C:
    """Return the settings with `steps` worked out from `epochs`, or taken from the task."""
    if config.epochs is None:
        if not (config.steps or task.steps):
            raise UserError("Give --steps or --epochs.")
        return config.model_copy(update={"steps": config.steps or task.steps})
    steps = math.ceil(round(config.epochs * task.train_size / config.batch_size, 6))
    if config.steps not in (None, steps):
        raise UserError(
            f"The settings have both steps: {config.steps} and epochs: {config.epochs:g}, which "
            f"here is {steps} steps. Choose one with --steps or --epochs."
        )
    return config.model_copy(update={"steps": max(1, steps)})


def starting_point(
    config: Config, task: Task, folder: RunFolder, process_count: int
) -> tuple[dict[str, Any], Progress]:
    """Return the state to start from, in the main process. A new run's holds only the model."""
    checkpoints = Checkpoints(folder.path)
    if checkpoints.steps() or folder.record.get("has_checkpoints"):
        state, progress = checkpoints.load_newest()
        notice(f"Resuming {folder.path} from step {progress.step}.")
        resume_micro_batch_size(progress, config, process_count)
        if folder.stored and folder.stored.steps != config.steps:
            _extend(progress, config, folder.stored)
        return state, progress

    if folder.record:
        notice(f"{folder.path} ended before its first checkpoint, so it starts from step 0.")
    weights = first_weights(task, folder.storable(config).init_from)
    stored = folder.stored.micro_batch_size if folder.stored else None
    size = first_micro_batch_size(config, process_count, stored, task.model)
    return {"model": weights}, Progress(size, asked_micro_batch_size(config, process_count))


def first_weights(task: Task, source: str | None) -> dict[str, Tensor]:
    """Return a new run's weights, without frozen ones that are as `build` made them."""
    model = task.model
    weights = task.weights
    frozen = {n: t for n, t in model.state_dict().items() if n.startswith(weights.frozen)}
    built = on_cpu(frozen) if source else {}
    if source and weights.initialise:
        weights.initialise(source)
    elif source:
        keys = weights.skipped_keys, weights.required_keys
        initialise_from(source, model, *keys, needs_parameter=weights.start is None)
    current = model.state_dict()
    omitted = {name for name in frozen if not source or built[name].equal(current[name])}
    return _weights_without(task, omitted)


def solve_start(task: Task, config: Config, processes: Processes, omitted: set[str]) -> None:
    """Have all processes work on a new run's closed form, and give all of them the same result."""
    if not task.weights.start:
        return
    with processes.watchdog.during("working"):
        task.weights.start(Evaluator(processes.device, config.seed, processes))
    if processes.count > 1:
        load_weights(task, processes.on_main(lambda: _weights_without(task, omitted)))


def _weights_without(task: Task, omitted: set[str]) -> dict[str, Tensor]:
    return on_cpu(
        {name: tensor for name, tensor in task.model.state_dict().items() if name not in omitted}
    )


def _extend(progress: Progress, config: Config, stored: Config) -> None:
    message = f"Extending the run from {stored.steps} to {config.steps} steps."
    if config.schedule in STRETCHED:
        message += (
            f" That stretches the {config.schedule} schedule, so the learning rate rises again."
        )
    notice(message)
    progress.validations_since_best = 0


def fingerprint_of_test(task: Task, config: Config) -> str | None:
    """Identify the test data: by its content where the readers know it, else by its file."""
    if task.evaluation.test is None:
        return None
    if task.data.reading and task.data.reading.report.test_fingerprint:
        return task.data.reading.report.test_fingerprint
    path = Path(config.test_data or "")
    if config.test_data and path.is_file():
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:16]
    return str(path.absolute()) if config.test_data else "the task's own"
