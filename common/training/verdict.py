"""How a run has ended, in two or three plain sentences and a few figures."""

from collections.abc import Mapping
from dataclasses import dataclass

from common.core.headline import Estimate
from common.run.checkpoint import Progress
from common.training.task import Evaluation

SPLITS = {"test": "test", "val": "validation"}
START_WINS = "No step beat the start on the validation data, so the model is the start."
WIDE_INTERVAL = 0.2
"""As a fraction of the figure."""


@dataclass(frozen=True)
class Verdict:
    """Puts a finished run's results into words."""

    results: Mapping[str, float]
    untrained: Mapping[str, float]
    estimates: Mapping[str, Estimate]
    evaluation: Evaluation
    progress: Progress

    @property
    def _split(self) -> str | None:
        return next((split for split in SPLITS if split in self.estimates), None)

    @property
    def _estimate(self) -> Estimate | None:
        return self.estimates[self._split] if self._split else None

    @property
    def is_like_chance(self) -> bool:
        return bool(self._estimate and self._estimate.is_like_chance)

    def sentences(self) -> list[str]:
        """Return the figure, and what would most likely help."""
        estimate = self._estimate
        if estimate and self._split:
            figure = estimate.sentence(SPLITS[self._split])
        else:
            figure = self._plain_figure()
        return list(filter(None, [figure, self._advice()]))

    def _plain_figure(self) -> str:
        """Say what a task without a `Headline` has measured."""
        for split, word in SPLITS.items():
            names = [name for name in self._measured if name.startswith(f"{split}/")]
            preferred = f"{split}/{self.evaluation.best_by}"
            if name := next(iter(sorted(names, key=lambda name: name != preferred)), None):
                before = self.untrained.get(name)
                against = "" if before is None else f", against {before:.4g} before training"
                metric = name.partition("/")[2]
                return f"On the {word} data, {metric} is {self.results[name]:.4g}{against}."
        return "Nothing was measured on held-out data, so there is no figure for this model."

    def _advice(self) -> str:
        estimate = self._estimate
        progress = self.progress
        if self.is_like_chance:
            return (
                "That is no better than chance, as far as so many can tell. "
                + (f"{START_WINS} " if progress.best_step == 0 else "")
                + "Check with `inspect` that the data is read as you mean it, and then try more "
                "examples or steps."
            )
        if progress.best_step == 0:
            advice = self.evaluation.advice_if_start_wins or (estimate.advice if estimate else "")
            return f"{START_WINS} {advice}".strip()
        was_chosen = self.evaluation.best_by in progress.best_metrics
        if was_chosen and progress.best_step == progress.step:
            return "The last validation was the best, so more --steps would most likely help."
        if estimate and estimate.advice:
            return estimate.advice
        if estimate and estimate.width > WIDE_INTERVAL * abs(estimate.value):
            return "More examples would most likely help, and would narrow that interval."
        if was_chosen:
            return (
                f"Nothing was gained after step {progress.best_step:,}, so more examples would "
                "most likely help, and more steps would not."
            )
        return ""

    @property
    def _measured(self) -> list[str]:
        names = (name for name in self.results if "/" in name)
        return [name for name in names if not name.endswith("/left_out")]

    def _meanings(self) -> dict[str, str]:
        """Return the metrics to show, each with any words on it."""
        names = [name for name in self.results if "/" in name]
        if not (estimate := self._estimate):
            return dict.fromkeys(names, "")
        shown = {estimate.metric: "", **estimate.beside, "left_out": ""}
        return {
            name: shown[metric] for name in names if (metric := name.partition("/")[2]) in shown
        }

    @property
    def hides_figures(self) -> bool:
        return any(name not in self._meanings() for name in self._measured)

    def figures(self) -> dict[str, str]:
        """Return the rows of the closing table. A metric is explained where it first stands."""
        rows = {}
        explained = {""}
        for name, meaning in self._meanings().items():
            rows[name] = f"{self.results[name]:.4g}"
            if name in self.untrained:
                rows[name] += f" (untrained: {self.untrained[name]:.4g})"
            if meaning not in explained:
                rows[name] = f"{rows[name]:<8} {meaning}"
            explained.add(meaning)
        return rows
