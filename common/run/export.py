"""The `model/` folder: all that inference needs, wherever it is copied."""

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Generic, TypeVar

import safetensors.torch
from torch import Tensor, nn

from common.core.config import Config
from common.core.console import notice
from common.core.devices import default_device
from common.core.errors import UserError, first_few
from common.core.evaluation import Evaluator
from common.core.storage import read_json, write_file, write_json
from common.data.intake import intake
from common.data.reading import Reading, inherit_options
from common.run.artifacts import local_path
from common.run.card import CARD, model_card
from common.run.checkpoint import Checkpoints, Damaged
from common.run.config_layers import resolve, to_yaml
from common.run.folder import FORMAT, check_origin

C = TypeVar("C", bound=Config)
M = TypeVar("M", bound=nn.Module)

WEIGHTS = "model.safetensors"
UNFINISHED = ".model-to-be"
"""Until there is a `model/`, this folder of a run has all of it that the checkpoints lack."""


@dataclass(frozen=True)
class Exported(Generic[C]):
    """A `model/` folder, opened: the run's settings, its assets, and where its weights lie."""

    config: C
    assets: Mapping[str, Any]
    folder: Path
    newer: Mapping[str, Tensor] = field(default_factory=dict)
    """A checkpoint's weights, which take the place of those in the folder."""
    about: Mapping[str, Any] = field(default_factory=dict)
    """The content of model.json, with the step of these weights."""

    @property
    def card(self) -> str:
        """The folder's card, which the user may have edited, or a new one for other weights."""
        if (self.folder / CARD).is_file() and not self.newer:
            return (self.folder / CARD).read_text(encoding="utf-8")
        return model_card(self.config, self.about, {})

    @property
    def weights(self) -> dict[str, Tensor]:
        return read_weights(self.folder / WEIGHTS) | dict(self.newer)

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(default_device(), self.config.seed)

    @cached_property
    def digest(self) -> str:
        """Tells these weights from any others."""
        if self.newer:
            return sha256(safetensors.torch.save(self.weights)).hexdigest()[:16]
        with (self.folder / WEIGHTS).open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:16]

    def load_into(self, model: M, prefix: str = "") -> M:
        """Load the weights into `model`, and return it in eval mode on the best device.

        `prefix` is what their names began with, where `model` was a part of a larger one.
        """
        weights = self.weights
        if broken := [name for name, tensor in weights.items() if tensor.isnan().any()]:
            raise UserError(
                f"{self.folder / WEIGHTS} holds values that are not numbers, in "
                f"{first_few(broken, 2)}. Delete model/, and the run's own command exports it "
                f"again."
            )
        try:
            model.load_state_dict({n.removeprefix(prefix): t for n, t in weights.items()})
        except RuntimeError:
            raise UserError(
                f"{self.folder / WEIGHTS} does not fit the config.yaml beside it. Restore both."
            ) from None
        return model.requires_grad_(False).eval().to(default_device())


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
    write_file(folder / "config.yaml", to_yaml(config))
    write_file(folder / WEIGHTS, safetensors.torch.save(weights))
    about = {"format": FORMAT, "recipe": config.recipe, "step": step, "assets": dict(assets)}
    write_json(folder / "model.json", about | dict(notes))


def read_export(run: Path, kind: type[C], reading: Reading | None = None) -> Exported[C]:
    """Open a run folder, its `model/` folder, a checkpoint, a W&B artifact or a Hub model.

    `reading` takes over how the run read its own data, where the command does not say.
    """
    path = local_path(run)
    folder = model_folder(path)
    about = read_json(folder / "model.json")
    check_origin(run, about, kind.recipe)
    config = resolve(kind, {}, folder / "config.yaml")
    if reading:
        inherit_options(reading, config, about["assets"])
    else:
        intake().file_column = intake().file_column or config.file_column
    newer, step = _newer_weights(path, folder, about)
    return Exported(config, about["assets"], folder, newer, about | {"step": step})


def _is_checkpoint(path: Path) -> bool:
    return path.name.startswith("step-") and (path.resolve().parents[1] / "run.json").is_file()


def _newer_weights(
    path: Path, folder: Path, about: Mapping[str, Any]
) -> tuple[dict[str, Tensor], int]:
    """Return the weights and step of a checkpoint that is named, or of an unfinished run's best."""
    nothing: tuple[dict[str, Tensor], int] = {}, about.get("step", 0)
    checkpoints, step = Checkpoints(folder.parent), None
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
            if step is None and about["chooses_best"] and progress.best_step:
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


def read_weights(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} is not a whole safetensors file: {error}.") from None


def _offered(source: str) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """Read the weights that `--init-from` names, and the assets that were exported with them."""
    path = local_path(source)
    if not path.is_file():
        folder = model_folder(path)
        check_origin(path, record := read_json(folder / "model.json"))
        weights = read_weights(folder / WEIGHTS) | _newer_weights(path, folder, record)[0]
        return weights, record.get("assets", {})
    file = path
    about = file.with_name("model.json")
    has_assets = file.name == WEIGHTS and about.is_file()
    if not has_assets:
        return read_weights(file), {}
    check_origin(path, record := read_json(about))
    return read_weights(file), record.get("assets", {})


def initialise_from(
    source: str,
    model: nn.Module,
    unfit: Callable[[Mapping[str, Any]], tuple[str, ...]] = lambda assets: (),
    needed: tuple[str, ...] = (),
    needs_parameter: bool = True,
) -> None:
    """Load each tensor of `--init-from` whose name and shape fit, and say exactly which did.

    `unfit` gives, from the source's assets, the name prefixes of tensors that mean something else
    there. Tensors under a `needed` prefix will be frozen, so they must not start afresh.
    Without `needs_parameter`, it is enough that buffers fit.
    """
    offered, assets = _offered(source)
    own, left_out = model.state_dict(), unfit(assets)
    fitting = {
        name: tensor
        for name, tensor in offered.items()
        if name in own and own[name].shape == tensor.shape and not name.startswith(left_out)
    }
    if not fitting.keys() & (dict(model.named_parameters()) if needs_parameter else own).keys():
        raise UserError(f"No weight in --init-from {source} fits this model. Use that run's sizes.")
    fresh = [name for name in own if name not in fitting]
    if stuck := [name for name in fresh if name.startswith(needed)]:
        raise UserError(
            f"--init-from {source} has nothing that fits {_outline(stuck, own)}, which would be "
            "frozen at random values. Use that run's sizes and channels, or do not freeze."
        )
    model.load_state_dict(fitting, strict=False)
    lines = [f"Loaded {len(fitting)} of {len(own)} tensors from {source}: {_outline(fitting, own)}"]
    if fresh:
        lines.append(f"  Starting afresh: {_outline(fresh, own)}")
    if unused := [name for name in offered if name not in fitting]:
        lines.append(f"  Not taken from it: {_outline(unused, offered)}")
    notice("\n".join(lines))


def _outline(names: Collection[str], among: Iterable[str]) -> str:
    """List names in short, where `head.*` stands for all of a module's tensors."""

    def modules(name: str) -> list[str]:
        return [name[: at + 1] + "*" for at, letter in enumerate(name) if letter == "."]

    chosen = set(names)
    mixed = {module for name in among if name not in chosen for module in modules(name)}
    short = (next((m for m in modules(name) if m not in mixed), name) for name in names)
    return first_few(list(dict.fromkeys(short)), 40)
