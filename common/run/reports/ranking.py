"""Which of several runs is best, by what, and how they differ."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from common.run.reports.summary import Summary, as_cell, differing_settings, plain_metric
from common.settings.config import Config

MAX_SETTINGS = 4
COSTS = {"megabytes": "MB", "milliseconds": "ms"}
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


def comparison_key(run: Summary) -> tuple[str, ...]:
    """Return what runs must share to be ranked by validation: task, scale, metric and its data."""
    return run.settings["recipe"], run.task, _scale(run), run.metric, run.validation_data


def _scale(run: Summary) -> str:
    return repr(sorted(pair for pair in run.settings.items() if rescales(pair[0], run.metric)))


@dataclass(frozen=True)
class Ranking:
    """Runs of one task on the same data. The ranked ones come first, from the best on."""

    runs: Mapping[str, Summary]
    scores: Mapping[str, float]
    """Of the runs that were measured on the same examples."""
    metric: str
    higher_is_better: bool
    caveat: str = ""
    """Why other runs of the same recipe are ranked apart."""

    @property
    def first(self) -> str:
        return next(iter(self.runs))

    @property
    def verdict(self) -> str:
        recipe = self.runs[self.first].settings["recipe"]
        if not self.scores:
            return f"No run of {recipe} has been validated."
        best = self.scores[self.first]
        better = f"{'higher' if self.higher_is_better else 'lower'} is better"
        figure = f"{self.metric} of {best:.4g} ({better})"
        count = len(self.scores)
        if count == 1:
            return f"{self.first}, a run of {recipe}, has a {figure}."
        tied = [name for name, score in self.scores.items() if as_cell(score) == as_cell(best)]
        if len(tied) > 1:
            return f"{_listed(tied)} tie for the best of {count} runs, with a {figure}."
        return f"{self.first} is the best of {count} runs, with a {figure}."

    @property
    def remarks(self) -> str:
        """Say which differences are within noise, and which runs are not ranked."""
        sentences = [self._noise(split) for split in ("val", "test")]
        if self.scores and (unranked := [name for name in self.runs if name not in self.scores]):
            sentences.append(
                f"Not ranked, for want of a figure on the same examples: {_listed(unranked)}."
            )
        return " ".join(filter(None, [*sentences, self.caveat]))

    def _noise(self, split: str) -> str:
        if not (best := self.runs[self.first].estimates.get(split)):
            return ""
        others = {
            name: estimate
            for name, run in self.runs.items()
            if name != self.first
            and (estimate := run.estimates.get(split))
            and (estimate.metric, estimate.examples) == (best.metric, best.examples)
        }
        alike = [name for name, other in others.items() if best.is_within_noise_of(other)]
        clear = [name for name in others if name not in alike]
        parts = [f"is within noise of {_listed(alike)}"] if alike else []
        parts += [f"clearly differs from {_listed(clear)}"] if clear else []
        return f"In {split}/{best.metric}, {self.first} {', and '.join(parts)}." if parts else ""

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
        headlines = [
            f"{s}/{e.metric}" for s in ("val", "test") for r in runs if (e := r.estimates.get(s))
        ]
        plain = [*plain_metric(runs, "val"), *plain_metric(runs, "test")]
        metrics = list(dict.fromkeys([self.metric, *headlines, *plain]))
        costs = [name for name in COSTS if any(getattr(run, name) for run in runs)]
        settings = self.settings[:MAX_SETTINGS]
        rows = [["run", "state", *metrics, *(COSTS[name] for name in costs), *settings]]
        for label, run in self.runs.items():
            figures = [_with_interval(run, name) for name in metrics]
            figures += [as_cell(getattr(run, name), "{:.3g}") for name in costs]
            rows.append(
                [label, run.state, *figures, *(as_cell(run.settings.get(n)) for n in settings)]
            )
        return rows


def _with_interval(run: Summary, name: str) -> str:
    split, _, metric = name.partition("/")
    estimate = run.estimates.get(split)
    if estimate and estimate.metric == metric and estimate.range_in_words:
        return f"{estimate.value:.3f} ({estimate.range_in_words})"
    return as_cell(run.best if name == run.metric else run.results.get(name))


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def rankings(runs: Mapping[str, Summary]) -> list[Ranking]:
    """Sort runs into those of one task on the same data, and rank each such group."""
    groups: list[dict[str, Summary]] = []
    for label, run in sorted(runs.items(), key=lambda pair: pair[1].best is None):
        joined = [g for g in groups if any(_belong_together(run, other) for other in g.values())]
        if run.best is None:  # it has no scale, and must not join those that have different ones
            joined = joined[:1]
        groups = [group for group in groups if group not in joined]
        groups.append(
            {name: other for group in joined for name, other in group.items()} | {label: run}
        )
    ranked = [_ranked(group) for group in groups]
    ranked.sort(key=lambda r: (r.runs[r.first].settings["recipe"], r.metric, -len(r.runs), r.first))
    firsts = [ranking.runs[ranking.first] for ranking in ranked]
    return [
        replace(ranking, caveat=_why_apart(first, firsts))
        for ranking, first in zip(ranked, firsts, strict=True)
    ]


def _belong_together(run: Summary, other: Summary) -> bool:
    is_same_data = bool(run.data) and run.data == other.data
    is_same_data |= run.validation_data == other.validation_data
    is_same_task = (run.settings["recipe"], run.task) == (other.settings["recipe"], other.task)
    return is_same_data and is_same_task and (run.best is None or _scale(run) == _scale(other))


def _ranked(runs: Mapping[str, Summary]) -> Ranking:
    """Rank by the validation that most runs share, or by a test if more of them share that."""
    by_figure: dict[tuple[str, bool, str], dict[str, float]] = {}
    for label, run in runs.items():
        if run.best is not None:
            figure = run.metric, run.higher_is_better, run.validation_data
            by_figure.setdefault(figure, {})[label] = run.best
    for label, run in runs.items():
        for name in plain_metric([run], "test"):
            if run.test_data and run.results[name] is not None:
                by_figure.setdefault((name, True, run.test_data), {})[label] = run.results[name]
    first = next(iter(runs.values()))
    metric, higher_is_better, _ = figure = max(
        by_figure, key=lambda key: len(by_figure[key]), default=(first.metric, False, "")
    )
    scores = by_figure.get(figure, {})
    order = sorted(scores, key=scores.__getitem__, reverse=higher_is_better)
    order += [label for label in runs if label not in scores]
    in_order = {label: runs[label] for label in order}
    return Ranking(in_order, {n: scores[n] for n in order if n in scores}, metric, higher_is_better)


def _why_apart(run: Summary, firsts: Sequence[Summary]) -> str:
    others = [o for o in firsts if o is not run and o.settings["recipe"] == run.settings["recipe"]]
    alike = [other for other in others if other.task == run.task]
    if any(other.validation_data != run.validation_data for other in alike):
        return "Runs that were validated on other examples are ranked apart."
    if alike:
        return "Runs whose settings put the loss on another scale are ranked apart."
    return "Runs of other tasks are ranked apart." if others else ""
