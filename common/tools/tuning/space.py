"""A hyperparameter search's space: from a W&B sweep file, the user's or a shipped one."""

import math
from argparse import ArgumentParser
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from common.cli.recipe import Recipe
from common.core.console import flag, notice, quietly
from common.core.errors import UserError, first_line, suggest
from common.core.shipped import shipped
from common.core.storage import expand_home
from common.data.reading import with_reading
from common.settings.config import Config
from common.settings.files import read_config_file
from common.training.complete_settings import completed

# A search space, read from a W&B sweep file.

METHODS = ("bayes", "random", "grid")
DISTRIBUTIONS = (
    "uniform",
    "int_uniform",
    "q_uniform",
    "log_uniform",
    "log_uniform_values",
    "q_log_uniform_values",
)
NOT_SEARCHED = ("val_data", "val_fraction", "split_seed", "fold", "folds", "output")
"""Trials that differ in these would not be judged on the same data."""


@dataclass(frozen=True)
class Space:
    """What a sweep file asks for. A value of a list is held as its flag's text."""

    method: str = "bayes"
    metric: str | None = None
    maximise: bool = False
    trials: int | None = None
    fixed: dict[str, str] = field(default_factory=dict)
    searched: dict[str, BaseDistribution] = field(default_factory=dict)
    steps: dict[str, float] = field(default_factory=dict)
    """Settings that are rounded to a multiple of something after they are drawn."""

    def flag_values(self, drawn: Mapping[str, Any]) -> dict[str, str]:
        """Return a trial's settings as they would be typed."""
        values = dict(self.fixed)
        for name, value in drawn.items():
            if step := self.steps.get(name):
                value = max(1, round(value / step)) * step
            values[name] = f"{value:.6g}" if isinstance(value, float) else str(value)
        return values


def read_space(file: Path, settings: type[Config], given: Collection[str]) -> Space:
    """Read a sweep file, without the parameters whose names are `given`."""
    try:
        sweep = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the search space {file}: {first_line(error)}.") from None
    if not (isinstance(sweep, dict) and isinstance(sweep.get("parameters"), dict)):
        raise UserError(f"{file} needs `parameters`, as in the files of `lockstep configs`.")
    method = sweep.get("method", "bayes")
    metric = sweep.get("metric") or {}
    if method not in METHODS:
        raise UserError(f"{file}: method cannot be {method}. Choose from {', '.join(METHODS)}.")
    if not isinstance(metric, dict) or metric.get("goal") not in (None, "minimize", "maximize"):
        raise UserError(f"{file}: write the metric as {{name: val/loss, goal: minimize}}.")
    if metric and not str(metric.get("name")).startswith("val/"):
        raise UserError(
            f"{file} ranks by {metric.get('name')}, but a search ranks by validation data only. "
            "Name a metric that begins with val/."
        )
    space = Space(
        method, metric.get("name"), metric.get("goal") == "maximize", sweep.get("run_cap")
    )
    for key, described in sweep["parameters"].items():
        name = str(key).replace("-", "_")
        if name not in settings.model_fields:
            hint = suggest(name, settings.model_fields)
            raise UserError(f"{file}: {settings.recipe} has no setting {key}.{hint}")
        try:
            if name not in given:
                _add(space, name, described)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            reason = f"it needs {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"{file}: {key} cannot be searched: {reason}.") from None
    if not space.searched:
        raise UserError(f"{file} leaves nothing to search. A flag that you give fixes its setting.")
    return space


def _add(space: Space, name: str, described: Any) -> None:
    if not isinstance(described, dict):
        raise TypeError("write {value: X}, {values: [X, Y]} or {min: X, max: Y}")
    if "value" in described:
        space.fixed[name] = _as_text(described["value"])
        return
    if name in NOT_SEARCHED:
        raise ValueError("all trials must have the same validation data")
    if "values" in described:
        if not isinstance(described["values"], list):
            raise TypeError("values must be a list")
        space.searched[name] = CategoricalDistribution(list(map(_as_text, described["values"])))
        return
    if space.method == "grid":
        raise ValueError("a grid takes only lists of values")
    is_whole = all(isinstance(described[end], int) for end in ("min", "max"))
    kind = described.get("distribution", "int_uniform" if is_whole else "uniform")
    if kind not in DISTRIBUTIONS:
        raise ValueError(f"its distribution must be one of {', '.join(DISTRIBUTIONS)}")
    low, high = float(described["min"]), float(described["max"])  # YAML takes 1e-4 for text
    if kind == "int_uniform":
        space.searched[name] = IntDistribution(round(low), round(high))
    elif kind == "q_uniform":
        space.searched[name] = FloatDistribution(low, high, step=float(described.get("q", 1)))
    elif kind == "log_uniform":
        space.searched[name] = FloatDistribution(math.exp(low), math.exp(high), log=True)
    else:
        space.searched[name] = FloatDistribution(low, high, log=kind != "uniform")
    if kind == "q_log_uniform_values":
        space.steps[name] = float(described.get("q", 1))


def _as_text(value: object) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)


# Which search space a search has: the user's, or the one for the model that `auto` chooses.


def choose_space(
    file: Path | None, recipe: Recipe[Any], flags: Sequence[str], name: str | None
) -> tuple[Space, str]:
    """Return the space without what the flags fix, and its name. A resume gives its `name`."""
    settings = recipe.settings
    given = _given(recipe.settings, flags)
    if file:
        return read_space(file, settings, given), settings.recipe
    if not (file := _default_file(settings.recipe)):
        raise UserError(
            f"There is no sweeps/{settings.recipe}.yaml. Give --space, a file like those that "
            "`lockstep configs` copies here."
        )
    general = read_space(file, settings, given & {"data"})
    data = general.fixed.get("data", "")
    if data and not expand_home(data).exists() and "/" not in data.rstrip("/"):
        notice(f"{file} names the data {data}, which is not here, so the demo's is searched on.")
        data = ""
    own_data = {"data": data} if data else {}
    if name is None and not _is_edited(general, settings):
        config = recipe.parse([*flags, *(f"{flag(n)}={value}" for n, value in own_data.items())])
        with quietly():
            name = completed(with_reading(config, recipe.script.program)).sweep_name
    if not (name and _default_file(name)):
        name = settings.recipe
    space = read_space(_default_file(name) or file, settings, given | {"data"})
    space.fixed.update(own_data)
    return space, name


def _default_file(name: str) -> Path | None:
    places = (folder / f"{name}.yaml" for folder in (Path("sweeps"), shipped("sweeps")))
    return next((path for path in places if path.is_file()), None)


def _is_edited(space: Space, settings: type[Config]) -> bool:
    """Whether the user's copy of a shipped file searches something else than that does."""
    file = shipped("sweeps") / f"{settings.recipe}.yaml"
    return file.is_file() and read_space(file, settings, ()).searched != space.searched


def _given(settings: type[Config], flags: Collection[str]) -> set[str]:

    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    config_file = parser.parse_known_args(list(flags))[0].config
    given = set(read_config_file(settings, config_file) if config_file else ())
    names = (word[2:].partition("=")[0] for word in flags if word.startswith("--"))
    given |= {name.removeprefix("no-").replace("-", "_") for name in names}
    if given & {"steps", "epochs", "fit_minutes"}:
        given |= {"steps", "epochs"}
    if "val_data" in given:
        given.add("val_fraction")
    return given
