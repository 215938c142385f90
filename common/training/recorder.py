"""All that a run writes down and tells its user. Only the main process has a recorder."""

import math
import shlex
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from common.core.config import Config
from common.core.console import notice
from common.core.environment import resume_command
from common.core.samples import Sample, write_samples
from common.core.storage import json_numbers, write_json, writing
from common.run.checkpoint import Checkpoints, Progress
from common.run.export import export
from common.run.folder import RunFolder
from common.run.history import History, read_rows
from common.run.tracking import Tracker, offline_copies
from common.training.learner import Learner, on_cpu
from common.training.micro_batch import with_micro_batch_size

SECONDS_BETWEEN_DRAWINGS = 60.0


class Recorder:
    """Writes the run's history, checkpoints and export, and tells W&B and the user."""

    def __init__(self, folder: RunFolder, learner: Learner, progress: Progress) -> None:
        self.folder, self.learner, self.progress = folder, learner, progress
        self.run = folder.path
        self._announce_start()
        self.checkpoints = Checkpoints(self.run)
        with writing(self.checkpoints.folder):  # a kill may have come between a save and this
            self.checkpoints.prune(learner.config.keep, progress.best_step)
        self.history = History(self.run, progress.reported_step)
        self.tracker = Tracker(self._config(), self.run, folder.record)
        self._catch_up()
        self._drawn_at = time.monotonic()

    def _announce_start(self) -> None:
        config, size = self.learner.config, self.progress.micro_batch_size
        hardware, count = self.folder.record["hardware"], self.learner.processes.count
        weights = sum(p.numel() for p in self.learner.task.model.parameters() if p.requires_grad)
        where = f"{count} {hardware['device']} {'process' if count == 1 else 'processes'}"
        if hardware["machines"] > 1:
            where += f" of {hardware['machines']} machines"
        where += f" in {hardware['precision']}"
        if hardware["sharded"]:
            where += " with FSDP2"
        notice(
            f"{config.recipe} ({config.preset}): {weights:,} weights, {config.steps:,} steps of "
            f"{config.batch_size} in micro-batches of {size}, on {where}, into {self.run}"
        )
        if (idle := count - math.ceil(config.batch_size / size)) > 0:
            notice(f"That leaves {idle} without work. A smaller --micro-batch-size would use all.")

    def _catch_up(self) -> None:
        """Offer W&B all that earlier launches logged."""
        if not self.tracker.is_on:
            return
        earlier = offline_copies(self.run, self.folder.record)
        self.folder.note(wandb=self.tracker.identity)
        for row in read_rows(self.history.path):
            files = {path.stem: path for path in self._samples(row["step"]).glob("[!.]*")}
            self._track({n: math.nan if v is None else v for n, v in row.items()}, files)
        self.tracker.retire_offline_copies(earlier)

    def _samples(self, step: float) -> Path:
        return self.run / "samples" / f"step-{step:08d}"

    def _track(self, row: Mapping[str, float], files: Mapping[str, Path]) -> None:
        progress, config = self.progress, self.learner.config
        # The last step's row stays open for the test's metrics.
        is_last = progress.is_done(config.steps, config.patience) and row["step"] == progress.step
        samples = {f"samples/{name}": path for name, path in files.items()}
        self.tracker.log(row, samples, more=is_last)
        if row["step"] == progress.best_step:
            best = {"step": progress.best_step, **progress.best_metrics}
            self.tracker.summarise({f"best/{name}": value for name, value in best.items()})

    def _config(self) -> Config:
        config = with_micro_batch_size(self.learner.config, self.progress.micro_batch_size)
        return self.folder.storable(config)

    def store_settings(self) -> None:
        self.folder.store(self._config())

    def log(self, row: Mapping[str, float], samples: Mapping[str, Sample]) -> None:
        files = write_samples(self._samples(row["step"]), samples)
        self.history.append(row)
        self._track(row, files)
        if time.monotonic() - self._drawn_at > SECONDS_BETWEEN_DRAWINGS:
            self.history.draw()
            self._drawn_at = time.monotonic()

    def save(self) -> None:
        self.history.sync()
        self.checkpoints.save(self.learner.state(), self.progress, self.learner.config.keep)
        if not self.folder.record.get("has_checkpoints"):
            self.folder.note(has_checkpoints=True)

    def export(self, step: int) -> None:
        task = self.learner.task
        tensors = task.model.state_dict().items()
        weights = on_cpu({n: tensor for n, tensor in tensors if n.startswith(task.export.exported)})
        export(self.run, self._config(), weights, step, task.export.assets)
        config, is_hurried = self.learner.config, self.learner.processes.signal
        if config.wandb_log_model and not is_hurried:
            self.tracker.store_model(self.run / "model", step, config.timeout_seconds)

    def announce_pause(self, reason: str) -> None:
        notice(
            f"{reason} at step {self.progress.step} of {self.learner.config.steps}, and saved. "
            f"To go on:\n  {resume_command(self.run)}"
        )

    def finish(self, results: dict[str, float], test_samples: Mapping[str, Sample]) -> None:
        files = write_samples(self.run / "samples" / "test", test_samples)
        self.history.draw()
        results = results | {f"untrained/{n}": v for n, v in self.history.untrained().items()}
        write_json(self.run / "results.json", json_numbers(results))
        tested = {name: value for name, value in results.items() if name.startswith("test/")}
        media = {f"samples/test-{name}": path for name, path in files.items()}
        self.tracker.log({"step": results["step"], **tested}, media)
        self.tracker.summarise(results)

    def close(self, exit_status: int) -> None:
        endings = {1: "crashed", 128 + signal.SIGINT: "interrupted"}
        endings[0] = "finished" if (self.run / "results.json").exists() else "paused"
        status = endings.get(exit_status, "preempted")
        self.tracker.finish(exit_status, status, self.learner.processes.was_signalled)

    def announce_end(self, results: Mapping[str, float]) -> None:
        best = self.progress.best_step
        samples = self._samples(best) if best else self.run / "samples" / "test"
        places = {name: f"{value:.4g}" for name, value in results.items() if "/" in name}
        for name, value in self.history.untrained().items():
            if name in places:
                places[name] += f" (untrained: {value:.4g})"
        places["Model"] = f"{self.run / 'model'} (step {results['model_step']})"
        places["Curves"] = str(self.run / "samples" / "curves.png")
        if samples.is_dir():
            places["Samples"] = (
                f"{samples}/ ({', '.join(sorted(p.name for p in samples.iterdir()))})"
            )
        if self.tracker.where:
            places["W&B"] = self.tracker.where
        width = max(map(len, places))
        lines = [f"  {name:<{width}}  {value}" for name, value in places.items()]
        if command := self.learner.task.export.next_command:
            command = command.replace("{run}", shlex.quote(str(self.run)))
            lines += ["Try next:", f"  {command}"]
        notice("\n".join([f"Finished at step {self.progress.step}.", *lines]))
