"""Settings as people write them: in YAML files, and as the text of flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import ValidationError

from common.core.console import flag
from common.core.errors import UserError, suggest
from common.core.storage import expand_home
from common.settings.config import Config, Values
from common.settings.sections import PATH

C = TypeVar("C", bound=Config)

MAX_BYTES = 2**18


def make_config(
    kind: type[C],
    given: Values,
    *,
    chosen: Values | None = None,
    earlier: Values | None = None,
    origins: Mapping[str, Path] | None = None,
) -> C:
    """Return checked settings, or name the value at fault. `origins` has the files of some."""
    tidy, tidy_earlier = (
        {name: _tidy(kind, name, value) for name, value in layer.items()}
        for layer in (given, earlier or {})
    )
    try:
        return kind.model_validate(tidy, context={"chosen": chosen, "earlier": tidy_earlier})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise UserError(f"{reason}.") from None
        name = str(problem["loc"][0])
        where = f"{name} in {origins[name]}" if origins and name in origins else flag(name)
        if problem["type"] == "missing":
            reason = "it needs more values"
        reason = reason.replace("Input should", "it must")
        value = given.get(name, problem["input"])
        raise UserError(f"{where} cannot be {value!r}: {reason}.") from None


def takes_list(kind: type[Config], name: str) -> bool:
    """Whether a setting holds several values."""
    annotation = kind.model_fields[name].annotation
    return any(get_origin(part) in (tuple, list) for part in (annotation, *get_args(annotation)))


def _tidy(kind: type[Config], name: str, value: Any) -> Any:
    """Read a value as people and sweeps type it."""
    field = kind.model_fields[name]
    if value in ("None", "none", "null") and type(None) in get_args(field.annotation):
        return None
    if takes_list(kind, name) and PATH in field.metadata and isinstance(value, str):
        return value.splitlines()  # a path may hold a comma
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
            source = stream.read(MAX_BYTES + 1)
        if len(source) > MAX_BYTES:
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
        name = str(key.value).replace("-", "_")
        where = f"{file}, line {key.start_mark.line + 1}"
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
