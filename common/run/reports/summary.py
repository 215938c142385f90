"""What a run folder says of its run, read without its recipe and without changing it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from common.core.console import notice
from common.core.errors import UserError, first_line
from common.core.headline import Estimate
from common.core.storage import expand_home, read_json
from common.models.exported import WEIGHTS
from common.run import history as curves
from common.run.checkpoint import Checkpoints
from common.run.estimates import read_estimates
from common.run.export.model_folder import UNFINISHED
from common.run.folder import HOLDER, LOCK
from common.run.history import read_history
from common.run.migrations import read_record

ABSENT = "-"
DEEPEST = 3
"""How many folders down a search for runs goes."""
QUALITY_METRICS = {
    "brier": False,
    "rmse": False,
    "map_at_r": True,
    "cider_d": True,
    "knn_accuracy": True,
    "state_r2": True,
    "target_speaker_accuracy": True,
}
"""Measures that no setting rescales -> whether higher is better. They rank before any loss."""
PLAIN_METRICS = (
    "accuracy",
    "mean_average_precision",
    "r2",
    "recall_at_1",
    "knn_accuracy",
    "cider_d",
)
"""Those that people know best."""


@dataclass(frozen=True)
class Summary:
    """What a run folder says of its run."""

    settings: dict[str, Any]
    results: dict[str, Any]
    rows: list[dict[str, Any]]
    path: Path = Path()
    state: str = "finished"
    """`finished`, `running`, `stopped` with a checkpoint or an error, or `killed`."""
    started: str = ""
    metric: str = "val/loss"
    """The validation metric that ranks it: a measure of quality where it has one."""
    higher_is_better: bool = False
    has_overview: bool = False
    """Whether its training curves are only noise, and `curves.png` shows something else."""
    commands: str = ""
    validation_data: str = ""
    """A digest of what `metric` was measured on."""
    task: str = ""
    """What it has learned to tell: the kind of data and of label, and the classes."""
    data: str = ""
    """A digest of all of `--data`, whatever was held out of it."""
    test_data: str = ""
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    megabytes: float | None = None
    milliseconds: float | None = None
    """For one input, where that has been timed."""

    @property
    def best(self) -> float | None:
        """The exported weights' value of `metric`, or the best so far."""
        if self.state == "finished" and self.metric in self.results:
            return self.results[self.metric]
        values = [row[self.metric] for row in self.rows if row.get(self.metric) is not None]
        return (max if self.higher_is_better else min)(values, default=None)


def is_held(run: Path) -> bool:
    """Whether a live process holds the run."""
    if not (run / HOLDER).exists():
        return False
    try:
        with FileLock(run / LOCK, timeout=0):
            return False
    except (Timeout, OSError):  # a lock that we may not even try is somebody else's
        return True


def read_summary(run: Path) -> Summary:
    """Read a run folder, without its recipe."""
    if not (run / "run.json").is_file():
        problem = "is not a run folder" if run.exists() else "does not exist"
        raise UserError(f"{run} {problem}. Give the --output of a training run.")
    record = read_record(run / "run.json", run)
    try:
        settings = {
            "recipe": record["recipe"],
            **yaml.safe_load((run / "config.yaml").read_bytes()),
        }
        facts = {name: record["hardware"][name] for name in ("processes", "device", "precision")}
        facts["data_fingerprint"] = record["data_fingerprint"].get("training")
        facts["git_commit"] = (record["git"]["commit"] or ABSENT)[:10]
        rows = read_history(run / "metrics.jsonl")
        results = {name: value for row in rows for name, value in row.items()}
        results = {
            n: v for n, v in results.items() if n in ("step", "train/loss") or n[:4] == "val/"
        }
        if saved := Checkpoints(run).steps():  # a run may stop between two logged rows
            results["step"] = max(results.get("step", 0), saved[-1])
        is_finished = (run / "results.json").is_file()
        results |= read_json(run / "results.json") if is_finished else {}
        started = record["launches"][0]["started"]
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{run} is damaged ({first_line(error)}). Restore it from a copy."
        ) from None
    results = {name: v for name, v in results.items() if not name.startswith("untrained/")}
    metric = record.get("best_by")
    higher_is_better = bool(record.get("higher_is_better"))
    if metric in (None, "loss"):
        measured = (name for name in QUALITY_METRICS if f"val/{name}" in results)
        metric = next(measured, "loss")
        higher_is_better = QUALITY_METRICS.get(metric, higher_is_better)
    return Summary(
        settings | facts,
        {"finished": "yes" if is_finished else "no"} | results,
        rows,
        run,
        "finished" if is_finished else _unfinished_state(run),
        started,
        f"val/{metric}",
        higher_is_better,
        bool(record.get("has_overview")),
        " ".join(str(launch.get("command", "")) for launch in record["launches"]),
        _validation_data(record["data_fingerprint"]),
        _task(about := _about_model(run)),
        str(about.get("data_digest") or ""),
        str(record.get("test_fingerprint") or ""),
        read_estimates(run) if is_finished else {},
        weights.stat().st_size / 1e6 if (weights := run / "model" / WEIGHTS).is_file() else None,
    )


def _about_model(run: Path) -> dict[str, Any]:
    for name in ("model", UNFINISHED):
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((run / name / "model.json").read_bytes()))
    return {}


def _task(about: Mapping[str, Any]) -> str:
    assets = about.get("assets") or {}
    labels = assets.get("labels")
    kind = "classes" if labels in ("hard", "soft") else labels
    return repr([assets.get("modality"), kind, assets.get("classes"), assets.get("label_name")])


def _validation_data(fingerprint: Mapping[str, str]) -> str:
    """Identify the validation data. Without a digest of its own, it follows the training data."""
    validation = fingerprint.get("validation", "")
    if re.search("[0-9a-f]{16}", validation) and not validation.startswith("0 "):
        return validation
    return repr([value for name, value in sorted(fingerprint.items()) if name != "pretrained"])


def _unfinished_state(run: Path) -> str:
    if is_held(run):
        return "running"
    return "killed" if (run / HOLDER).exists() else "stopped"


def runs_below(folder: Path, depth: int = DEEPEST) -> list[Path]:
    """Return the run that a folder is, or those within it, such as a search's trials."""
    if (folder / "run.json").is_file():
        return [folder]
    children = sorted(child for child in folder.glob("[!.]*") if child.is_dir()) if depth else []
    return [run for child in children for run in runs_below(child, depth - 1)]


def read_summaries(paths: Iterable[Path]) -> dict[str, Summary]:
    """Read runs and folders of runs, by short names. A damaged run in a folder is left out."""
    found: dict[Path, Summary] = {}
    for path in map(expand_home, paths):
        if path.suffix in (".png", ".html", ".csv") and path.is_file():
            continue  # `runs/*` also names what our commands leave there
        runs = runs_below(path) or [path]
        for run in runs:
            try:
                found[run] = read_summary(run)
            except UserError as error:
                if runs == [path]:
                    raise
                notice(f"Warning: {error}")
    if not found:
        raise UserError("There is no run to show. Give run folders, or a folder that holds some.")
    names = [run.absolute().name for run in found]
    labels = names if len(set(names)) == len(names) else list(map(str, found))
    return dict(zip(labels, found.values(), strict=True))


def as_cell(value: Any, float_format: str = "{:.4g}") -> str:
    """Return a value as the text of a table's cell."""
    if isinstance(value, list):
        return ",".join(map(str, value)) or ABSENT
    return (
        ABSENT
        if value is None
        else (float_format if isinstance(value, float) else "{}").format(value)
    )


def side_by_side(columns: Sequence[Mapping[str, Any]], float_format: str) -> list[list[str]]:
    """Return a row for each name: that name, and its value in each column."""
    names = dict.fromkeys(name for column in columns for name in column)
    return [[str(n), *(as_cell(column.get(n), float_format) for column in columns)] for n in names]


def differing_settings(runs: Iterable[Summary]) -> list[list[str]]:
    """Return a row for each setting in which the runs differ."""
    rows = side_by_side([run.settings for run in runs], "{}")
    return [row for row in rows if len(set(row[1:])) > 1 and row[0] != "output"]


def plain_metric(runs: Collection[Summary], split: str) -> list[str]:
    """Return the best known metric that any of the runs has for this split, or none."""
    names = (f"{split}/{name}" for name in PLAIN_METRICS)
    return [name for name in names if any(name in run.results for run in runs)][:1]


def panels_of(runs: Mapping[str, Summary]) -> curves.Panels:
    """Return a panel for each metric, with a curve for each run."""
    panels: curves.Panels = {}
    for label, run in runs.items():
        for name, points in curves.curves_of(run.rows).items():
            if not (run.has_overview and name.startswith("train/")):
                panels.setdefault(name, {})[label] = points
    return dict(sorted(panels.items()))
