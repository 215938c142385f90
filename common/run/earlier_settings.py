"""The settings that an earlier run supplies: to its own resume, or through `--init-from`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from common.core.storage import expand_home, read_json
from common.models.sharing.artifacts import local_path
from common.models.trained_on import LOCAL
from common.run.migrations import earlier_defaults
from common.settings.config import Config
from common.settings.resolve import Values
from common.settings.sections import INHERITED, THIS_LAUNCH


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
