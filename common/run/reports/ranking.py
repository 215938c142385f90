"""Which of several runs is best, by what, and how they differ."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from common.run.reports.summary import Summary, as_cell, differing_settings, plain_metric

MOST_SETTINGS = 5
INCIDENTAL = re.compile(r"wandb_.*|git_commit|data_fingerprint|(log|eval|save)_every|stop_at")


@dataclass(frozen=True)
class Ranking:
    """Runs of one recipe and one metric, the best first."""

    runs: Mapping[str, Summary]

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
        return f"{self.first} is the best of {len(self.runs)} runs, with a {figure}."

    @property
    def caveat(self) -> str:
        if len({run.settings["data_fingerprint"] for run in self.runs.values()}) > 1:
            return "They trained on different examples, so their validation data may differ too."
        return ""

    @property
    def settings(self) -> list[str]:
        """The settings that differ. Those that were typed come first, since others follow them."""
        typed = " ".join(run.commands for run in self.runs.values()).replace("-", "_")
        names = [name for name, *_ in differing_settings(self.runs.values())]
        names = [name for name in names if not INCIDENTAL.fullmatch(name)]
        return sorted(names, key=lambda name: not re.search(rf"__(no_)?{re.escape(name)}\b", typed))

    @property
    def further_settings(self) -> int:
        return max(0, len(self.settings) - MOST_SETTINGS)

    @property
    def table(self) -> list[list[str]]:
        runs, metric = self.runs.values(), self.runs[self.first].metric
        results = [*plain_metric(runs, "val"), *plain_metric(runs, "test")]
        results, settings = [n for n in results if n != metric], self.settings[:MOST_SETTINGS]
        rows = [["run", "state", metric, *results, *settings]]
        for label, run in self.runs.items():
            cells = run.best, *map(run.results.get, results), *map(run.settings.get, settings)
            rows.append([label, run.state, *map(as_cell, cells)])
        return rows


def rankings(runs: Mapping[str, Summary]) -> list[Ranking]:
    def rank(label: str) -> tuple[bool, float]:
        run = runs[label]
        return run.best is None, (-1 if run.higher_is_better else 1) * (run.best or 0)

    groups: dict[tuple[str, str], dict[str, Summary]] = {}
    for label in sorted(runs, key=rank):
        groups.setdefault((runs[label].settings["recipe"], runs[label].metric), {})[label] = runs[
            label
        ]
    return [Ranking(groups[key]) for key in sorted(groups)]
