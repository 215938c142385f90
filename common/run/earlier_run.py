"""What an earlier run supplies to its own resume or through `--init-from`: settings, weights."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.storage import expand_home, read_json
from common.models.exported import WEIGHTS, read_weights, with_todays_names
from common.models.sharing import local_path
from common.models.trained_on import LOCAL
from common.run.export.model_folder import model_folder, newer_weights
from common.run.migrations import earlier_defaults, read_record
from common.settings.config import Config, Values
from common.settings.sections import INHERITED, THIS_LAUNCH

# The settings that an earlier run supplies: to its own resume, or through `--init-from`.


def resumed_settings(stored: Config, given: Values) -> dict[str, Any]:
    """Return what a resume starts from. With another `--preset`, that one's must match."""
    if given.get("preset", "auto") not in ("auto", stored.preset):
        return {}
    return stored.model_dump(exclude=set(stored.marked(THIS_LAUNCH)))


def inherited_settings(kind: type[Config], given: Values) -> dict[str, Any]:
    """Return the network's shape in the `--init-from` run. A wrong source is reported later.

    A resume has the shape in its own folder, so it works when that run or artifact is out of reach.
    """
    names = [name for name in kind.marked(INHERITED) if name not in given]
    if not (names and given.get("init_from")):
        return {}
    folders = [expand_home(str(given["output"]))] if given.get("output") else []
    if not any((folder / "run.json").is_file() for folder in folders):
        path = local_path(str(given["init_from"]))
        runs = (path, path.parent, path.parent.parent)  # whose settings have the paths too
        folders = [run for run in runs if (run / "run.json").is_file()]
        nearby = [path.parent] if path.is_file() else [path / "model", path]
        folders += [folder for folder in nearby if (folder / "model.json").is_file()]
    for folder in folders:
        with suppress(OSError, yaml.YAMLError, TypeError):
            stored = yaml.safe_load((folder / "config.yaml").read_bytes())
            stored |= earlier_defaults(kind, stored)
            if stored.get("backbone") == f"{LOCAL}backbone":  # the model itself holds it
                stored["backbone"] = str(folder)
            return {name: stored[name] for name in names if name in stored}
    return {}


def output_of_config_file(file: Path, stored: str) -> str | None:
    """Return the run that a config file stands for, wherever that run was moved or copied to.

    A run's own config.yaml stands for the folder that it lies in, and that of a lone `model/` for
    none. Any other file, and one whose `output` was edited, is taken at its word.
    """
    folder = file.parent
    is_export = (folder / "model.json").is_file()
    run = folder.resolve().parent if is_export else folder
    if file.name != "config.yaml":
        return stored
    if not (run / "run.json").is_file():
        return None if is_export else stored
    record = read_json(run / "run.json")
    location = record.get("location", stored) if isinstance(record, dict) else stored
    if Path(stored).resolve() == run.resolve() or not (is_export or location == stored):
        return stored
    return str(run)


# `--init-from`: starting a model from the weights of another run.


def _offered(source: str) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """Read the weights that `--init-from` names, and the assets that were exported with them."""
    path = local_path(source)
    if not path.is_file():
        folder = model_folder(path)
        record = read_record(folder / "model.json", path)
        weights = read_weights(folder / WEIGHTS) | newer_weights(path, folder, record)[0]
        return weights, record.get("assets", {})
    file = path
    about = file.with_name("model.json")
    has_assets = file.name == WEIGHTS and about.is_file()
    if not has_assets:
        return read_weights(file), {}
    return read_weights(file), read_record(about, path).get("assets", {})


def initialise_from(
    source: str,
    model: nn.Module,
    skipped_keys: Callable[[Mapping[str, Any]], tuple[str, ...]] | None = None,
    required_keys: tuple[str, ...] = (),
    needs_parameter: bool = True,
) -> None:
    """Load each tensor of `--init-from` whose name and shape fit, and say exactly which did.

    `skipped_keys` and `required_keys` are those of `Task`.
    Without `needs_parameter`, it is enough that buffers fit.
    """
    offered, assets = _offered(source)
    offered = with_todays_names(offered, model)
    state = model.state_dict()
    left_out = skipped_keys(assets) if skipped_keys else ()
    fitting = {
        name: tensor
        for name, tensor in offered.items()
        if name in state and state[name].shape == tensor.shape and not name.startswith(left_out)
    }
    if not fitting.keys() & (dict(model.named_parameters()) if needs_parameter else state).keys():
        raise UserError(f"No weight in --init-from {source} fits this model. Use that run's sizes.")
    fresh = [name for name in state if name not in fitting]
    if stuck := [name for name in fresh if name.startswith(required_keys)]:
        raise UserError(
            f"--init-from {source} has nothing that fits {_outline(stuck, state)}, which would be "
            "frozen at random values. Use that run's sizes and channels, or do not freeze."
        )
    model.load_state_dict(fitting, strict=False)
    lines = [
        f"Loaded {len(fitting)} of {len(state)} tensors from {source}: {_outline(fitting, state)}"
    ]
    if fresh:
        lines.append(f"  Starting afresh: {_outline(fresh, state)}")
    if unused := [name for name in offered if name not in fitting]:
        lines.append(f"  Not taken from it: {_outline(unused, offered)}")
    notice("\n".join(lines))


def _outline(names: Collection[str], among: Iterable[str]) -> str:
    """List names in short, where `head.*` stands for all of a module's tensors."""

    def modules(name: str) -> list[str]:
        return [name[: i + 1] + "*" for i, letter in enumerate(name) if letter == "."]

    chosen = set(names)
    mixed = {module for name in among if name not in chosen for module in modules(name)}
    short = (next((m for m in modules(name) if m not in mixed), name) for name in names)
    return first_few(list(dict.fromkeys(short)), 40)
