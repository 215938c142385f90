"""W&B, through Accelerate's tracker. It never prompts, and its troubles never stop a run.

`metrics.jsonl` is the record, and W&B a copy of it. Each launch first sends the rows that W&B
lacks, and never a step that it has. So a resume, even after a kill, loses and doubles nothing.
"""

import csv
import json
import os
import queue
import re
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from accelerate.tracking import WandBTracker

from common.core.console import notice, shell_word
from common.core.csv_output import unescape_cell
from common.core.errors import first_line
from common.models.sharing import default_project, is_online, log_model, release_service
from common.settings.config import Config

PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[+-]\d\d)?", re.ASCII)
PATIENCE_SECONDS = 30.0
UPLOAD_BYTES = 100_000
"""A service that has sent this much more is making progress, and not only trying again."""


class Tracker:
    """Sends a run to W&B from one thread, so that a call that blocks holds up nothing else."""

    def __init__(self, config: Config, run: Path, record: Mapping[str, Any]) -> None:
        self.where = ""
        """How to reach the dashboard, for the closing message."""
        self.identity = _identity(config, run, record)
        """Which W&B run this is. It is kept in run.json, so that a resume needs no flag."""
        self.is_online = False
        self.is_delivered = False
        """Whether `finish` has handed everything over."""
        self.lost_its_service = False
        """Whether `finish` found W&B's helper process dead, so that a new tracker may do better."""
        self._patience = 3 * PATIENCE_SECONDS
        self._next_step = 0
        self._is_finishing = False
        self._tracker: Any = None
        self._services: list[psutil.Process] = []
        self._own_services: list[psutil.Process] = []
        """Those that this tracker has started. Others serve an agent or a notebook too."""
        self._sockets: set[Path] = set()
        self._calls: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        if os.environ.get("WANDB_MODE") == "disabled":
            return
        # Waiting for the start keeps loader workers from being forked in the middle of an import.
        self._started = threading.Event()
        before = psutil.Process().children()
        self._calls.put(lambda: self._start(config, run, record))
        self._thread.start()
        self._started.wait(3 * PATIENCE_SECONDS)
        self._own_services = [child for child in psutil.Process().children() if child not in before]
        self._services = self._own_services or _inherited_services()
        with suppress(psutil.Error, ValueError):  # Windows has no such sockets
            ends = (end for child in self._services for end in child.net_connections("unix"))
            self._sockets = {Path(str(end.laddr)) for end in ends if str(end.laddr).startswith("/")}

    @property
    def is_on(self) -> bool:
        return self._thread.is_alive()

    def log(self, row: Mapping[str, float], files: Mapping[str, Path], more: bool = False) -> None:
        """Send a row and its samples. With `more`, the next call adds to the same step's row."""

        def send() -> None:
            if (step := int(row["step"])) < self._next_step:
                return
            try:
                self._tracker.log({**row, **_media(files)}, step, commit=not more)
            except Exception as error:
                self._tracker.log(dict(row), step, commit=not more)
                notice(f"W&B did not take the samples of step {step} ({first_line(error)}).")

        self._submit(send)

    def summarise(self, results: Mapping[str, Any]) -> None:
        """Put results into the W&B run's summary."""
        self._submit(lambda: self._tracker.run.summary.update(dict(results)))

    def retire_offline_copies(self, folders: list[Path]) -> None:
        """Remove earlier launches' offline folders, whose rows a sync would double.

        Each one's log is kept where `wandb sync` does not look. It alone has the system metrics,
        and whatever a recipe sent to W&B by itself.
        """

        def retire() -> None:
            for folder in folders:
                if not folder.samefile(Path(self._tracker.run.dir).parent):
                    with suppress(OSError):
                        kept = folder.with_name("replaced")
                        kept.mkdir(exist_ok=True)
                        (log,) = folder.glob("run-*.wandb")
                        log.replace(kept / f"{folder.name.removeprefix('offline-run-')}.bak")
                        shutil.rmtree(folder)

        self._submit(retire)

    def store_model(self, folder: Path, step: int, patience_seconds: float) -> None:
        """Upload `model/` as an artifact."""

        def store() -> None:
            try:
                reference = log_model(self._tracker.run, folder, step)
                when = "Once the run is synced, its" if self._tracker.run.offline else "The"
                notice(f"{when} model is in W&B as {reference}")
            except Exception as error:
                notice(f"Warning: W&B did not take {folder} ({first_line(error)}).")

        self._patience = max(self._patience, patience_seconds)
        self._submit(store)

    def finish(
        self, exit_code: int, status: str = "", is_hurried: Callable[[], bool] = bool
    ) -> None:
        """Close the run. It waits as long as W&B makes progress, and longer for a model."""

        def close() -> None:
            if status == "preempted":
                self._tracker.run.mark_preempting()
            self._tracker.run.finish(exit_code=exit_code)
            self.is_delivered = self._is_served()
            release_service(exit_code)

        self._is_finishing = True
        if self.is_on:
            self.summarise({"status": status} if status else {})
            self._submit(close)
            self._calls.put(None)
        self._wait(is_hurried)
        self.lost_its_service = not (self.is_delivered or self._is_served() or self.is_on)
        for service in self._own_services:  # one that is stuck would hold up the interpreter's exit
            with suppress(psutil.Error):
                service.kill()
        if self.lost_its_service:
            _forget_service()

    def _wait(self, is_hurried: Callable[[], bool]) -> None:
        waiting = self._calls.qsize()
        sent = self._bytes_sent()
        since = time.monotonic()
        is_announced = False
        while self.is_on:
            idle = time.monotonic() - since
            if idle > (PATIENCE_SECONDS if is_hurried() else self._patience):
                notice(
                    "W&B does not answer, so it is left behind. metrics.jsonl has every row, and "
                    "the same command with this run's --output sends those that W&B lacks."
                )
                return
            if idle > PATIENCE_SECONDS / 3 and not (is_announced or is_hurried()):
                notice("The run is saved, and waits for W&B's upload. Ctrl-C cuts that short.")
                is_announced = True
            self._thread.join(0.1)
            is_uploading = not is_hurried() and self._bytes_sent() > sent + UPLOAD_BYTES
            if is_uploading or waiting != self._calls.qsize():
                waiting = self._calls.qsize()
                sent = self._bytes_sent()
                since = time.monotonic()

    def _is_served(self) -> bool:
        """Whether W&B's service is alive and listening.

        At a SIGTERM it removes its socket and reports its runs as failed, but lives on for a while.
        """
        try:
            is_alive = all(service.status() != psutil.STATUS_ZOMBIE for service in self._services)
        except psutil.NoSuchProcess:
            return False
        return is_alive and all(socket.exists() for socket in self._sockets)

    def _bytes_sent(self) -> int:
        with suppress(psutil.Error, AttributeError):  # only Linux counts them
            return sum(service.io_counters().write_chars for service in self._services)
        return 0

    def _submit(self, call: Callable[[], None]) -> None:
        if self.is_on:
            self._calls.put(call)

    def _work(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except Exception as error:
            if self._is_served() or not self._is_finishing:  # else a new tracker takes over
                reason = first_line(error)
                notice(f"W&B failed ({reason}). Training goes on; metrics.jsonl has every row.")
        finally:
            self._started.set()

    def _start(self, config: Config, run: Path, record: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")

        if is_online():
            try:
                self._open(config, run, record, mode="online", resume="allow")
                self._next_step = self._tracker.run.step
                self.where = self._tracker.run.url
                self.is_online = True
                self.identity["entity"] = self._tracker.run.entity
            except Exception as error:
                notice(f"W&B cannot be reached ({first_line(error)}), so it logs offline.")
                release_service()
        if not self.where:
            self._open(config, run, record, mode="offline")
            self.identity["offline"] = str(Path(self._tracker.run.dir).parent)
            self.where = f"offline; upload with `wandb sync {shell_word(self.identity['offline'])}`"
        self._tracker.run.summary["status"] = "running"
        self._started.set()

    def _open(self, config: Config, run: Path, record: Mapping[str, Any], **options: Any) -> None:
        import wandb

        patience = float(os.environ.get("WANDB_INIT_TIMEOUT", PATIENCE_SECONDS))
        self._tracker = WandBTracker(
            self.identity["project"],
            **{name: self.identity[name] for name in ("id", "name", "entity", "group", "tags")},
            job_type=os.environ.get("WANDB_JOB_TYPE") or config.recipe,
            dir=os.environ.get("WANDB_DIR") or run,
            reinit="create_new" if wandb.run else "default",  # beside a run of the caller's
            settings=wandb.Settings(console="off", init_timeout=patience),
            **options,
        )
        self._tracker.start()
        facts = {name: record[name] for name in ("recipe", "git", "hardware")}
        settings = config.model_dump(mode="json") | facts
        self._tracker.run.config.update(settings, allow_val_change=True)
        self._tracker.run.define_metric("step")
        self._tracker.run.define_metric("*", step_metric="step")


def _inherited_services() -> list[psutil.Process]:
    """Return the service that WANDB_SERVICE names, as it does in a sweep's trial."""
    if owner := re.match(r"\d+-(\d+)-", os.environ.get("WANDB_SERVICE", "")):
        with suppress(psutil.Error):
            children = psutil.Process(int(owner[1])).children()
            return [child for child in children if child.name().startswith("wandb-core")]
    return []


def _forget_service() -> None:
    """Have the library drop its connection to a dead service, so that it starts a new one."""
    import wandb

    with suppress(Exception, SystemExit):  # it exits with the service's status
        wandb.teardown()
    os.environ.pop("WANDB_SERVICE", None)
    wandb.run = None  # which could not be finished, and would keep the library from logging in


def _identity(config: Config, run: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    """Choose the W&B run by the settings, then the `WANDB_*` variables, then the last launch."""
    variable = os.environ.get
    last = record.get("wandb", {})
    tags = config.wandb_tags or [tag for tag in variable("WANDB_TAGS", "").split(",") if tag]
    asked = {
        "id": variable("WANDB_RUN_ID"),
        "project": config.wandb_project or variable("WANDB_PROJECT"),
        "entity": config.wandb_entity or variable("WANDB_ENTITY"),
        "group": config.wandb_group or variable("WANDB_RUN_GROUP"),
        "name": config.wandb_name or variable("WANDB_NAME"),
        "tags": list(tags),
    }
    defaults = {"id": record["id"], "name": run.absolute().name, **default_project()}
    return {name: value or last.get(name) or defaults.get(name) for name, value in asked.items()}


def offline_copies(run: Path, record: Mapping[str, Any]) -> list[Path]:
    """Return the offline folders of this run's earlier launches, also under WANDB_DIR."""
    last = record.get("wandb", {})
    folders = {*run.glob("wandb/offline-run-*"), Path(last.get("offline", run))}
    ids = (last.get("id", record["id"]), record.get("copied_from"))
    return [
        folder
        for folder in folders
        if folder.name.startswith("offline-run-")
        and any((folder / f"run-{id_}.wandb").is_file() for id_ in ids)
    ]


def _media(files: Mapping[str, Path]) -> dict[str, Any]:
    """Make W&B's objects for sample files. One that a table shows is not logged twice."""
    import wandb

    kinds: dict[str, Any] = {".wav": wandb.Audio, ".ogg": wandb.Audio, ".png": wandb.Image}
    shown = {p.name: kinds[p.suffix](str(p)) for p in files.values() if p.suffix in kinds}
    tables = {}
    in_tables = set()
    for name, path in files.items():
        if path.suffix == ".csv":
            with path.open(encoding="utf-8", newline="") as file:
                header, *rows = csv.reader(file)
            in_tables |= {cell for row in rows for cell in row}
            columns = [_typed(column, shown) for column in zip(*rows, strict=False)]
            cells = list(map(list, zip(*columns, strict=True)))
            tables[name] = wandb.Table(list[Any](header), cells, allow_mixed_types=True)
    alone = shown.keys() - in_tables
    return tables | {name: shown[path.name] for name, path in files.items() if path.name in alone}


def _typed(column: Sequence[str], shown: Mapping[str, Any]) -> list[Any]:
    """Return a CSV's column as numbers, if that loses nothing, as it would of the label 007."""
    filled = [cell for cell in column if cell not in ("", "nan")]
    if filled and all(PLAIN_NUMBER.fullmatch(cell) for cell in filled):
        return [json.loads(cell) if cell not in ("", "nan") else None for cell in column]
    return [shown.get(cell) or unescape_cell(cell) for cell in column]
