"""`--init-from`: starting a model from the weights of another run."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.models.exported import WEIGHTS, read_weights, with_todays_names
from common.models.sharing.artifacts import local_path
from common.run.export.model_folder import model_folder, newer_weights
from common.run.migrations import read_record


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
    own, left_out = model.state_dict(), skipped_keys(assets) if skipped_keys else ()
    fitting = {
        name: tensor
        for name, tensor in offered.items()
        if name in own and own[name].shape == tensor.shape and not name.startswith(left_out)
    }
    if not fitting.keys() & (dict(model.named_parameters()) if needs_parameter else own).keys():
        raise UserError(f"No weight in --init-from {source} fits this model. Use that run's sizes.")
    fresh = [name for name in own if name not in fitting]
    if stuck := [name for name in fresh if name.startswith(required_keys)]:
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
