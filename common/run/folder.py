"""Claiming a run folder, recording what a run is, and refusing to resume it as something else."""

import inspect
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from platform import python_version
from typing import Any

from filelock import FileLock, Timeout

from common.core.config import ADJUSTABLE, PATH, Config, flag
from common.core.environment import TYPED_COMMAND
from common.core.errors import UserError
from common.core.storage import PARTIAL, read_json, write_file, write_json, writing
from common.run.config_layers import resolve, to_yaml

FORMAT = 1
LOCK, HOLDER = ".lock", ".holder"
SECONDS_FOR_SHARED_DISK = 5
LIBRARIES = ("lockstep-recipes", "torch", "accelerate", "datasets", "numpy", "wandb")


class RunFolder:
    """A run's folder, which the main process holds from `claim` to `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record: dict[str, Any] = {}
        """The content of run.json; empty for a new run."""
        self.stored: Config | None = None
        self.skipped_files: dict[str, str] = {}
        self._made: list[Path] = []
        # The system drops this lock with its holder, so a dead run never blocks.
        self._lock = FileLock(path / LOCK)

    def claim(self, config: Config) -> None:
        """Make and lock the folder, and read what it holds of an earlier launch."""
        path = self.path
        if (path / "run.json").is_file():  # before the lock, which is a write
            check_origin(path, read_json(path / "run.json"), config.recipe)
        with writing(path, UserError):
            if path.exists() and not (path / "run.json").is_file() and not _is_empty(path):
                raise UserError(
                    f"{path} holds something other than a run. Give --output a new or empty folder."
                )
            self._made = [p for p in (path, *path.parents) if not p.exists()]
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            try:
                self._lock.acquire(timeout=3)  # a killed launcher's processes may still be saving
            except Timeout:
                holder = (path / HOLDER).read_text() if (path / HOLDER).exists() else "a process"
                raise UserError(
                    f"{path} is in use by {holder}. Stop that run, or choose another --output."
                ) from None
            since = f"{datetime.now():%Y-%m-%d %H:%M:%S}"
            (path / HOLDER).write_text(f"pid {os.getpid()} on {socket.gethostname()} since {since}")
        if (path / "run.json").exists():
            self.record = read_json(path / "run.json")
            if (path / "config.yaml").exists():
                self.stored = resolve(type(config), {}, path / "config.yaml")

    def holder(self) -> str | None:
        """Return the claim as this machine sees it. A network disk may be slow to show it."""
        for _ in range(SECONDS_FOR_SHARED_DISK):
            with suppress(OSError):
                list(self.path.parent.iterdir())  # which refreshes NFS's idea of the folder
                return (self.path / HOLDER).read_text()
            time.sleep(1)
        return None

    def release(self) -> None:
        """Give up the folder. A command that failed before it began leaves none behind."""
        if not self._lock.is_locked:
            return
        with suppress(OSError):
            (self.path / HOLDER).unlink(missing_ok=True)
            if not self.record:
                (self.path / LOCK).unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()
        self._lock.release()

    def check_settings(self, config: Config) -> None:
        """Refuse a change to anything that shapes training, other than more steps."""
        if self.stored is None:
            return
        free = {*config.marked(ADJUSTABLE), "steps"}
        if config.init_from is None:
            free.add("init_from")
        was, now = self.stored.model_dump(mode="json"), config.model_dump(mode="json")
        changed = [name for name in now if name not in free and was[name] != now[name]]
        if config.epochs is None and now["steps"] is not None and now["steps"] < was["steps"]:
            changed.append("steps")
        if changed:
            self._refuse("; ".join(f"{flag(n)} was {was[n]}, now {now[n]}" for n in changed))

    def check_data(self, config: Config, fingerprint: Mapping[str, str]) -> None:
        """Refuse other training or validation data than the run has had."""
        if self.stored is None:
            return
        was, now = self.record["data_fingerprint"], fingerprint
        changed = [
            f"the {name} data differs (was {was.get(name)}; now {now.get(name)})"
            for name in sorted({*was, *now})
            if was.get(name) != now.get(name)
        ]
        if changed:
            self._refuse("; ".join(changed))
        self.check_settings(config.model_copy(update={"epochs": None}))

    def _refuse(self, difference: str) -> None:
        raise UserError(
            f"{self.path} is another experiment: {difference}. Resume it as it was (--config "
            f"{self.path / 'config.yaml'}), or start a new run from its weights with --init-from "
            f"{self.path} and another --output."
        )

    def is_finished(self, config: Config) -> bool:
        same_length = self.stored is not None and self.stored.steps == config.steps
        return same_length and (self.path / "results.json").exists()

    def begin(
        self, config: Config, hardware: dict[str, Any], fingerprint: Mapping[str, str]
    ) -> None:
        """Record this launch. The top of run.json describes the latest, `launches` lists all."""
        launch = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": TYPED_COMMAND,
            "git": _git_state(config),
            "versions": _versions(),
            "hardware": hardware,
        }
        self.note(
            format=FORMAT,
            recipe=config.recipe,
            id=self.record.get("id") or secrets.token_hex(6),
            **launch,
            data_fingerprint=dict(fingerprint),
            skipped_files=self.skipped_files,
            launches=[*self.record.get("launches", []), launch],
        )
        (self.path / "results.json").unlink(missing_ok=True)
        self.store(config)

    def note(self, **entries: Any) -> None:
        write_json(self.path / "run.json", self.record | entries)
        self.record |= entries

    def store(self, config: Config) -> None:
        write_file(self.path / "config.yaml", to_yaml(self.storable(config)))

    def storable(self, config: Config) -> Config:
        """Return the settings as they should be given again: from any folder, without a pause."""
        changes: dict[str, Any] = {"stop_at": None, "max_minutes": None, "profile": False}
        if self.stored and config.init_from is None:
            changes["init_from"] = self.stored.init_from
        for name in config.marked(PATH):
            if (value := getattr(config, name)) and Path(value).exists():
                changes[name] = str(Path(value).absolute())
        return config.model_copy(update=changes)


def run_path(config: Config) -> Path:
    """Return the run's folder. A sweep's trial has one by its W&B id, so that it can resume."""
    trial = os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")
    if not trial:
        return Path(config.output or new_run_path(config.recipe))
    parent = Path(config.output or Path("runs", f"{config.recipe}-{os.environ['WANDB_SWEEP_ID']}"))
    return parent if parent.name == trial else parent / trial


def new_run_path(recipe: str) -> Path:
    """Make a new folder's name, with a random end for commands that start in the same second."""
    return Path("runs", f"{recipe}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def check_origin(path: Path, record: Any, recipe: str | None = None) -> None:
    """Check that run.json or model.json is ours, of a known format, and of any given recipe."""
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{path} holds something other than a Lockstep run. Choose another folder.")
    if record["format"] > FORMAT:
        raise UserError(
            f"{path} has format {record['format']}, newer than this Lockstep reads. Upgrade it."
        )
    if recipe and record.get("recipe") != recipe:
        raise UserError(f"{path} is a run of the {record.get('recipe')} recipe, not of {recipe}.")


def _is_empty(path: Path) -> bool:
    """Whether a folder holds no more than a command leaves that is killed before run.json."""
    ours = (LOCK, HOLDER, f".run.json{PARTIAL}", ".DS_Store")
    return path.is_dir() and all(entry.name in ours for entry in path.iterdir())


def _git_state(config: Config) -> dict[str, Any]:
    """Return the commit of the checkout that holds the recipe, if one does."""
    try:
        git = ["git", "--no-optional-locks", "-C", str(Path(inspect.getfile(type(config))).parent)]
        commit, changes = (
            subprocess.run([*git, *words], capture_output=True, text=True, check=True, timeout=20)
            for words in (["rev-parse", "HEAD"], ["status", "--porcelain", "--untracked-files=no"])
        )
    except (OSError, TypeError, subprocess.SubprocessError):
        return {"commit": None, "dirty": None}
    return {"commit": commit.stdout.strip(), "dirty": bool(changes.stdout)}


def _versions() -> dict[str, str]:
    versions = {"python": python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
