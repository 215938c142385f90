"""The training loop, with its logging, validation, checkpoints and ways to end."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from statistics import median
from typing import TypeVar

from common.core.console import notice
from common.core.devices import bf16_advice, default_device, is_out_of_memory
from common.core.errors import LocalError, LockstepError, Stopped
from common.core.evaluation import Evaluator, Interrupted, Report, evaluating
from common.core.profiling import Profile, phase
from common.core.progress import progress as progress_bar
from common.data.reading import ReadingFlags
from common.distributed.accelerator import describe
from common.distributed.processes import OutOfMemory
from common.run.checkpoint import Progress
from common.run.folder import RunFolder
from common.settings.config import Config
from common.settings.defaults import EffortSettings
from common.training.learner import Learner, load_weights
from common.training.loader import LocalBatch, LocalBatches, load
from common.training.micro_batch import with_micro_batch_size
from common.training.recorder import Recorder
from common.training.recovery import count_skipped, halve_micro_batch
from common.training.step import StepResult, Turns
from common.training.validation import Validator, prefixed

# Telling the user, after a run's first steps, how long it will take.

MIN_STEPS = 3
MAX_STEPS = 20
ENOUGH_SECONDS = 10.0
LONG_MINUTES = 30


class Forecast:
    """Tells the user, after a run's first steps, how long it will take."""

    def __init__(self, steps: int, config: Config) -> None:
        self.steps = steps
        is_chosen = not {"steps", "epochs"} & config.model_fields_set and config.preset != "paper"
        has_effort = isinstance(config, EffortSettings) and config.effort != "quick"
        self.could_be_quicker = is_chosen and has_effort
        self._seconds: list[float] | None = []

    def count(self, step: int, seconds: float) -> None:
        """Note a step's time, and speak once when there are enough."""
        if (times := self._seconds) is None:
            return
        times.append(seconds)
        has_waited = len(times) >= MIN_STEPS and sum(times) > ENOUGH_SECONDS
        if (has_waited or len(times) == MAX_STEPS) and step < self.steps:
            self._seconds = None
            minutes = median(times) * (self.steps - step) / 60
            message = f"At this pace the other {self.steps - step:,} steps take {_worded(minutes)}."
            if minutes > LONG_MINUTES and self.could_be_quicker:
                message += " For a result in minutes, give --effort quick and another --output."
            if minutes > LONG_MINUTES:
                message += f" {bf16_advice(default_device())}"
            notice(message.strip())


def _worded(minutes: float) -> str:
    if minutes < 1.5:
        return "a minute or less"
    return f"about {minutes:.0f} minutes" if minutes < 100 else f"about {minutes / 60:,.0f} hours"


# The training loop, with its logging, validation, checkpoints and ways to end.

T = TypeVar("T")


class Loop:
    """The loop, which every process runs, taking each decision from values that all share."""

    def __init__(self, learner: Learner, progress: Progress, folder: RunFolder, started: float):
        self.learner = learner
        self.progress = progress
        self.folder = folder
        self.config = learner.config
        self.task = learner.task
        self.processes = learner.processes
        assert self.config.steps is not None
        self.steps = self.config.steps
        self.deadline = started + 60 * (self.config.max_minutes or math.inf)
        self.saved = (progress.step, progress.reported_step) if progress.step else None
        self.examples = 0
        self.busy_seconds = 0.0
        self.waiting_seconds = 0.0
        self.turns = Turns(learner)
        self.validator = Validator(learner, progress)
        self.forecast = Forecast(self.steps, self.config)
        self.is_streamed = ReadingFlags.of(self.config).stream
        self.recorder: Recorder | None = None
        self.profile: Profile | None = None
        if self.config.profile and self.processes.is_main:
            last = min(self.steps, self.config.stop_at or self.steps)
            self.profile = Profile(self.processes.device, progress.step + 1, last)

    def run(self) -> None:
        """Train until the run ends or pauses."""
        status = 1
        try:
            self.processes.on_main(self._begin)
            with self.processes.watchdog.during("working"):
                self._train()
            if self._is_done():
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
        signalled = self.processes.each(self.processes.was_signalled)
        if status:
            # A Ctrl-C reaches the launcher too, and a signal that all processes had came from it.
            is_ctrl_c = self.processes.signal == signal.SIGINT
            raise Stopped(
                self.processes.signal, is_ctrl_c or (len(signalled) > 1 and all(signalled))
            )

    def _record(self, action: Callable[[Recorder], T]) -> list[T | None]:
        """Have the main process write something. If it cannot, all processes fail together."""
        return self.processes.each(lambda: action(self.recorder) if self.recorder else None)

    def _begin(self) -> None:
        hardware = describe(self.processes.accelerator)
        config = with_micro_batch_size(self.config, self.progress.micro_batch_size)
        self.folder.begin(config, hardware, self.task.data.fingerprint)
        evaluation = self.task.evaluation
        self.folder.note(
            best_by=evaluation.best_by,
            higher_is_better=evaluation.higher_is_better,
            has_overview=bool(evaluation.overview),
        )
        self.recorder = Recorder(self.folder, self.learner, self.progress)

    def _is_done(self) -> bool:
        return self.progress.is_done(self.config)

    def _goes_on(self) -> bool:
        if self._is_done():
            return False
        if self.turns.is_in_mid_step:
            return True
        if self.processes.signal:
            raise Interrupted
        paused = self.progress.step >= (self.config.stop_at or math.inf)
        return not (paused or self.processes.out_of_time)

    def _evaluator(self) -> Evaluator:
        return Evaluator(self.processes.device, self.config.seed, self.processes)

    def _train(self) -> None:
        progress = self.progress
        if self.task.data.prepare and not self._is_done():
            with evaluating(self.task.model):
                self.task.data.prepare(self._evaluator())
        if not progress.step:
            self._report_start()
        with progress_bar("Training", self.steps, progress.step) as show:
            if progress.reported_step < progress.step:
                self._report()
            while self._goes_on():
                self._record(Recorder.wait_for_save)  # no thread may be at work during a fork
                batches = LocalBatches(
                    self.task, self.config, progress.micro_batch_size, self.processes
                )
                with closing(load(batches, range(progress.step + 1, self.steps + 1))) as stream:
                    while self._goes_on() and (result := self._step(stream)):
                        self._report()
                        show(progress.step, f"loss {result.losses['loss']:.3f}")

    def _report_start(self) -> None:
        with self._saving_on_failure("The evaluation before training"):
            report = self.validator.untrained()
        if report.metrics:
            row = {"step": 0, **report.metrics}
            self._record(lambda recorder: recorder.log(row, report.samples))
        if self.progress.best_step == 0:
            self._save(waits=False)

    def _step(self, stream: Iterator[LocalBatch]) -> StepResult | None:
        """Make one update. Return None if it must be tried again with smaller micro-batches."""
        asked_at = time.monotonic()
        with self.profile.step(self.progress.step + 1) if self.profile else nullcontext():
            with phase("data"), self._saving_on_failure("Loading the next batch"):
                local_batch = self._next(stream)
            loaded_at = time.monotonic()
            self.processes.wants_pause = loaded_at > self.deadline
            try:
                result = self.turns.take(local_batch)
            except OutOfMemory as error:
                halve_micro_batch(self.learner, self.progress, error)
                self._record(Recorder.store_settings)
                return None
        self.examples += local_batch.batch_size
        self.waiting_seconds += loaded_at - asked_at
        self.busy_seconds += time.monotonic() - asked_at
        self.progress.step = local_batch.step
        self.forecast.count(local_batch.step, time.monotonic() - asked_at)
        self._count(result)
        if self.profile and local_batch.step == self.profile.wanted.stop - 1:
            self._report_profile()
        return result

    def _next(self, stream: Iterator[LocalBatch]) -> LocalBatch:
        """A store may fail one process alone, and the main one must know of that to save."""
        if not self.is_streamed:
            return next(stream)
        box: list[LocalBatch] = []
        self.processes.together(lambda: box.append(next(stream)))
        return box[0]

    def _report_profile(self) -> None:
        profile = self.profile
        self.profile = None
        if profile:
            profile.report(self.folder.path / "profile" / "trace.json")

    def _count(self, result: StepResult) -> None:
        progress = self.progress
        if result.skipped:
            count_skipped(self.learner, progress, result)
            return
        progress.skipped_in_a_row = 0
        for name, value in (*result.losses.items(), ("grad_norm", result.gradient_norm)):
            total, count = progress.window.get(name, (0.0, 0))
            progress.window[name] = [total + value, count + 1]

    def _report(self) -> None:
        """Log, validate and save, where this step is due for it."""
        config = self.config
        progress = self.progress
        step = self.progress.step
        is_due = step in (self.steps, config.give_up_at) or step % config.eval_every == 0
        evaluation = self.task.evaluation
        validates = is_due and (evaluation.val is not None or evaluation.samples is not None)
        if validates or self._is_done() or step % config.log_every == 0:
            self._log(validates)
        progress.reported_step = step
        if self._is_done() or step % config.save_every == 0 or step == progress.best_step:
            self._save(waits=self._is_done())

    def _log(self, validates: bool) -> None:
        config = self.config
        step = self.progress.step
        self._record(Recorder.check_save)
        unreported = deepcopy(self.progress)
        report = Report({})
        if validates:
            if self.learner.shards:  # whose weights cannot be gathered once a process has failed
                self._save()
            with self._saving_on_failure("Validation"):
                report = self.validator.validate()
            name = f"val/{self.task.evaluation.best_by}"
            self._announce_validation(report)
            if self.progress.gives_up(config):
                notice(f"No clearly better {name} in {step} steps, so the run ends.")
            elif self._is_done() and step < self.steps:
                notice(f"No better {name} in {config.patience} validations, so the run ends.")
        with self._saving_on_failure("Logging", unreported):
            is_due = self._is_done() or step % config.log_every == 0
            row = {**(self._training_row() if is_due else {}), **report.metrics}
            self._record(lambda recorder: recorder.log({"step": step, **row}, report.samples))

    def _announce_validation(self, report: Report) -> None:
        """Print the step, the metric that chooses the exported weights, and its best so far."""
        progress = self.progress
        best_by = self.task.evaluation.best_by
        name = f"val/{best_by}" if best_by else next(iter(report.metrics), None)
        if name is None or not report.metrics:
            return
        line = f"Step {progress.step:,}: {name} {report.metrics[name]:.4g}"
        if best_by and progress.best_step == progress.step:
            line += ", the best so far"
        elif best_by and progress.best_step is not None:
            line += f" (best: {progress.best_metrics[best_by]:.4g} at step {progress.best_step:,})"
        notice(line)

    @contextmanager
    def _saving_on_failure(self, what: str, progress: Progress | None = None) -> Iterator[None]:
        """If the work inside fails, save the run and name that work.

        The other processes may be anywhere by then, so the main one saves without them. `progress`
        is the state to resume from, where the work inside changes it.
        """
        try:
            yield
        except Interrupted:
            raise
        except Exception as error:
            if progress:
                vars(self.progress).update(vars(progress))
            step = self.progress.step
            context = f"{what} failed after step {step}."
            if self.recorder and step and self._save_alone(self.recorder):
                context += " The run is saved there, and the same command resumes it."
            if isinstance(error, LockstepError):
                raise type(error)(f"{context} {error}") from None
            if is_out_of_memory(error):
                raise LocalError(f"{context} It ran out of memory.") from None
            error.add_note(context)
            raise

    def _save_alone(self, recorder: Recorder) -> bool:
        """Save from the main process alone, and return whether this step's checkpoint is there."""
        try:
            if not self.saved or self.saved[0] != self.progress.step:
                if self.learner.shards or self.turns.is_in_mid_step:
                    return False
                recorder.save()
            recorder.wait_for_save()
        except LockstepError:
            return False
        return True

    def _training_row(self) -> dict[str, float]:
        progress = self.progress
        step = self.progress.step
        row = {name: total / count for name, (total, count) in progress.window.items()}
        row |= self.task.objective.coefficients(step) if self.task.objective.coefficients else {}
        busy = self.busy_seconds or math.inf
        row |= {
            "lr": self.learner.active.logged_rate(step),
            "epoch": step * self.config.batch_size / self.task.train_size,
            "skipped_steps": progress.skipped_steps,
            "examples_per_second": self.examples / busy,
            "data_wait": max(self.processes.each(lambda: self.waiting_seconds / busy)),
        }
        progress.window = {}
        self.examples = 0
        self.busy_seconds = 0.0
        self.waiting_seconds = 0.0
        return prefixed("train", row)

    def _save(self, waits: bool = True) -> None:
        here = (self.progress.step, self.progress.reported_step)
        if here != self.saved and (self.progress.step or self.progress.best_step == 0):
            with self.learner.whole(with_optimizer=True):
                self._record(Recorder.save)
            self.saved = here
        if waits:
            self._record(Recorder.wait_for_save)

    def _export(self, is_final: bool) -> int:
        """Put the best weights into `model/` and into the model, and return their step."""
        run = self.folder.path
        weights, step = self.processes.on_main(lambda: self.validator.best_weights(run))
        load_weights(self.task, weights)
        if self.task.weights.finish and is_final:
            with evaluating(self.task.model):
                self.task.weights.finish(self._evaluator())
        self._record(lambda recorder: recorder.export(step))
        return step

    def _pause(self) -> None:
        self._save()
        number = self.processes.signal
        reason = f"Stopped by {signal.Signals(number).name}" if number else "Paused"
        self._record(lambda recorder: recorder.announce_pause(reason))
        if not any(self._record(Recorder.has_better_export)):
            with self.learner.whole(), self._saving_on_failure("The export"):
                step = self._export(is_final=False)
            self._record(lambda recorder: recorder.store_model(step))
        self._record(Recorder.draw)

    def _finish(self) -> None:
        with self.learner.whole():
            with self._saving_on_failure("The export"):
                model_step = self._export(is_final=True)
            with self._saving_on_failure("The final evaluation"):
                report, estimates = self.validator.results(model_step)
        self._check_finite(report)
        self._record(lambda recorder: recorder.finish(report, estimates))
        self._record(lambda recorder: recorder.announce_end(report, estimates))

    def _check_finite(self, report: Report) -> None:
        """Refuse to call a run a success whose main results are not numbers."""
        evaluation = self.task.evaluation
        progress = self.progress
        broken = [
            name
            for name, value in report.metrics.items()
            if name.partition("/")[2] in ("loss", evaluation.best_by) and not math.isfinite(value)
        ]
        if evaluation.val is not None and progress.best_step is None:
            broken.append(f"val/{evaluation.best_by}")
        if progress.skipped_in_a_row >= progress.step:
            broken.append("train/loss")
        if broken:
            raise LockstepError(
                f"Training has ended and is saved, but {broken[0]} is not finite. Look for values "
                "in that data that are unlike the rest, or start a run with a lower --lr."
            )
