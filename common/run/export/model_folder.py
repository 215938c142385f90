"""The `model/` folder: all that inference needs, wherever it is copied."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor, nn

from common.core.console import notice
from common.core.errors import UserError
from common.core.storage import read_json, write_file, write_json
from common.models.exported import FORMAT, WEIGHTS, Exported, read_weights
from common.models.sharing import local_path
from common.models.trained_on import LOCAL, was_hub_id
from common.run.checkpoint import Checkpoints, Damaged
from common.run.export.card import CARD, model_card, without_private
from common.run.migrations import read_record, stored_config
from common.run.script import Script
from common.settings.config import Config
from common.settings.files import to_yaml
from common.settings.sections import PATH

C = TypeVar("C", bound=Config)

UNFINISHED = ".model-to-be"
"""Until there is a `model/`, this folder of a run has all of it that the checkpoints lack."""


def export(
    run: Path,
    config: Config,
    weights: dict[str, Tensor],
    step: int,
    assets: Mapping[str, Any],
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Write `model/`. `notes` are further entries of model.json."""
    write_model(run / "model", config, weights, step, assets, notes or {})
    shutil.rmtree(run / UNFINISHED, ignore_errors=True)


def write_model(
    folder: Path,
    config: Config,
    weights: dict[str, Tensor],
    step: int,
    assets: Mapping[str, Any],
    notes: Mapping[str, Any],
) -> None:
    """Write the files of `model/` into a folder."""
    write_file(folder / "config.yaml", to_yaml(without_private(config)))
    write_file(folder / WEIGHTS, safetensors.torch.save(weights))
    about = {"format": FORMAT, "recipe": config.recipe, "step": step, "assets": dict(assets)}
    write_json(folder / "model.json", about | dict(notes))


def read_export(
    run: Path, kind: type[C], script: Script, restore: Callable[[Exported[C]], nn.Module]
) -> Exported[C]:
    """Open a run folder, its `model/` folder, a checkpoint, a W&B artifact or a Hub model."""
    path = local_path(run)
    folder = model_folder(path)
    about = read_record(folder / "model.json", run)
    script.check(run, about, kind.recipe)
    config = _with_paths_of_run(stored_config(kind, folder / "config.yaml"), folder)
    newer, step = newer_weights(path, folder, about)
    remark = ""
    if (path / "run.json").is_file() and not (path / "results.json").exists():
        source = "its checkpoint" if newer else "its model/"
        remark = f"{run} is unfinished, so this uses {source} of step {step:,}."
        notice(remark)
    about = about | {"step": step}
    return Exported(config, about["assets"], folder, restore, newer, about, remark)


def _with_paths_of_run(config: C, folder: Path) -> C:
    """Put back the paths that `model/` lacks, if it lies in its run."""
    run = folder.resolve().parent
    if not all((run / name).is_file() for name in ("run.json", "config.yaml")):
        return config
    private = stored_config(type(config), run / "config.yaml")
    paths = {
        name: getattr(private, name)
        for name, value in config
        if name in config.marked(PATH) or LOCAL + name in str(value) or name == "init_from"
    }
    return config.model_copy(update=paths)


def public_config(saved: Exported[C]) -> C:
    """Return the settings that others may see. They do not depend on the current folder."""
    config = stored_config(type(saved.config), saved.folder / "config.yaml")
    if saved.about.get("holds_paths"):
        return without_private(config, partial(was_hub_id, saved.folder))
    return config


def card_of(saved: Exported[Any]) -> str:
    """Return the folder's card, which the user may have edited, or a new one for other weights."""
    if (saved.folder / CARD).is_file() and not saved.newer:
        return (saved.folder / CARD).read_text(encoding="utf-8")
    return model_card(public_config(saved), saved.about, {})


def _is_checkpoint(path: Path) -> bool:
    return path.name.startswith("step-") and (path.resolve().parents[1] / "run.json").is_file()


def newer_weights(
    path: Path, folder: Path, about: Mapping[str, Any]
) -> tuple[dict[str, Tensor], int]:
    """Return the weights and step of a checkpoint that is named, or of an unfinished run's best."""
    nothing: tuple[dict[str, Tensor], int] = {}, about.get("step", 0)
    checkpoints = Checkpoints(folder.parent)
    step = None
    if _is_checkpoint(path) and folder != path and folder.parent != path:
        step = int(path.name.removeprefix("step-"))
    elif path == folder or "chooses_best" not in about or (path / "results.json").exists():
        return nothing
    elif not (path / "run.json").is_file() or read_json(path / "run.json").get("extended_from"):
        return (
            nothing  # the end of its first schedule is the better model until the second has ended
        )
    for _ in range(3):  # training may prune a checkpoint while it is being read
        try:
            if step is None and not checkpoints.steps():
                break
            state, progress = checkpoints.load(
                step or checkpoints.steps()[-1], with_optimizer=False
            )
            if step is None and about["chooses_best"] and progress.best_step is not None:
                state, progress = checkpoints.load(progress.best_step, with_optimizer=False)
            if step is None and progress.step <= about["step"]:
                break
            prefixes = tuple(about.get("exported") or read_weights(folder / WEIGHTS))
            weights = state["model"] | state.get("average", {})
            return {
                name: tensor for name, tensor in weights.items() if name.startswith(prefixes)
            }, progress.step
        except Damaged as error:
            problem = error
    else:
        if step or folder.name == UNFINISHED:
            raise UserError(f"The checkpoint of {path} is damaged: {problem}. Name another.")
    return nothing


def exported_weights(run: Path) -> tuple[dict[str, Tensor], int] | None:
    """Return the weights in a run's `model/` and their step, or None unless it is whole."""
    try:
        if (run / "model" / "config.yaml").is_file():
            step = read_json(run / "model" / "model.json")["step"]
            return read_weights(run / "model" / WEIGHTS), step
    except (UserError, KeyError, TypeError):
        pass
    return None


def model_folder(run: Path) -> Path:
    """Return the folder with the model.json of a run, of its `model/` or of a checkpoint."""
    for folder in (run / "model", run):
        if (folder / "model.json").is_file():
            return folder
    if run.is_dir() and _is_checkpoint(run):
        return model_folder(run.resolve().parents[1])
    if (run / UNFINISHED / "model.json").is_file() and Checkpoints(run).steps():
        return run / UNFINISHED
    if (run / "run.json").is_file():
        raise UserError(f"{run} has no model yet. It has one from its first checkpoint on.")
    problem = "is not a run folder or its model/ folder" if run.exists() else "does not exist"
    raise UserError(f"{run} {problem}. Give the --output of a training run.")
