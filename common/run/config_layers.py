"""From defaults, a preset, a YAML file and flags to one checked `Config`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import ValidationError

from common.core.config import INHERITED, PATH, Config, flag
from common.core.errors import UserError, suggest
from common.core.storage import expand_home, read_json
from common.run.artifacts import local_path

C = TypeVar("C", bound=Config)

# Two ways to say one thing. Giving one of them cancels what a lower layer said of the other.
ALTERNATIVES = (("steps", "epochs"), ("micro_batch_size", "gradient_accumulation_steps"))
MOST_BYTES = 2**18


@dataclass(frozen=True)
class Layers:
    """What the user has said, each layer overruling those before it."""

    inherited: Mapping[str, Any]
    from_file: Mapping[str, Any]
    flags: Mapping[str, Any]
    file: Path | None

    @property
    def given(self) -> dict[str, Any]:
        return {**self.inherited, **self.from_file, **self.flags}


def resolve(kind: type[C], flags: Mapping[str, Any], file: Path | None = None) -> C:
    """Merge the defaults, the preset, implied values, `file` and `flags`, in that order.

    The `auto` preset has the values of `small` until `with_choice` has been called.
    """
    from_file = read_config_file(kind, file) if file else {}
    if file and from_file.get("output"):
        from_file["output"] = _own_output(expand_home(file), from_file["output"])
    for first, second in (*ALTERNATIVES, ("steps", "fit_minutes"), ("epochs", "fit_minutes")):
        if flags.get(first) is not None and flags.get(second) is not None:
            raise UserError(f"Give either {flag(first)} or {flag(second)}, not both.")
    given = {**from_file, **flags}
    has_data = any(given.get(name) is not None for name in kind.sources)
    preset = given.get("preset") or ("auto" if has_data else "demo")
    if preset == "auto" and kind.choose is Config.choose:
        preset = "small"
    layers = Layers(_inherited(kind, given), from_file, flags, file)
    config = _merge(kind, layers, {"preset": preset})
    config._given = frozenset(given)
    is_complete = kind.model_fields.keys() <= given.keys()  # as a run's config.yaml is
    if preset == "auto" and not is_complete:
        config._layers = layers
    return config


def open_choice(config: Config) -> Collection[str] | None:
    """Return the names that the user has set, if `auto` has yet to choose the others."""
    return None if config._layers is None else config._layers.given.keys()


def with_choice(config: C, chosen: Mapping[str, Any]) -> C:
    """Put what `auto` has chosen beneath what the user has given."""
    before, after = (
        dict(_merge(type(config), config._layers, {"preset": "auto", **own}))
        for own in ({}, chosen)
    )
    settled = config.model_copy(update={n: after[n] for n in after if after[n] != before[n]})
    settled._layers = None
    return settled


def with_changes(config: C, changes: Mapping[str, Any]) -> C:
    """Return the settings with values as JSON holds them, which has lists and no tuples."""
    update = {n: tuple(value) if isinstance(value, list) else value for n, value in changes.items()}
    return config.model_copy(update=update)


def _merge(kind: type[C], layers: Layers, chosen: Mapping[str, Any]) -> C:
    preset, given = chosen["preset"], layers.given
    implied = kind.implied({**chosen, **given, "preset": preset})
    defaults = kind.presets.get(str(preset), {}), implied, chosen
    values: dict[str, Any] = {}
    for layer in (*defaults, layers.inherited, layers.from_file, layers.flags):
        for pair in ALTERNATIVES:
            if any(layer.get(name) is not None for name in pair):
                values |= dict.fromkeys(pair)
        values |= layer
    values = {name: _tidy(kind, name, value) for name, value in values.items()}
    try:
        return kind(**values | {"preset": preset})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise UserError(f"{reason}.") from None
        name = str(problem["loc"][0])
        is_from_file = name in layers.from_file and name not in layers.flags
        where = f"{name} in {layers.file}" if is_from_file else flag(name)
        value = given.get(name, values.get(name))
        if problem["type"] == "missing":
            reason = "it needs more values"
        reason = reason.replace("Input should", "it must")
        raise UserError(f"{where} cannot be {value!r}: {reason}.") from None


def _own_output(file: Path, stored: str) -> str | None:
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


def _inherited(kind: type[Config], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the network's shape in the `--init-from` run. A wrong source is reported later.

    A resume has the shape in its own folder, so it works when that run or artifact is out of reach.
    """
    names = [name for name in kind.marked(INHERITED) if name not in given]
    if not (names and given.get("init_from")):
        return {}
    folders = [expand_home(str(given["output"]))] if given.get("output") else []
    if not any((folder / "run.json").is_file() for folder in folders):
        path = local_path(str(given["init_from"]))
        nearby = [path.parent] if path.is_file() else [path / "model", path]
        folders = [folder for folder in nearby if (folder / "model.json").is_file()]
        folders += [f for f in (path, path.parent.parent) if (f / "run.json").is_file()]
    for folder in folders:
        with suppress(OSError, yaml.YAMLError, TypeError):
            stored = yaml.safe_load((folder / "config.yaml").read_bytes())
            return {name: stored[name] for name in names if name in stored}
    return {}


def takes_list(kind: type[Config], name: str) -> bool:
    annotation = kind.model_fields[name].annotation
    return any(get_origin(part) in (tuple, list) for part in (annotation, *get_args(annotation)))


def _tidy(kind: type[Config], name: str, value: Any) -> Any:
    """Read a value as people and sweeps type it."""
    field = kind.model_fields[name]
    if value in ("None", "none", "null") and type(None) in get_args(field.annotation):
        return None
    if takes_list(kind, name) and isinstance(value, str | int | float):
        items = (item.strip(" '\"") for item in str(value).strip("[]()").split(","))
        return [item for item in items if item]
    if PATH in field.metadata and isinstance(value, str):
        if not value.strip():
            raise UserError(f"{flag(name)} is empty. Give it a path, or leave it out.")
        return str(expand_home(value)) if value.startswith("~") else value
    return value


def read_config_file(kind: type[Config], file: Path) -> dict[str, Any]:
    """Read the settings of a YAML file, whose keys may have dashes or underscores."""
    try:
        with expand_home(file).open("rb") as stream:
            source = stream.read(MOST_BYTES + 1)
        if len(source) > MOST_BYTES:
            raise UserError(f"{file} is larger than 256 kB. --config takes a file of settings.")
        root = yaml.compose(source, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read the config file {file}: {error.strerror}.") from None
    except RecursionError:
        raise UserError(
            f"{file} is nested too deep. A setting is a value or a flat list."
        ) from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise UserError(f"{file} is not valid YAML: {reason}") from None
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{file} must hold settings, one a line, such as `lr: 0.001`.")

    settings: dict[str, Any] = {}
    for key, node in root.value:
        name, where = str(key.value).replace("-", "_"), f"{file}, line {key.start_mark.line + 1}"
        if name not in kind.model_fields:
            hint = suggest(name, kind.model_fields)
            raise UserError(f"{where}: there is no setting {key.value}.{hint}")
        if name in settings:
            raise UserError(f"{where}: {name} is set twice. Remove one.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{where}: {name} must be a value or a flat list.")
        # Values stay text until pydantic reads them, like flags: YAML would make 007 the number 7.
        texts = [None if item.tag.endswith(":null") else item.value for item in items]
        settings[name] = texts if isinstance(node, yaml.SequenceNode) else texts[0]
    return settings


def to_yaml(config: Config) -> str:
    """Write every setting as YAML, in the order in which they are declared."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
