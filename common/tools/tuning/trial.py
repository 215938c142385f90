"""Running one trial as an ordinary run, and stopping it if it is going nowhere."""

import errno
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common.core.errors import LockstepError, Stopped, UserError, first_few
from common.core.storage import read_json, writing
from common.run.history import read_history
from common.run.reports.summary import is_held, read_summary
from common.tools.tuning.study import Study, Trial

POLL_SECONDS = 0.2
NO_ROOM, LEAST_FREE_BYTES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), 1 << 20
SAFE_SHARE, LAST_SHARE = 0.2, 0.8
"""A trial is pruned only between these shares of its steps."""


def run_trial(study: Study, trial: Trial, command: Sequence[str], run: Path) -> None:
    """Train until the trial is finished, pruned or has failed, and note that in `trial`."""
    while is_held(run):  # by the trial of a search that was killed
        time.sleep(POLL_SECONDS)
    log = run.with_suffix(".log")
    with writing(log), log.open("a") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        is_pruned = _watch(study, trial, process, run)
    finally:
        if process.poll() is None:
            process.terminate()  # at which it saves
            process.wait()

    metric = study.metric
    if (run / "results.json").is_file():
        _follow(trial, run, metric)
        results = read_json(run / "results.json")
        if metric not in results:
            known = first_few([name for name in results if name.startswith("val/")], 10)
            raise UserError(f"The trials give no {metric}, only {known}. Name one in the space.")
        trial.value = results[metric]
        trial.state = "failed" if trial.value is None else "finished"
    elif is_pruned:
        trial.state, trial.value = "pruned", trial.curve[-1][1]
    elif (number := process.returncode - 128) in (signal.SIGINT, signal.SIGTERM):
        raise Stopped(number, reached_launcher=True)  # the trial is saved, and not at fault
    elif _had_no_room(log):
        raise LockstepError(
            f"{trial.name} could not write to the disk: {last_error(run)} It is not at fault, and "
            "does not count. Make room, and the same command takes it up again."
        )
    else:
        trial.state = "failed"


def _had_no_room(log: Path) -> bool:
    """Whether a full disk ended a trial. It may have been too full for the message."""
    text = last_error(log.with_suffix(""))
    is_named = any(os.strerror(number) in text for number in NO_ROOM)
    return is_named or shutil.disk_usage(log).free < LEAST_FREE_BYTES


def last_error(run: Path) -> str:
    """Return the line of a failed trial's log that says why."""
    lines = run.with_suffix(".log").read_text(errors="replace").strip().splitlines()
    return next((line for line in reversed(lines) if "Error" in line), "it was killed")


def _watch(study: Study, trial: Trial, process: "subprocess.Popen[bytes]", run: Path) -> bool:
    """Wait for the process, and return True as soon as it should be pruned."""
    size = 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
            return False
        with suppress(FileNotFoundError, UserError):  # the run is only beginning
            before, size = size, (run / "metrics.jsonl").stat().st_size
            if size != before and _follow(trial, run, study.metric):
                share = trial.curve[-1][0] / read_summary(run).settings["steps"]
                if SAFE_SHARE <= share <= LAST_SHARE and study.is_hopeless(trial):
                    return True


def _follow(trial: Trial, run: Path, metric: str) -> bool:
    """Bring the trial's curve up to date, and return whether it has grown."""
    rows, known = read_history(run / "metrics.jsonl"), len(trial.curve)
    trial.curve = [(row["step"], row[metric]) for row in rows if row.get(metric) is not None]
    return len(trial.curve) > known
