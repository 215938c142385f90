"""`fit`: from settings and a `build` function to a run that has ended or paused."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from common.core.console import notice, quietly, surviving_lost_output
from common.data.reading import training_reading
from common.data.splits.holding_out import folding
from common.data.stream.disk import stop_prefetching
from common.distributed.accelerator import keep_freed_memory
from common.distributed.busy_machine import yielding_to_other_programs
from common.distributed.processes import Processes
from common.run.folder import RunFolder, run_path
from common.run.migrations import explaining_earlier_readers
from common.run.script import Script
from common.run.trackers.local import check_installed
from common.run.trackers.wandb_copy import complete_finished_run
from common.settings.config import Config
from common.training.complete_settings import with_changes
from common.training.dry_run import check_loss, network_inputs
from common.training.learner import Learner, load_weights
from common.training.loop import Loop
from common.training.micro_batch import with_micro_batch_size
from common.training.optimizers import optimizer_class
from common.training.rehearsal import fitted_settings
from common.training.start import (
    build_task,
    claim,
    fingerprint_of_test,
    solve_start,
    starting_point,
    with_steps,
)
from common.training.task import Task

C = TypeVar("C", bound=Config)


def fit(config: C, build: Callable[[C], Task], owns_process: bool = False) -> Path:
    """Train until the run ends or pauses, and return its folder. Every process calls this.

    With `owns_process`, as from the command line, a CPU run may retune the C library's allocator.
    """
    started = time.monotonic()
    _check_names(config)
    processes = Processes(config)
    with ExitStack() as stack:
        stack.enter_context(surviving_lost_output())
        stack.callback(processes.watchdog.close)
        stack.callback(stop_prefetching)
        output = processes.on_main(lambda: run_path(config))
        config = config.model_copy(update={"output": str(output)})
        folder = RunFolder(output, Script.of(type(config), build))
        stack.callback(folder.release)
        config = claim(folder, config, processes)
        stack.enter_context(yielding_to_other_programs())
        if owns_process and processes.device.type == "cpu" and config.fit_minutes:
            keep_freed_memory()  # which changes the pace

        record = processes.on_main(lambda: folder.record)
        with explaining_earlier_readers(record, output):
            config, task = _build(config, build, processes, folder, started)
            processes.on_main(lambda: folder.check_data(config, task.data.fingerprint))
        if processes.on_main(lambda: folder.is_finished(config)):
            tested = processes.on_main(lambda: fingerprint_of_test(task, config))
            lacking = processes.on_main(lambda: folder.lacks(config, tested))
            if not lacking:
                notice(
                    f"{output} is already finished: see its results.json. More --steps extend it."
                )
                processes.on_main(lambda: complete_finished_run(folder))
                return output
            notice(f"{output} is finished, but {lacking}.")

        state, progress = processes.on_main(
            lambda: starting_point(config, task, folder, processes.count)
        )
        with explaining_earlier_readers(record, output):
            omitted = load_weights(task, state["model"])
        if owns_process and processes.device.type == "cpu":
            keep_freed_memory()
        if "optimizer" not in state:  # which is from no checkpoint
            solve_start(task, config, processes, omitted)
        if not (progress.step or folder.script.is_shipped):
            processes.on_main(lambda: check_loss(task, config, processes.device))
            folder.inputs = processes.on_main(
                lambda: network_inputs(task, config, processes.device)
            )
        # The learner's settings hold no micro-batch size, which would go stale at a halving.
        learner = Learner(with_micro_batch_size(config, None), task, processes, omitted)
        if progress.step:
            learner.restore(state)
        del state
        with processes.stopping_gently():
            Loop(learner, progress, folder, started).run()
    return output


def _check_names(config: Config) -> None:
    """Refuse an unknown optimizer or a missing tracker before any data is read."""
    field = type(config).model_fields["optimizer"]
    if field.annotation is str and config.optimizer != field.default:  # else the recipe's affair
        optimizer_class(config.optimizer)
    check_installed(config)


def _build(
    config: C, build: Callable[[C], Task], processes: Processes, folder: RunFolder, started: float
) -> tuple[C, Task]:
    """Return the settings with their number of steps, and the task."""
    reading = training_reading(config)
    with folding(config) as fold:
        task = build_task(config, build, processes)
        if config.fit_minutes and processes.on_main(lambda: folder.stored is None):
            deadline = started + 60 * config.fit_minutes
            folder.fitted = fitted_settings(with_steps(config, task), task, processes, deadline)
            config = with_changes(config, folder.fitted)
            del task  # whose model has taken steps
            with quietly():
                task = build_task(config, build, processes)
    reading.close()
    folder.skipped_files = reading.report.skipped
    folder.fold = fold.summary() if fold else None
    return with_steps(config, task), task
