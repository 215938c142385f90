"""Checkpoints: each a folder that is whole or absent, and that proves it by checksums."""

import io
import json
import math
import re
import shutil
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from common.core.console import notice
from common.core.errors import UserError
from common.core.storage import PARTIAL, partial_name, sync_folder, write_synced, writing
from common.settings.config import Config

MANIFEST = "manifest.json"


@dataclass
class Progress:
    """Where a run stands. With the learner's state, it is all that a resume needs."""

    micro_batch_size: int
    asked_micro_batch_size: int | None = None
    """What the settings asked for, before any halving."""
    step: int = 0
    reported_step: int = 0
    """The last step whose logging and validation are done. A signal may come in between."""
    window: dict[str, list[float]] = field(default_factory=dict)
    """name -> [sum, count] since the last logged row."""
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    best_remarks: list[str] = field(default_factory=list)
    best_estimate: str = ""
    """The best validation's headline, as JSON."""
    validations_since_best: int = 0
    best_behind_start: float | None = None
    """The best score of training while the start leads, with higher as better."""

    def gives_up(self, config: Config) -> bool:
        """Whether `--give-up-at` has come, with step 0 still the best."""
        return self.best_step == 0 and self.step >= (config.give_up_at or math.inf)

    def is_done(self, config: Config) -> bool:
        """Whether the run has ended: by its length, its patience, or by giving up."""
        is_out_of_patience = self.validations_since_best >= (config.patience or math.inf)
        is_at_end = self.step >= (config.steps or math.inf)
        return is_at_end or is_out_of_patience or self.gives_up(config)


class Damaged(Exception):
    """A checkpoint is not what was written."""


class Checkpoints:
    """The `checkpoints/` folder of a run."""

    def __init__(self, run: Path, pinned: int | None = None) -> None:
        self.folder = run / "checkpoints"
        self.pinned = pinned
        """A step whose checkpoint is never pruned: the end of a run that is being extended."""

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order."""
        found = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def save(self, state: dict[str, Any], progress: Progress, keep: int) -> None:
        """Write a checkpoint beside its final name, sync it and rename it. Then prune old ones."""
        final = self.path(progress.step)
        partial = partial_name(final)
        with writing(final):
            if final.exists():  # saved before its validation: the weights are the same
                self._update_progress(final, progress)
            else:
                try:
                    _write(partial, state, progress)
                    partial.rename(final)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
            sync_folder(self.folder)
            self.prune(keep, progress.best_step)

    def _update_progress(self, final: Path, progress: Progress) -> None:
        manifest = json.loads((final / MANIFEST).read_bytes())
        partial = partial_name(final / MANIFEST)
        write_synced(partial, _manifest(manifest["files"], progress))
        partial.replace(final / MANIFEST)

    def prune(self, keep: int, best_step: int | None) -> None:
        """Remove all but the newest checkpoints, the best one and any that is pinned."""
        for step in self.steps()[:-keep]:
            if step not in (best_step, self.pinned):
                # Renamed first, or a kill could leave half a checkpoint.
                self.path(step).rename(self.folder / f".old-{step}{PARTIAL}")
        for leftover in self.folder.glob(f".*{PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)

    def load(self, step: int, with_optimizer: bool = True) -> tuple[dict[str, Any], Progress]:
        """Read a checkpoint, or raise `Damaged` if it is not what was written."""
        folder = self.path(step)
        state = dict[str, Any]()
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest.pop("checksum") != _checksum(manifest):
                raise Damaged(f"{MANIFEST} does not match its own checksum")
            progress = Progress(**manifest["progress"])
            for name, checksum in manifest["files"].items():
                if name == "optimizer.pt" and not with_optimizer:
                    continue
                content = (folder / name).read_bytes()
                if sha256(content).hexdigest() != checksum:
                    raise Damaged(f"{name} does not match its checksum")
                state[Path(name).stem] = _decode(name, content)
        except FileNotFoundError as error:
            raise Damaged(f"{Path(error.filename).name} is missing") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"it cannot be read ({error})") from None
        return state, progress

    def load_newest(self) -> tuple[dict[str, Any], Progress]:
        """Read the newest whole checkpoint. Newer, damaged ones are set aside, not deleted."""
        damaged = []
        for step in reversed(self.steps()):
            try:
                found = self.load(step)
            except Damaged as error:
                notice(f"Warning: {self.path(step)} is damaged: {error}.")
                damaged.append(self.path(step))
                continue
            for path in damaged:
                aside = path.with_name(f"damaged-{path.name}")
                with writing(aside):
                    shutil.rmtree(aside, ignore_errors=True)
                    path.rename(aside)
            return found
        raise UserError(
            f"{self.folder} holds no usable checkpoint, though the run has saved some. Restore one "
            "from a copy, or start again with another --output."
        )


def _write(folder: Path, state: dict[str, Any], progress: Progress) -> None:
    folder.mkdir(parents=True)
    files = {}
    for part, value in state.items():
        name = f"{part}.pt" if part == "optimizer" else f"{part}.safetensors"
        content = _encode(name, value)
        files[name] = sha256(content).hexdigest()
        write_synced(folder / name, content)
    write_synced(folder / MANIFEST, _manifest(files, progress))
    sync_folder(folder)


def _manifest(files: dict[str, str], progress: Progress) -> bytes:
    manifest: dict[str, Any] = {"progress": asdict(progress), "files": files}
    return json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=2).encode()


def _checksum(manifest: dict[str, Any]) -> str:
    return sha256(json.dumps(manifest).encode()).hexdigest()


def _encode(name: str, value: Any) -> bytes:
    if name.endswith(".safetensors"):
        return safetensors.torch.save(value)
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _decode(name: str, content: bytes) -> Any:
    if name.endswith(".safetensors"):
        return safetensors.torch.load(content)
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
