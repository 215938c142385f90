"""All that a run writes down and tells its user. Only the main process has a recorder."""

import math
import re
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

from common.core.cache_folder import digest_of
from common.core.console import notice, shell_command, shell_word
from common.core.environment import TYPED_COMMAND
from common.core.errors import LockstepError, first_line
from common.core.evaluation import Report
from common.core.headline import Estimate
from common.core.samples import IN_A_TABLE, Sample, write_samples
from common.core.storage import json_numbers, read_json, write_file, write_json, writing
from common.models import trained_on
from common.models.trained_on import pretrained_parts
from common.run.checkpoint import Checkpoints, Progress
from common.run.estimates import read_estimates, write_estimates
from common.run.export.card import CARD, NEW_CARD, model_card, without_private
from common.run.export.model_folder import UNFINISHED, export, exported_weights, write_model
from common.run.folder import RunFolder
from common.run.history import History
from common.run.trackers.local import LocalTrackers
from common.run.trackers.wandb import Tracker
from common.run.trackers.wandb_copy import (
    note_delivery,
    open_tracker,
    samples_folder,
    send_results,
    send_row,
    status_of,
)
from common.settings.config import Config
from common.training.learner import Learner, on_cpu
from common.training.micro_batch import with_micro_batch_size
from common.training.start import fingerprint_of_test
from common.training.validation import prefixed
from common.training.verdict import Verdict

# Keeping the samples of a long run to a number that does not grow.

MAX_KEPT = 50
NEWEST_KEPT = 10


def thin_samples(run: Path, step: int, best_step: int | None) -> None:
    """Remove the samples that leave the smallest gap. The first, the best and the newest stay."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "samples").iterdir())
    steps = sorted(
        sampled_step for name in names if name and (sampled_step := int(name[1])) <= step
    )
    if len(steps) <= MAX_KEPT:
        return
    places = [i for i in range(1, len(steps) - NEWEST_KEPT) if steps[i] != best_step]
    spare = min(places, key=lambda i: steps[i + 1] - steps[i - 1])
    shutil.rmtree(run / "samples" / f"step-{steps[spare]:08d}", ignore_errors=True)


# The command that takes up a paused run.


def resume_command(output: Path) -> str:
    """Return the command that the user typed, without its pause and with its run folder."""
    words = list(TYPED_COMMAND)
    if len(words) > 1 and Path(words[1]).name in ("accelerate", "lockstep", "torchrun"):
        words = words[1:]
    is_python = Path(words[0]).name.startswith("python")  # which must be this very environment's
    kept = [words[0] if is_python else Path(words[0]).name]
    dropping = False
    for word in words[1:]:
        if word.startswith("--"):
            dropping = word.partition("=")[0].replace("_", "-") in ("--stop-at", "--output")
        if not dropping:
            kept.append(word)
    command = shell_command([*kept, "--output", output])
    if shutil.which(kept[0]) is None:
        return f"{command}\n  (with {shell_word(Path(words[0]).absolute().parent)} on your PATH)"
    return command


# All that a run writes down and tells its user. Only the main process has a recorder.

MIN_FOR_A_GPU = 32
SECONDS_BEFORE_FIRST_DRAWING = 10.0
SECONDS_BETWEEN_DRAWINGS = 60.0


class Recorder:
    """Writes the run's history, checkpoints and export, and tells W&B and the user."""

    def __init__(self, folder: RunFolder, learner: Learner, progress: Progress) -> None:
        self.folder = folder
        self.learner = learner
        self.progress = progress
        self.run = folder.path
        self._announce_start()
        self.checkpoints = Checkpoints(self.run, pinned=folder.record.get("extended_from"))
        with writing(self.checkpoints.folder):  # a kill may have come between a save and this
            self.checkpoints.prune(learner.config.keep, progress.best_step)
        self.history = History(self.run, progress.reported_step)
        self.tracker = self._open_tracker()
        self.local_trackers = LocalTrackers(folder, self._config())
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self._drawn_at = time.monotonic() - SECONDS_BETWEEN_DRAWINGS + SECONDS_BEFORE_FIRST_DRAWING

    def _announce_start(self) -> None:
        config = self.learner.config
        size = self.progress.micro_batch_size
        hardware = self.folder.record["hardware"]
        count = self.learner.processes.count
        weights = sum(p.numel() for p in self.learner.task.model.parameters() if p.requires_grad)
        where = f"{count} {hardware['device']} {'process' if count == 1 else 'processes'}"
        if hardware["machines"] > 1:
            where += f" of {hardware['machines']} machines"
        where += f" in {hardware['precision']}"
        if hardware["sharded"]:
            where += " with FSDP2"
        learned = f"{weights:,} weight{'s' * (weights != 1)}"
        if solved := self.learner.task.weights.solved:
            learned = f"{solved:,} weights in closed form and {weights:,} by gradient"
        if description := self.learner.task.objective.description:
            learned = f"{description}. {learned} to train"
        notice(
            f"{config.recipe} ({config.preset}): {learned}, {config.steps:,} steps of "
            f"{config.batch_size} in micro-batches of {size}, on {where}, into {self.run}"
        )
        if (idle := count - math.ceil(config.batch_size / size)) > 0:
            notice(f"That leaves {idle} without work. A smaller --micro-batch-size would use all.")
        each = config.batch_size // count
        if hardware["device"] == "cuda" and count > 1 and each < MIN_FOR_A_GPU:
            notice(
                f"This run is small for {count} GPUs: each gets {each} examples of a step, so "
                "fewer would be about as fast. Lower the launcher's --num_processes."
            )

    def _open_tracker(self) -> Tracker:
        return open_tracker(self.folder, self._config(), self.progress)

    def _config(self) -> Config:
        config = with_micro_batch_size(self.learner.config, self.progress.micro_batch_size)
        return self.folder.storable(config)

    def store_settings(self) -> None:
        """Write the run's config.yaml."""
        self.folder.store(self._config())

    def check_save(self) -> None:
        """Raise what has kept the last checkpoint from the disk, without waiting for it."""
        if self._saving and self._saving.done():
            self.wait_for_save()

    def log(self, row: Mapping[str, float], samples: Mapping[str, Sample]) -> None:
        """Record a row of metrics and its samples, in the run folder and in the trackers."""
        files = self._write_samples(samples_folder(self.run, row["step"]), samples)
        if files and not self.folder.record.get("keeps_all_samples"):
            thin_samples(self.run, int(row["step"]), self.progress.best_step)
        self.history.append(row)
        send_row(self.tracker, row, files, self.progress, self.learner.config)
        self.local_trackers.log(row)
        if time.monotonic() - self._drawn_at > SECONDS_BETWEEN_DRAWINGS:
            self.draw()
            self._drawn_at = time.monotonic()

    def _write_samples(self, folder: Path, samples: Mapping[str, Sample]) -> dict[str, Path]:
        try:
            return write_samples(folder, samples)
        except LockstepError as error:
            notice(f"Warning: the samples are left out. {error}")
            return {}

    def draw(self) -> None:
        """Draw curves.png."""
        overview = self.learner.task.evaluation.overview
        try:
            self.history.draw(overview)
        except Exception as error:
            notice(f"Warning: the curves could not be drawn: {first_line(error)}.")

    def save(self) -> None:
        """Copy the state to host memory, and have a thread write it while training goes on."""
        self.wait_for_save()
        self._prepare_for_use()
        self._saving = self._writer.submit(
            self._write_checkpoint, self.learner.state(), deepcopy(self.progress)
        )

    def _write_checkpoint(self, state: dict[str, Any], progress: Progress) -> None:
        self.history.sync()
        self.checkpoints.save(state, progress, self.learner.config.keep)
        if not self.folder.record.get("has_checkpoints"):
            self.folder.note(has_checkpoints=True)

    def wait_for_save(self) -> None:
        """Return once the last checkpoint is on the disk, or raise what kept it from there."""
        saving = self._saving
        self._saving = None
        if saving:
            with self.learner.processes.watchdog.during("working"):
                saving.result()

    def _notes(self) -> dict[str, Any]:
        task = self.learner.task
        config = self._config()
        ancestry = self.folder.ancestry
        return {
            "script": self.folder.script.entry,
            "examples": task.data.example_count or task.train_size,
            "exported": list(task.export.exported),
            "chooses_best": bool(task.evaluation.best_by),
            "learns_labels": config.learns_labels,
            "data_digest": task.data.reading.report.data_digest if task.data.reading else "",
            **({"inputs": inputs} if (inputs := self.folder.record.get("inputs")) else {}),
            "has_init_from": bool(config.init_from),
            **ancestry.record,
            "pretrained": pretrained_parts(dict(config), task.export.assets, ancestry),
        }

    def _prepare_for_use(self) -> None:
        """Write once what a checkpoint lacks of a model, so that a run can be used as it trains."""
        if any((self.run / name / "model.json").is_file() for name in ("model", UNFINISHED)):
            return
        task = self.learner.task
        if task.data.reading and task.data.reading.report.trained_on:
            trained_on.write_digests(
                self.run / trained_on.FILE, task.data.reading.report.trained_on
            )
            trained_on.write_digests(
                self.run / trained_on.HELD_OUT, task.data.reading.report.held_out
            )
        tensors = task.model.state_dict()
        frozen = {n: tensors[n] for n in self.learner.omitted if n.startswith(task.export.exported)}
        write_model(
            self.run / UNFINISHED,
            self._config(),
            on_cpu(frozen),
            0,
            task.export.assets,
            self._notes(),
        )

    def _write_card(self, results: Mapping[str, Any]) -> None:
        """Write the card, or put it beside one that is not as we last wrote it."""
        file = self.run / "model" / CARD
        card = model_card(
            without_private(self._config()), read_json(file.with_name("model.json")), results
        )
        if file.exists() and digest_of(file.read_bytes()) != self.folder.record.get("card"):
            write_file(file.with_name(NEW_CARD), card)
            notice(f"{file} stays as it is. The card of these weights is {NEW_CARD} beside it.")
            return
        write_file(file, card)
        self.folder.note(card=digest_of(card.encode()))

    def export(self, step: int) -> None:
        """Write `model/`, with the weights of this step."""
        task = self.learner.task
        tensors = task.model.state_dict().items()
        weights = on_cpu({n: tensor for n, tensor in tensors if n.startswith(task.export.exported)})
        export(self.run, self._config(), weights, step, task.export.assets, self._notes())
        is_best = step == self.progress.best_step
        self._write_card(prefixed("val", self.progress.best_metrics) if is_best else {})

    def store_model(self, step: int) -> None:
        """Send `model/` to W&B. Another thread reads it, so nothing may write there afterwards."""
        config = self.learner.config
        is_hurried = self.learner.processes.signal
        if config.wandb_log_model and not is_hurried:
            self.tracker.store_model(self.run / "model", step, config.timeout_seconds)

    def has_better_export(self) -> bool:
        """Whether a pause must leave `model/` as it is.

        That holds weights from beyond the checkpoint that the run had to go back to, or those of a
        finished schedule while no validation says that its extension is better.
        """
        exported = exported_weights(self.run)
        if exported is None:
            return False
        step = exported[1]
        is_unranked = self.progress.best_step is None or not self.learner.task.evaluation.best_by
        is_finished_state = is_unranked and step == self.folder.record.get("extended_from")
        if step > self.progress.step or is_finished_state:
            notice(f"model/ keeps the weights of step {step} until the run has better ones.")
            return True
        return False

    def announce_pause(self, reason: str) -> None:
        """Say why the run has paused, and how to resume it."""
        notice(
            f"{reason} at step {self.progress.step} of {self.learner.config.steps}, and saved. "
            f"To go on:\n  {resume_command(self.run)}"
        )

    def finish(self, report: Report, estimates: Mapping[str, Estimate]) -> None:
        """Write the results, their intervals and the test samples."""
        self._write_samples(self.run / "samples" / "test", report.samples)
        self.draw()
        results = dict(report.metrics) | {
            f"untrained/{n}": v for n, v in self.history.untrained().items()
        }
        path = self.run / "results.json"
        task = self.learner.task
        earlier = read_json(path) if path.exists() else {}
        is_same_model = earlier.get("model_step") == results["model_step"]
        if task.evaluation.test is None and is_same_model:  # only exported again
            estimates = read_estimates(self.run) | dict(estimates)
            write_json(path, earlier | json_numbers(results))
        else:
            write_json(path, json_numbers(results))
            self.folder.note(test_fingerprint=fingerprint_of_test(task, self.learner.config))
        write_estimates(self.run, estimates)
        self._write_card(read_json(path))
        self.store_model(int(results["model_step"]))
        if self.checkpoints.pinned:
            self.folder.note(extended_from=None)
            self.checkpoints.pinned = None
            with writing(self.checkpoints.folder):
                self.checkpoints.prune(self.learner.config.keep, self.progress.best_step)
        send_results(self.tracker, self.run)
        tested = {n: value for n, value in results.items() if n.startswith(("step", "test/"))}
        self.local_trackers.log(tested, self.run / "samples" / "test")

    def close(self, exit_status: int) -> None:
        """Tell W&B how the run ended, through a new service if a signal has ended the first."""
        self._writer.shutdown()
        is_finished = (self.run / "results.json").exists()
        status = status_of(exit_status, is_finished)
        self.local_trackers.finish(status)
        is_hurried = self.learner.processes.was_signalled
        self.tracker.finish(exit_status, status, is_hurried)
        if self.tracker.lost_its_service:
            self.tracker = self._open_tracker()
            if is_finished:
                send_results(self.tracker, self.run)
            self.tracker.finish(exit_status, status, is_hurried)
        note_delivery(self.folder, self.tracker)

    def announce_end(self, report: Report, estimates: Mapping[str, Estimate]) -> None:
        """Print the closing summary: a verdict, the main figures, and where everything lies."""
        task = self.learner.task
        best = self.progress.best_step
        verdict = Verdict(
            report.metrics, self.history.untrained(), estimates, task.evaluation, self.progress
        )
        places = verdict.figures()
        if verdict.hides_figures:
            places["All figures"] = str(self.run / "results.json")
        places["Model"] = f"{self.run / 'model'} (step {report.metrics['model_step']})"
        places["Curves"] = str(self.run / "samples" / "curves.png")
        samples = self.run / "samples" / "test" if best is None else samples_folder(self.run, best)
        if samples.is_dir():
            names = sorted(p.name for p in samples.iterdir() if not p.name.startswith(IN_A_TABLE))
            places["Samples"] = f"{samples}/ ({', '.join(names)})"
        if self.tracker.where:
            places["W&B"] = self.tracker.where
        places |= {title: copy.where for title, copy in self.local_trackers.copies.items()}
        width = max(map(len, places))
        lines = [f"Finished at step {self.progress.step}.", *verdict.sentences(), *report.remarks]
        lines += [f"  {name:<{width}}  {value}" for name, value in places.items()]
        command = task.export.next_command
        if command and not (verdict.is_like_chance and "{run}" in command):
            command = command.replace("{run}", shell_word(self.run))
            command = command.replace("{recipe}", shell_word(self.folder.script.program))
            lines += ["Try next:", f"  {command}"]
        notice("\n".join(lines))
