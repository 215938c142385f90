"""Keeping W&B's copy of a run up to date, from what the run folder holds."""

import math
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.core.console import notice
from common.core.environment import sweep_agent_is_gone
from common.core.errors import LockstepError
from common.core.storage import read_json
from common.models.sharing import is_online
from common.run.checkpoint import Checkpoints, Damaged, Progress
from common.run.folder import RunFolder
from common.run.history import each_row
from common.run.trackers.wandb import Tracker, offline_copies
from common.settings.config import Config


def open_tracker(folder: RunFolder, config: Config, progress: Progress) -> Tracker:
    """Open the run in W&B, and offer it all that has been logged so far."""
    tracker = Tracker(config, folder.path, folder.record)
    if not tracker.is_on:
        return tracker
    earlier = offline_copies(folder.path, folder.record)
    folder.note(wandb=tracker.identity, wandb_is_behind=tracker.is_online)
    for row in each_row(folder.path / "metrics.jsonl"):
        files = _files_in(samples_folder(folder.path, row["step"]))
        send_row(tracker, _with_nan(row), files, progress, config)
    tracker.retire_offline_copies(earlier)
    return tracker


def samples_folder(run: Path, step: float) -> Path:
    """Return the folder of a step's samples."""
    return run / "samples" / f"step-{step:08d}"


def send_row(
    tracker: Tracker,
    row: Mapping[str, float],
    files: Mapping[str, Path],
    progress: Progress,
    config: Config,
) -> None:
    """Send a row of metrics and its samples to W&B."""
    # The last step's row stays open for the test's metrics.
    is_last = progress.is_done(config) and row["step"] == progress.step
    tracker.log(row, {f"samples/{name}": path for name, path in files.items()}, more=is_last)
    if row["step"] == progress.best_step:
        best = {"step": progress.best_step, **progress.best_metrics}
        tracker.summarise({f"best/{name}": value for name, value in best.items()})


def send_results(tracker: Tracker, run: Path) -> None:
    """Send a finished run's results and test samples to W&B."""
    results = _with_nan(read_json(run / "results.json"))
    tested = {name: value for name, value in results.items() if name.startswith("test/")}
    files = _files_in(run / "samples" / "test")
    media = {f"samples/test-{name}": path for name, path in files.items()}
    tracker.log({"step": results["step"], **tested}, media)
    tracker.summarise(results)


def note_delivery(folder: RunFolder, tracker: Tracker) -> None:
    """Record that W&B has everything, once a tracker has finished and that is so."""
    if tracker.is_delivered and folder.record.get("wandb_is_behind"):
        with suppress(LockstepError):  # then the next launch only offers the rows again
            folder.note(wandb_is_behind=False)


def complete_finished_run(folder: RunFolder) -> None:
    """Send W&B what it did not take when this run finished."""
    if not (folder.record.get("wandb_is_behind") and folder.stored and is_online()):
        return
    if folder.is_copy:
        return  # the rows are the original's to send
    notice("W&B lacks the end of this run, which is sent now.")
    results = read_json(folder.path / "results.json")
    try:
        _, progress = Checkpoints(folder.path).load(results["step"], with_optimizer=False)
    except Damaged:
        progress = Progress(micro_batch_size=1, step=results["step"])
    tracker = open_tracker(folder, folder.stored, progress)
    send_results(tracker, folder.path)
    tracker.finish(0, "finished")
    note_delivery(folder, tracker)


def status_of(exit_status: int, is_finished: bool) -> str:
    """Name the way in which a run ended, for W&B's summary."""
    if exit_status == 0:
        return "finished" if is_finished else "paused"
    if exit_status < 128:
        return "crashed"
    if exit_status == 128 + signal.SIGINT:
        return "interrupted"
    # W&B queues a preempted trial again, which would undo its own agent's decision to stop it.
    is_trial = bool(os.environ.get("WANDB_SWEEP_ID"))
    if is_trial and exit_status == 128 + signal.SIGTERM and not sweep_agent_is_gone():
        return "stopped"
    return "preempted"


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in folder.glob("[!.]*")}


def _with_nan(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in row.items()}
