"""`fit`: the training loop, with its logging, validation, checkpoints and ways to end."""

import gc
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from common import console
from common.checkpoint import Checkpoints, Damaged, Progress
from common.config import Config
from common.console import notice
from common.data.intake import Intake, taking_in
from common.errors import LockstepError, Stopped, some
from common.evaluation import Evaluator, Interrupted, Report, evaluating
from common.hardware import describe, keep_freed_memory
from common.learner import Learner, load_weights
from common.loader import Share, Shares, batch_of, load
from common.optim import learning_rate, optimizer_class
from common.processes import OutOfMemory, Processes
from common.profiling import Profile, phase
from common.randomness import seed_torch
from common.recorder import Recorder
from common.run_folder import RunFolder, run_path
from common.start import build_task, claim, starting_point, with_steps
from common.step import StepResult, train_step
from common.task import Task

C = TypeVar("C", bound=Config)


def fit(config: C, build: Callable[[C], Task]) -> Path:
    """Train until the run ends or pauses, and return its folder. Every process calls this."""
    started = time.monotonic()
    optimizer_class(config.optimizer)
    processes = Processes(config)
    with ExitStack() as stack:
        stack.callback(processes.watchdog.close)
        output = processes.on_main(lambda: run_path(config))
        config = config.model_copy(update={"output": str(output)})
        folder = RunFolder(output)
        stack.callback(folder.release)
        claim(folder, config, processes)

        with taking_in(Intake(config.skip_bad_files, config.file_column)) as intake:
            task = build_task(config, build, processes)
        folder.skipped_files = intake.skipped
        config = with_steps(config, task)
        processes.on_main(lambda: folder.check_data(config, task.fingerprint))
        if processes.on_main(lambda: folder.is_finished(config)):
            notice(f"{output} is already finished: see its results.json. More --steps extend it.")
            return output

        state, progress = processes.on_main(
            lambda: starting_point(config, task, folder, processes.count)
        )
        omitted = load_weights(task, state["model"])
        sizes = {"micro_batch_size": progress.micro_batch_size, "gradient_accumulation_steps": None}
        learner = Learner(config.model_copy(update=sizes), task, processes, omitted)
        if progress.step:
            learner.restore(state)
        del state
        with processes.stopping_gently():
            _Loop(learner, progress, folder, started).run()
    return output


class _Loop:
    """Every process runs it, and takes each decision from values that all of them share."""

    def __init__(self, learner: Learner, progress: Progress, folder: RunFolder, started: float):
        self.learner, self.progress, self.folder = learner, progress, folder
        self.config, self.task, self.processes = learner.config, learner.task, learner.processes
        assert self.config.steps is not None
        self.steps = self.config.steps
        self.deadline = started + 60 * (self.config.max_minutes or math.inf)
        self.saved = (progress.step, progress.reported_step)
        self.examples, self.busy_seconds, self.waiting_seconds = 0, 0.0, 0.0
        self.recorder: Recorder | None = None
        self.profile: Profile | None = None
        if self.config.profile and self.processes.is_main:
            last = min(self.steps, self.config.stop_at or self.steps)
            self.profile = Profile(self.processes.device, progress.step + 1, last)

    def run(self) -> None:
        status = 1
        try:
            self.processes.on_main(self._begin)
            with self.processes.watchdog.during("working"):
                self._train()
            if self._is_done():
                with self.learner.whole():
                    self._finish()
            else:
                self._pause()
            status = 0
        except Interrupted:
            self._pause()
            status = 128 + self.processes.signal
        finally:
            self._report_profile()
            if self.recorder:
                self.recorder.close(status)
        # If one process left early with a status, the launcher would end the others in mid-write.
        self.processes.each(lambda: None)
        if status:
            raise Stopped(self.processes.signal)

    def _record(self, action: Callable[[Recorder], None]) -> None:
        """Have the main process write something. If it cannot, all processes fail together."""
        self.processes.each(lambda: action(self.recorder) if self.recorder else None)

    def _begin(self) -> None:
        hardware = describe(self.processes.accelerator)
        self.folder.begin(self.config, hardware, self.task.fingerprint)
        self.recorder = Recorder(self.folder, self.learner, self.progress)

    def _is_done(self) -> bool:
        return self.progress.is_done(self.steps, self.config.patience)

    def _goes_on(self) -> bool:
        if self._is_done():
            return False
        if self.processes.signal:
            raise Interrupted
        paused = self.progress.step >= (self.config.stop_at or math.inf)
        return not (paused or self.processes.out_of_time)

    def _train(self) -> None:
        progress = self.progress
        keep_freed_memory()
        if self.task.evaluate_untrained and not progress.step:
            with self.learner.whole():
                self._report_untrained()
        with console.progress("Training", self.steps, progress.step) as show:
            if progress.reported_step < progress.step:
                self._report()
            while self._goes_on():
                shares = Shares(self.task, self.config, progress.micro_batch_size, self.processes)
                with closing(load(shares, range(progress.step + 1, self.steps + 1))) as stream:
                    while self._goes_on() and (result := self._step(stream)):
                        self._report()
                        show(progress.step, f"loss {result.losses['loss']:.3f}")

    def _step(self, stream: Iterator[Share]) -> StepResult | None:
        """One update, or None where it must be tried again with smaller micro-batches."""
        asked_at = time.monotonic()
        with self.profile.step(self.progress.step + 1) if self.profile else nullcontext():
            with phase("data"):
                share = next(stream)
            loaded_at = time.monotonic()
            self.processes.wants_pause = loaded_at > self.deadline
            try:
                result = train_step(self.learner, share)
            except OutOfMemory as error:
                self._halve_micro_batch(error)
                return None
        self.examples += share.batch_size
        self.waiting_seconds += loaded_at - asked_at
        self.busy_seconds += time.monotonic() - asked_at
        self.progress.step = share.step
        self._count(result)
        if self.profile and share.step in self.profile.wanted[-1:]:
            self._report_profile()
        return result

    def _report_profile(self) -> None:
        profile, self.profile = self.profile, None
        if profile:
            profile.report(self.folder.path / "profile" / "trace.json")

    def _halve_micro_batch(self, error: OutOfMemory) -> None:
        progress = self.progress
        if progress.micro_batch_size == 1:
            raise LockstepError(
                f"{error} Step {progress.step + 1} does not fit even one example at a time. Use a "
                "smaller model or shorter examples, mixed precision, or a device with more memory."
            ) from None
        progress.micro_batch_size = math.ceil(progress.micro_batch_size / 2)
        size = progress.micro_batch_size
        notice(f"{error} Redoing step {progress.step + 1} in micro-batches of {size}.")
        self.learner.statistics.undo()
        self.learner.gradients.clear()
        error.__traceback__ = None  # its frames hold the graph that did not fit
        gc.collect()
        if self.processes.device.type == "cuda":
            torch.cuda.empty_cache()
        self._record(Recorder.store_settings)

    def _count(self, result: StepResult) -> None:
        progress = self.progress
        if not result.skipped:
            progress.skipped_in_a_row = 0
            for name, value in (*result.losses.items(), ("grad_norm", result.gradient_norm)):
                total, count = progress.window.get(name, (0.0, 0))
                progress.window[name] = [total + value, count + 1]
            return
        progress.skipped_steps += 1
        if math.isfinite(result.losses["loss"]) and self.learner.scaler.get_scale() > 1:
            return  # fp16 is still finding its loss scale
        progress.skipped_in_a_row += 1
        batch = list(batch_of(self.task, self.config, progress.step))
        names = [self.task.name_of(index) for index in batch] if self.task.name_of else batch
        what = f"loss {result.losses['loss']:.3g}, gradient norm {result.gradient_norm:.3g}"
        if progress.skipped_in_a_row >= self.config.max_skipped_steps:
            raise LockstepError(
                f"{progress.skipped_in_a_row} updates in a row were not finite, up to step "
                f"{progress.step} ({what}), whose examples are {some(names, 64)}. The checkpoints "
                "are clean. Check those examples, or start a run with a lower --lr."
            )
        if progress.skipped_steps <= 10:
            notice(f"Skipped step {progress.step} ({what}), with examples {some(names)}.")

    def _report_untrained(self) -> None:
        row: dict[str, float] = {}
        for name, split in self._splits().items():
            row |= _prefixed(name, self._evaluate(split).metrics)
        if row:
            self._record(lambda recorder: recorder.log({"step": 0, **row}, {}))

    def _splits(self) -> dict[str, Any]:
        splits = {"val": self.task.val, "test": self.task.test}
        return {name: split for name, split in splits.items() if split is not None}

    def _report(self) -> None:
        """Log, validate and save, where this step is due for it."""
        config, progress, step = self.config, self.progress, self.progress.step
        is_last = step == self.steps
        row: dict[str, float] = {}
        report = Report({})
        if self.task.val is not None and (is_last or step % config.eval_every == 0):
            with self.learner.whole(), self.learner.averaged():
                report = self._evaluate(self.task.val)
            self._note_validation(report)
            row |= _prefixed("val", report.metrics)
        if self._is_done() or step % config.log_every == 0:
            row = self._training_row() | row
        progress.reported_step = step
        if row:
            self._record(lambda recorder: recorder.log({"step": step, **row}, report.samples))
        if self._is_done() or step % config.save_every == 0 or step == progress.best_step:
            self._save()

    def _training_row(self) -> dict[str, float]:
        progress, step = self.progress, self.progress.step
        row = {name: total / count for name, (total, count) in progress.window.items()}
        row |= self.task.coefficients(step) if self.task.coefficients else {}
        busy = self.busy_seconds or math.inf
        row |= {
            "lr": learning_rate(self.config, step),
            "epoch": step * self.config.batch_size / self.task.train_size,
            "skipped_steps": progress.skipped_steps,
            "examples_per_second": self.examples / busy,
            "data_wait": max(self.processes.each(lambda: self.waiting_seconds / busy)),
        }
        progress.window = {}
        self.examples, self.busy_seconds, self.waiting_seconds = 0, 0.0, 0.0
        return _prefixed("train", row)

    def _evaluate(self, split: Any, at_end: bool = False) -> Report:
        evaluate = self.task.evaluate_at_end if at_end else self.task.evaluate
        assert evaluate, "a task with `val` or `test` needs `evaluate`"
        processes, model = self.processes, self.task.model
        seed_torch(processes.device, self.config.seed, "evaluation")
        with evaluating(model):
            evaluator = Evaluator(processes.device, self.config.seed, processes)
            report = evaluate(model, evaluator, split)
        metrics = processes.on_main(lambda: {n: float(v) for n, v in report.metrics.items()})
        return Report(metrics, report.samples)

    def _note_validation(self, report: Report) -> None:
        progress, name = self.progress, self.task.best_by
        sign = 1 if self.task.higher_is_better else -1
        best = sign * progress.best_metrics[name] if name and progress.best_step else -math.inf
        if name is None or sign * report.metrics[name] > best:
            progress.best_step, progress.best_metrics = progress.step, dict(report.metrics)
            progress.validations_since_best = 0
        else:
            progress.validations_since_best += 1
        if self._is_done() and progress.step < self.steps:
            notice(f"No better val/{name} in {self.config.patience} validations, so the run ends.")

    def _save(self) -> None:
        here = (self.progress.step, self.progress.reported_step)
        if here != self.saved:
            with self.learner.whole(with_optimizer=True):
                self._record(Recorder.save)
            self.saved = here

    def _export(self) -> int:
        """Put the best weights into `model/` and into the model, and return their step."""
        weights, step = self.processes.on_main(self._best_weights)
        load_weights(self.task, weights)
        self._record(lambda recorder: recorder.export(step))
        return step

    def _best_weights(self) -> tuple[dict[str, torch.Tensor], int]:
        best = self.progress.best_step
        if self.task.best_by and best not in (None, self.progress.step):
            assert best is not None
            try:
                state, _ = Checkpoints(self.folder.path).load(best)
                return state["model"] | state.get("average", {}), best
            except Damaged as error:
                notice(f"Warning: exporting the last weights; the best, of step {best}: {error}.")
        with self.learner.averaged():
            return self.learner.weights(), self.progress.step

    def _pause(self) -> None:
        self._save()
        number = self.processes.signal
        reason = f"Stopped by {signal.Signals(number).name}" if number else "Paused"
        self._record(lambda recorder: recorder.announce_pause(reason))
        with self.learner.whole():
            self._export()
        self._record(lambda recorder: recorder.history.draw())

    def _finish(self) -> None:
        step = self._export()
        results: dict[str, float] = {"step": self.progress.step, "model_step": step}
        if step == self.progress.best_step:
            results |= _prefixed("val", self.progress.best_metrics)
        test = Report({}) if self.task.test is None else self._evaluate(self.task.test)
        results |= _prefixed("test", test.metrics)
        for name, split in self._splits().items() if self.task.evaluate_at_end else ():
            results |= _prefixed(name, self._evaluate(split, at_end=True).metrics)
        self._record(lambda recorder: recorder.finish(results, test.samples))
        self._record(lambda recorder: recorder.announce_end(results))


def _prefixed(split: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{split}/{name}": value for name, value in metrics.items()}
