"""Evaluating a run on its splits, and keeping track of its best step."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.evaluation import Evaluator, Report, evaluating
from common.core.headline import Estimate
from common.core.randomness import seed_everything
from common.run.checkpoint import Checkpoints, Damaged, Progress
from common.run.export.model_folder import exported_weights
from common.run.history import each_row
from common.training.learner import Learner

CLEAR_GAIN = 0.05
"""What a run must gain by `--give-up-at`. On few validation examples, less is mostly chance."""


class Validator:
    """Evaluates a run. Every process calls it and gets the same metrics."""

    def __init__(self, learner: Learner, progress: Progress) -> None:
        self.learner = learner
        self.progress = progress
        self.task = learner.task
        splits = {"val": self.task.evaluation.val, "test": self.task.evaluation.test}
        self.splits = {name: split for name, split in splits.items() if split is not None}

    def untrained(self) -> Report:
        """Evaluate before the first step, as far as the task asks for it."""
        evaluation = self.task.evaluation
        splits = dict(self.splits)
        report = Report({})
        if evaluation.start_competes and evaluation.best_by and "val" in splits:
            self.progress.best_step = None  # a resume at step 0 comes here again
            report = self.validate()
            _ = splits.pop("val")
        if not evaluation.evaluate_untrained:
            return report
        with self.learner.whole():
            return report | Report(self._metrics(evaluation.evaluate, splits))

    def validate(self) -> Report:
        """Evaluate on the validation data, and note whether this step is the best so far."""
        evaluation = self.task.evaluation
        report = Report()
        with self.learner.whole(), self.learner.averaged():
            if evaluation.val is not None:
                report = self._evaluate(evaluation.evaluate, evaluation.val)
            report |= Report(samples=self._samples())
        progress = self.progress
        name = evaluation.best_by if report.metrics else None
        if name is not None and name not in report.metrics:
            raise UserError(
                f"The task's best_by is {name}, and its evaluate gives only "
                f"{first_few(list(report.metrics), 10)}. Name one of those, or None."
            )
        sign = 1 if self.task.evaluation.higher_is_better else -1
        best = -math.inf
        if name and progress.best_step is not None:
            best = sign * progress.best_metrics[name]
        if progress.best_step == 0 and self.learner.config.give_up_at:
            best += CLEAR_GAIN * abs(best)
        if name is None or sign * report.metrics[name] > best:
            progress.best_step = progress.step
            progress.best_metrics = dict(report.metrics)
            progress.best_remarks = list(report.remarks)
            progress.best_estimate = report.headline.estimate().to_json() if report.headline else ""
            progress.validations_since_best = 0
        elif progress.best_step == 0 and self._catches_up(sign * report.metrics[name]):
            progress.validations_since_best = 0
        else:
            progress.validations_since_best += 1
        return Report(prefixed("val", report.metrics), report.samples)

    def _samples(self) -> Mapping[str, Any]:
        """Make the task's own samples in the main process, from the same noise every time."""
        make = self.task.evaluation.samples
        processes = self.learner.processes
        samples: dict[str, Any] = {}
        if make:
            seed_everything(processes.device, self.learner.config.seed, "samples")
            with evaluating(self.task.model):
                processes.on_main(lambda: samples.update(make(self.task.model, processes.device)))
        return samples

    def _catches_up(self, score: float) -> bool:
        """Note whether training has a best of its own. At a high rate it first falls behind."""
        before = self.progress.best_behind_start
        if gains := math.isfinite(score) and (before is None or score > before):
            self.progress.best_behind_start = score
        return gains

    def best_weights(self, run: Path) -> tuple[dict[str, Tensor], int]:
        """Return the weights to export, and their step. Only the main process calls this."""
        best = self.progress.best_step
        with self.learner.averaged():
            last = self.learner.weights()
        is_ranked = self.task.evaluation.best_by in self.progress.best_metrics
        if not is_ranked or best in (None, self.progress.step):
            return last, self.progress.step
        assert best is not None
        try:
            return _checkpoint_weights(run, best), best
        except Damaged as error:
            problem = f"Warning: the best checkpoint, of step {best}, is damaged: {error}."
        exported = exported_weights(run)
        for step in self._steps_from_best(run):
            if exported and step == exported[1]:
                notice(f"{problem} model/ keeps its weights, of step {step}.")
                return last | exported[0], step
            if step == self.progress.step:
                break
            with suppress(Damaged):
                weights = _checkpoint_weights(run, step)
                notice(f"{problem} Exporting the next best, of step {step}.")
                return weights, step
        notice(f"{problem} Exporting the last weights.")
        return last, self.progress.step

    def _steps_from_best(self, run: Path) -> list[int]:
        evaluation = self.task.evaluation
        name = f"val/{evaluation.best_by}"
        rows = each_row(run / "metrics.jsonl")
        scores = {row["step"]: row[name] for row in rows if row.get(name) is not None}
        return sorted(scores, key=scores.__getitem__, reverse=evaluation.higher_is_better)

    def results(self, model_step: int) -> tuple[Report, dict[str, Estimate]]:
        """Return the results and each split's headline, once the model has the exported weights."""
        task = self.task
        progress = self.progress
        results: dict[str, float] = {"step": progress.step, "model_step": model_step}
        estimates: dict[str, Estimate] = {}
        if model_step == progress.best_step:
            results |= prefixed("val", progress.best_metrics)
            if progress.best_estimate:
                estimates["val"] = Estimate(**json.loads(progress.best_estimate))
        test = (
            Report({})
            if task.evaluation.test is None
            else self._evaluate(task.evaluation.evaluate, task.evaluation.test)
        )
        results |= prefixed("test", test.metrics)
        if task.data.reading:
            results |= {
                f"{name}/left_out": n for name, n in task.data.reading.report.left_out.items()
            }
        if test.headline:
            estimates["test"] = test.headline.estimate()
        for name, split in self.splits.items() if task.evaluation.evaluate_at_end else ():
            at_end = self._evaluate(task.evaluation.evaluate_at_end, split)
            results |= prefixed(name, at_end.metrics)
            if at_end.headline:
                estimates[name] = at_end.headline.estimate()
        remarks = test.remarks if "test" in self.splits else progress.best_remarks
        return Report(results, test.samples, remarks), estimates

    def _metrics(self, evaluate: Any, splits: Mapping[str, Any]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, split in splits.items():
            metrics |= prefixed(name, self._evaluate(evaluate, split).metrics)
        return metrics

    def _evaluate(self, evaluate: Any, split: Any) -> Report:
        assert evaluate, "a task with `val` or `test` needs `evaluate`"
        processes = self.learner.processes
        model = self.task.model
        seed = self.learner.config.seed
        seed_everything(processes.device, seed, "evaluation")
        with evaluating(model):
            report = evaluate(model, Evaluator(processes.device, seed, processes), split)
        metrics = processes.on_main(lambda: {n: float(v) for n, v in report.metrics.items()})
        return replace(report, metrics=metrics)


def prefixed(split: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """Put a split's name before each metric's."""
    return {f"{split}/{name}": value for name, value in metrics.items()}


def _checkpoint_weights(run: Path, step: int) -> dict[str, Tensor]:
    state, _ = Checkpoints(run).load(step, with_optimizer=False)
    return state["model"] | state.get("average", {})
