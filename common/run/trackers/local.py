"""TensorBoard and MLflow, through Accelerate's trackers. Their troubles never stop a run.

Like W&B they are copies of `metrics.jsonl`, so a resume loses and doubles no row.
"""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate.tracking import MLflowTracker, TensorBoardTracker

from common.core.console import notice, shell_word
from common.core.errors import first_line, missing_extra
from common.run.folder import RunFolder
from common.run.history import each_row
from common.run.trackers.wandb_copy import samples_folder
from common.settings.config import Config

Row = Mapping[str, float | None]


def check_installed(config: Config) -> None:
    """Refuse a `--log-with` whose library is not installed."""
    for name in config.log_with:
        if find_spec(name) is None:
            raise missing_extra(f"--log-with {name}", name, name)


class TensorBoardCopy:
    """The run's `tensorboard/` folder, which each launch writes anew."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
        self.tracker = TensorBoardTracker("tensorboard", str(folder.path))
        self.tracker.start()
        self.where = f"tensorboard --logdir {shell_word(folder.path / 'tensorboard')}"
        settings = "\n".join(
            f"    {name}: {value!r}" for name, value in config
        )  # as code, not markup
        self.tracker.log({"settings": settings}, 0)

    def log(self, step: int, values: dict[str, float], samples: Path) -> None:
        import numpy as np
        import soundfile
        from PIL import Image

        self.tracker.log(values, step)
        for path in sorted(samples.glob("*.png")):
            with Image.open(path) as image:
                pixels = np.asarray(image.convert("RGB"))[None]
            self.tracker.log_images({f"samples/{path.stem}": pixels}, step, dataformats="NHWC")
        for path in sorted(samples.glob("*.wav")):
            wave, rate = soundfile.read(path)
            self.tracker.writer.add_audio(f"samples/{path.stem}", wave, step, rate)

    def finish(self, status: str) -> None:
        self.tracker.finish()


class MlflowCopy:
    """One MLflow run for all launches, wherever MLFLOW_TRACKING_URI says."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or config.wandb_project or "lockstep"
        mlflow.set_experiment(experiment)
        query = f"tags.lockstep_id = '{folder.record['id']}'"
        earlier: Any = mlflow.search_runs(filter_string=query, output_format="list")
        self.tracker = MLflowTracker(
            experiment,
            run_id=earlier[0].info.run_id if earlier else None,
            run_name=folder.path.absolute().name,
            tags={"lockstep_id": folder.record["id"]},
        )
        self.tracker.start()
        run = self.tracker.active_run
        client = mlflow.MlflowClient()
        if not run.data.params:  # which MLflow lets nobody change
            self.tracker.store_init_configuration(config.model_dump(mode="json"))
        self.sent = {
            (metric.step, name)
            for name in run.data.metrics
            for metric in client.get_metric_history(run.info.run_id, name)
        }
        self.where = f"run {run.info.run_id} of the experiment {experiment}"

    def log(self, step: int, values: dict[str, float], samples: Path) -> None:
        named = {re.sub(r"[^\w\-. /]", "_", name): value for name, value in values.items()}
        if new := {name: value for name, value in named.items() if (step, name) not in self.sent}:
            self.tracker.log(new, step)
            if samples.is_dir():
                self.tracker.log_artifacts(str(samples), f"samples/{samples.name}")

    def finish(self, status: str) -> None:
        import mlflow

        mlflow.end_run({"finished": "FINISHED", "crashed": "FAILED"}.get(status, "KILLED"))


class LocalTrackers:
    """Those of `--log-with`. One that fails is dropped with a warning."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.run = folder.path
        self.copies: dict[str, TensorBoardCopy | MlflowCopy] = {}
        for title, kind in (("TensorBoard", TensorBoardCopy), ("MLflow", MlflowCopy)):
            if title.lower() in config.log_with:
                try:
                    self.copies[title] = kind(folder, config)
                except Exception as error:
                    _warn(title, error)
        for row in each_row(self.run / "metrics.jsonl") if self.copies else ():
            self.log(row)

    def log(self, row: Row, samples: Path | None = None) -> None:
        """Send a row of metrics and its samples to each tracker."""
        step = int(row["step"] or 0)
        values = {n: value for n, value in row.items() if "/" in n and value is not None}
        self._each(lambda copy: copy.log(step, values, samples or samples_folder(self.run, step)))

    def finish(self, status: str) -> None:
        """End each tracker's run with this status."""
        self._each(lambda copy: copy.finish(status))

    def _each(self, call: Callable[[TensorBoardCopy | MlflowCopy], None]) -> None:
        for title, copy in list(self.copies.items()):
            try:
                call(copy)
            except Exception as error:
                del self.copies[title]
                _warn(title, error)


def _warn(title: str, error: Exception) -> None:
    notice(f"{title} failed ({first_line(error)}). Training goes on; metrics.jsonl has every row.")
