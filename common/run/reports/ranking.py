"""Which of several runs is best, by what, and how they differ."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.run.reports.summary import Summary, as_cell, differing_settings, plain_metric
from common.settings.config import Config

MAX_SETTINGS = 5
INCIDENTAL = re.compile(r"wandb_.*|git_commit|data_fingerprint|(log|eval|save)_every|stop_at")
SCALES_A_LOSS = re.compile(
    r"(.*_)?(loss|lambda|weights?|coef|coefficient|factor|scale|alpha|beta|gamma|temperature|margin"
    r"|smoothing|penalty|reg|l1|l2|kl)(_.*|\d+)?"
    r"|cepstra|mels|encoder|guided|teacher|min_crop|flip|warp|jitter|greyscale|blur"
)
"""The names of a recipe's own settings that change what its loss measures, or by which units."""


def rescales(setting: str, metric: str) -> bool:
    """Whether two values of a setting put a metric on scales that cannot be compared."""
    is_loss = "loss" in metric or metric.endswith("view_agreement")
    return is_loss and setting not in Config.model_fields and bool(SCALES_A_LOSS.fullmatch(setting))


def comparison_key(run: Summary) -> tuple[str, str, str, str]:
    """Return what runs must share to be ranked: recipe, metric, its data, and its scale."""
    scale = {name: value for name, value in run.settings.items() if rescales(name, run.metric)}
    return run.settings["recipe"], run.metric, run.validation_data, repr(sorted(scale.items()))


@dataclass(frozen=True)
class Ranking:
    """Runs that can be compared, the best first: by one metric, on one scale and the same data."""

    runs: Mapping[str, Summary]
    caveat: str = ""
    """Why other runs of the same recipe are ranked apart."""

    @property
    def first(self) -> str:
        return next(iter(self.runs))

    @property
    def verdict(self) -> str:
        run = self.runs[self.first]
        if run.best is None:
            return f"No run of {run.settings['recipe']} has been validated."
        better = f"{'higher' if run.higher_is_better else 'lower'} is better"
        figure = f"{run.metric} of {run.best:.4g} ({better})"
        if len(self.runs) == 1:
            return f"{self.first}, a run of {run.settings['recipe']}, has a {figure}."
        shown = as_cell(run.best)
        if (
            len(tied := [name for name, other in self.runs.items() if as_cell(other.best) == shown])
            > 1
        ):
            names = f"{', '.join(tied[:-1])} and {tied[-1]}"
            return f"{names} tie for the best of {len(self.runs)} runs, with a {figure}."
        return f"{self.first} is the best of {len(self.runs)} runs, with a {figure}."

    @property
    def settings(self) -> list[str]:
        """The settings that differ. Those that were typed come first, since others follow them."""
        typed = " ".join(run.commands for run in self.runs.values()).replace("-", "_")
        names = [name for name, *_ in differing_settings(self.runs.values())]
        names = [name for name in names if not INCIDENTAL.fullmatch(name)]
        return sorted(names, key=lambda name: not re.search(rf"__(no_)?{re.escape(name)}\b", typed))

    @property
    def further_settings(self) -> int:
        return max(0, len(self.settings) - MAX_SETTINGS)

    @property
    def table(self) -> list[list[str]]:
        runs = self.runs.values()
        metric = self.runs[self.first].metric
        results = [*plain_metric(runs, "val"), *plain_metric(runs, "test")]
        results = [n for n in results if n != metric]
        settings = self.settings[:MAX_SETTINGS]
        rows = [["run", "state", metric, *results, *settings]]
        for label, run in self.runs.items():
            cells = run.best, *map(run.results.get, results), *map(run.settings.get, settings)
            rows.append([label, run.state, *map(as_cell, cells)])
        return rows


def rankings(runs: Mapping[str, Summary]) -> list[Ranking]:
    """Sort runs into the groups that can be compared, and rank each."""

    def rank(label: str) -> tuple[bool, float]:
        run = runs[label]
        return run.best is None, (-1 if run.higher_is_better else 1) * (run.best or 0)

    groups: dict[tuple[str, ...], dict[str, Summary]] = {}
    for label in sorted(runs, key=rank):
        groups.setdefault(comparison_key(runs[label]), {})[label] = runs[label]
    keys = sorted(groups, key=lambda key: (key[:2], -len(groups[key]), next(iter(groups[key]))))
    return [Ranking(groups[key], _why_apart(key, keys)) for key in keys]


def _why_apart(key: tuple[str, ...], keys: Sequence[tuple[str, ...]]) -> str:
    others = [other for other in keys if other[:2] == key[:2] and other != key]
    if any(other[2] != key[2] for other in others):
        return "Runs that were validated on other examples are ranked apart."
    return "Runs whose settings put the loss on another scale are ranked apart." if others else ""
