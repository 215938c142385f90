"""Claiming a run folder, recording what a run is, and refusing to resume it as something else."""

import json
import os
import secrets
import shutil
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

import yaml
from filelock import FileLock, Timeout

from common.core.console import flag, notice, shell_word
from common.core.environment import TYPED_COMMAND
from common.core.errors import UserError
from common.core.shipped import PACKAGE
from common.core.storage import PARTIAL, read_json, remove_partials, write_file, write_json, writing
from common.models.exported import FORMAT
from common.models.trained_on import Ancestry
from common.run.migrations import read_record, stored_config
from common.run.script import Script
from common.settings.config import Config
from common.settings.files import to_yaml
from common.settings.sections import ADJUSTABLE, PATH

FILES = "source"
"""The part of a fingerprint that digests the files of a recipe which gives no digest itself."""
LOCK = ".lock"
HOLDER = ".holder"
EXPORTED_FILES = ("model.safetensors", "config.yaml", "model.json")
SECONDS_FOR_SHARED_DISK = 5
LIBRARIES = ("lockstep-recipes", "torch", "accelerate", "datasets", "numpy", "wandb")


class RunFolder:
    """A run's folder, which the main process holds from `claim` to `release`."""

    def __init__(self, path: Path, script: Script) -> None:
        self.path = path
        self.script = script
        self.record: dict[str, Any] = {}
        """The content of run.json; empty for a new run."""
        self.stored: Config | None = None
        self.inputs: list[dict[str, Any]] = []
        """What a recipe of the user's own calls its network with."""
        self.skipped_files: dict[str, str] = {}
        self.choice: Mapping[str, Any] = {}
        """The defaults that the `auto` preset chose."""
        self.fold: Mapping[str, Any] | None = None
        """What a fold of a cross-validation holds out."""
        self.fitted: Mapping[str, Any] = {}
        """The settings that `--fit-minutes` chose."""
        self.ancestry = Ancestry()
        """What the runs that this one starts from have learned."""
        self.is_copy = False
        """Whether the run was copied here from a folder that still holds it."""
        self._made: list[Path] = []
        # The system drops this lock with its holder, so a dead run never blocks.
        self._lock = FileLock(path / LOCK)

    def claim(self, config: Config) -> None:
        """Make and lock the folder, and read what it holds of an earlier launch."""
        path = self.path
        if (path / "run.json").is_file():  # before the lock, which is a write
            self.script.check(path, read_record(path / "run.json", path), config.recipe)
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
            self.record = read_record(path / "run.json", path)
            if (path / "config.yaml").exists():
                self.stored = stored_config(type(config), path / "config.yaml")
            self.is_copy = self._has_original()
        for folder in (path, path / "model", path / "samples", *path.glob("samples/*")):
            remove_partials(folder)

    @property
    def fitted_before(self) -> dict[str, Any]:
        """What `--fit-minutes` stands for in a run that exists."""
        if self.stored is None:
            return {}
        return self.record.get("fitted", {}) | {"steps": self.stored.steps, "epochs": None}

    def _has_original(self) -> bool:
        location = self.record.get("location")
        with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
            location = (
                location or yaml.safe_load((self.path / "config.yaml").read_bytes())["output"]
            )
            original = json.loads(Path(location, "run.json").read_bytes())
            return original["id"] == self.record["id"] and not self.path.samefile(location)
        return False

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
        was = self.stored.model_dump(mode="json")
        now = config.model_dump(mode="json")
        changed = [name for name in now if name not in free and was[name] != now[name]]
        if config.epochs is None and now["steps"] is not None and now["steps"] < was["steps"]:
            changed.append("steps")
        if changed:
            self._refuse("; ".join(f"{flag(n)} was {was[n]}, now {now[n]}" for n in changed))

    def check_data(self, config: Config, fingerprint: Mapping[str, str]) -> None:
        """Refuse other training or validation data than the run has had."""
        if self.stored is None:
            return
        was = self.record["data_fingerprint"]
        now = dict(fingerprint)
        if "pretrained" not in was:  # then its checkpoints hold the frozen weights too
            now.pop("pretrained", None)
        if FILES not in was:
            now.pop(FILES, None)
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
            f"{shell_word(self.path / 'config.yaml')}), or start a new run from its weights with "
            f"--init-from {shell_word(self.path)} and another --output."
        )

    def is_finished(self, config: Config) -> bool:
        """Whether the run has already ended, at the length that these settings ask for."""
        same_length = self.stored is not None and self.stored.steps == config.steps
        return same_length and (self.path / "results.json").exists()

    def lacks(self, config: Config, test_fingerprint: str | None) -> str | None:
        """Say what a finished run still has to do, if anything."""
        if not all((self.path / "model" / name).is_file() for name in EXPORTED_FILES):
            return "its model/ is missing, and is exported again"
        if test_fingerprint is None:
            return None
        if "test_fingerprint" in self.record:
            is_new = self.record["test_fingerprint"] != test_fingerprint
        else:
            is_new = self.stored is None or self.stored.test_data != self.storable(config).test_data
        return "it has other test data, which is evaluated now" if is_new else None

    def begin(
        self, config: Config, hardware: dict[str, Any], fingerprint: Mapping[str, str]
    ) -> None:
        """Record this launch. The top of run.json describes the latest, `launches` lists all."""
        launch = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": TYPED_COMMAND,
            "git": _git_state(self.script),
            "versions": _versions(),
            "hardware": hardware,
        }
        if self.is_copy:
            self._become_own_run()
        if not self.is_finished(config):
            self._keep_finished_state()
        self.note(
            location=str(self.path.absolute()),
            format=FORMAT,
            recipe=config.recipe,
            script=self.script.entry,
            id=self.record.get("id") or secrets.token_hex(6),
            **launch,
            data_fingerprint=dict(fingerprint),
            skipped_files=self.skipped_files,
            **({"inputs": self.inputs} if self.inputs else {}),
            **self._choices(config),
            **self.ancestry.record,
            launches=[*self.record.get("launches", []), launch],
        )
        self.ancestry.save(self.path)
        self.store(config)

    def find_ancestry(self, config: Config) -> Ancestry:
        """Read a new run's ancestors. One that exists keeps what it had, since they may be gone."""
        if not self.record:
            return Ancestry.of(config)
        if "pretrained" in self.record or not (self.path / "model/model.json").is_file():
            return Ancestry.load(self.path, self.record)
        about = read_record(self.path / "model/model.json", self.path)
        return Ancestry(pretrained=about.get("pretrained", ()))

    def _choices(self, config: Config) -> dict[str, Any]:
        entries: dict[str, Any] = {"fold": self.fold} if self.fold else {}
        if self.fitted:
            entries["fitted"] = self.fitted
        if not self.record and (self.choice or config.preset == "auto"):
            entries["auto"] = self.choice
        return entries

    def _become_own_run(self) -> None:
        """Give a copy its own id, so that it never writes into the original's W&B run."""
        notice(f"{self.path} is a copy of another run, and goes on as a run of its own.")
        original = self.record.get("wandb", {})
        team = {name: original.get(name) for name in ("project", "entity", "group", "tags")}
        copied_from = original.get("id") or self.record["id"]
        self.record |= {"id": secrets.token_hex(6), "wandb": team, "copied_from": copied_from}

    def _keep_finished_state(self) -> None:
        """Before a finished run is extended, set its model and results aside, and pin its end."""
        results = self.path / "results.json"
        if not results.is_file():
            return
        step = read_json(results)["step"]
        kept = self.path / "finished" / f"step-{step:08d}"
        with writing(kept):
            kept.mkdir(parents=True, exist_ok=True)
            if (self.path / "model").is_dir():
                shutil.copytree(self.path / "model", kept / "model", dirs_exist_ok=True)
            self.note(extended_from=step)
            results.replace(kept / "results.json")
        notice(f"The model and results of step {step} stay in {kept}.")

    def note(self, **entries: Any) -> None:
        """Add entries to run.json."""
        write_json(self.path / "run.json", self.record | entries)
        self.record |= entries

    def store(self, config: Config) -> None:
        """Write the settings to config.yaml."""
        write_file(self.path / "config.yaml", to_yaml(self.storable(config)))

    def storable(self, config: Config) -> Config:
        """Return the settings as they should be given again: from any folder, without a pause."""
        changes: dict[str, Any] = dict.fromkeys(("stop_at", "max_minutes", "fit_minutes"))
        changes["profile"] = False
        if self.stored and config.init_from is None:
            changes["init_from"] = self.stored.init_from
        if self.stored and config.test_data is None and (self.path / "results.json").exists():
            changes["test_data"] = self.stored.test_data  # which the results are of
        for name in config.marked(PATH):
            paths = [str(Path(p).absolute()) if Path(p).exists() else p for p in config.paths(name)]
            if paths:
                changes[name] = paths[0] if isinstance(getattr(config, name), str) else tuple(paths)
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


def _is_empty(path: Path) -> bool:
    """Whether a folder holds no more than a command leaves that is killed before run.json."""
    lockstep_files = (LOCK, HOLDER, f".run.json*{PARTIAL}", ".DS_Store")
    return path.is_dir() and all(any(map(entry.match, lockstep_files)) for entry in path.iterdir())


def _git_state(script: Script) -> dict[str, Any]:
    """Return the commit of the checkout that holds the recipe, if one does."""
    try:
        git = [
            "git",
            "--no-optional-locks",
            "-C",
            str(script.path.parent if script.path else PACKAGE),
        ]
        commit, changes = (
            subprocess.run([*git, *words], capture_output=True, text=True, check=True, timeout=20)
            for words in (["rev-parse", "HEAD"], ["status", "--porcelain", "--untracked-files=no"])
        )
    except (OSError, subprocess.SubprocessError):
        return {"commit": None, "dirty": None}
    return {"commit": commit.stdout.strip(), "dirty": bool(changes.stdout)}


def _versions() -> dict[str, str]:
    versions = {"python": python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
