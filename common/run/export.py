"""The `model/` folder: all that inference needs, wherever it is copied."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import file_digest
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
from common.run.config_layers import resolve, to_yaml
from common.run.folder import FORMAT, check_origin

C = TypeVar("C", bound=Config)
M = TypeVar("M", bound=nn.Module)

WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Exported(Generic[C]):
    """A `model/` folder, opened: the run's settings, its assets, and where its weights lie."""

    config: C
    assets: Mapping[str, Any]
    folder: Path

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(default_device(), self.config.seed)

    @cached_property
    def digest(self) -> str:
        """Tells these weights from any others."""
        with (self.folder / WEIGHTS).open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:16]

    def load_into(self, model: M, prefix: str = "") -> M:
        """Load the weights into `model`, and return it in eval mode on the best device.

        `prefix` is what their names began with, where `model` was a part of a larger one.
        """
        weights = read_weights(self.folder / WEIGHTS)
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
    run: Path, config: Config, weights: dict[str, Tensor], step: int, assets: Mapping[str, Any]
) -> None:
    folder = run / "model"
    write_file(folder / "config.yaml", to_yaml(config))
    write_file(folder / WEIGHTS, safetensors.torch.save(weights))
    about = {"format": FORMAT, "recipe": config.recipe, "step": step, "assets": dict(assets)}
    write_json(folder / "model.json", about)


def read_export(run: Path, kind: type[C], reading: Reading | None = None) -> Exported[C]:
    """Open a run folder, its `model/` folder, or a W&B artifact.

    `reading` takes over how the run read its own data, where the command does not say.
    """
    folder = model_folder(local_path(run))
    about = read_json(folder / "model.json")
    check_origin(run, about, kind.recipe)
    config = resolve(kind, {}, folder / "config.yaml")
    if reading:
        inherit_options(reading, config, about["assets"])
    else:
        intake().file_column = intake().file_column or config.file_column
    return Exported(config, about["assets"], folder)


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
    for folder in (run / "model", run):
        if (folder / "model.json").is_file():
            return folder
    if (run / "run.json").is_file():
        raise UserError(f"{run} has no model yet. It is written when the run ends or pauses.")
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
    file = path if path.is_file() else model_folder(path) / WEIGHTS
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
