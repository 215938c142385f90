"""A search space, read from a W&B sweep file."""

import math
from collections.abc import Collection, Mapping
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

from common.core.errors import UserError, first_line, suggest
from common.settings.config import Config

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
    method, metric = sweep.get("method", "bayes"), sweep.get("metric") or {}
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
