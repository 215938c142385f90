"""`lockstep tune`: a search for good settings."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import yaml
from filelock import FileLock, Timeout
from typer import Option

from common.cli.catalogue import load_recipe
from common.cli.flags import RecipeName, TrainingFlags
from common.cli.recipe import Recipe
from common.core.console import flag, notice, shell_command
from common.core.errors import LockstepError, UserError, first_few, missing_extra
from common.core.outputs import Outputs
from common.core.progress import print_table
from common.core.storage import expand_home, writing
from common.data.reading import with_reading
from common.data.splits.holding_out import folding
from common.run.migrations import read_search
from common.run.reports.ranking import rescales
from common.run.reports.summary import as_cell
from common.settings.config import Config
from common.settings.sections import ADJUSTABLE
from common.training.complete_settings import completed

if TYPE_CHECKING:
    from common.tools.tuning.space import Space
    from common.tools.tuning.study import Study
    from common.training.task import Evaluation, Task

DEFAULT_TRIALS = 20


def tune(
    name: RecipeName,
    flags: TrainingFlags = None,
    *,
    outputs: Outputs,
    output: Annotated[Path, Option(help="A folder for the trials. The same command resumes them.")],
    trials: Annotated[
        int | None, Option(min=1, help="How many to try. By default the space's run_cap, else 20.")
    ] = None,
    space_file: Annotated[
        Path | None,
        Option("--space", help="A W&B sweep file. By default the model's own in sweeps/."),
    ] = None,
) -> None:
    """Search a recipe's settings with Optuna, and rank them by validation data.

    The first trial has the defaults. A setting given as a flag or in --config is not searched.
    """
    if find_spec("optuna") is None:
        raise missing_extra("lockstep tune", "optuna", "tune")
    from common.tools.tuning.space import choose_space
    from common.tools.tuning.study import Study

    flags = flags or []
    output = expand_home(output)
    recipe, file = load_recipe(name)
    recipe.parse(flags, f"lockstep tune {name}")
    if (output / "run.json").exists():
        raise UserError(f"{output} is a run. Give --output a new or empty folder.")
    stored = read_search(output / "trials.json", recipe.settings)
    flags = [*(_as_flag(n, value) for n, value in stored.get("implied", {}).items()), *flags]
    space_file = space_file and expand_home(space_file)
    space, space_name = choose_space(space_file, recipe, flags, stored.get("space"))
    wanted = (space.trials or DEFAULT_TRIALS) if trials is None else trials
    if not isinstance(wanted, int) or wanted < 1:
        raise UserError(f"--trials cannot be {wanted}: it must be at least 1.")
    config = recipe.parse([*flags, *_as_flags(space.fixed)])
    if config.stop_at or config.max_minutes:
        raise UserError("A trial must run to its end. Shorten it with --steps or --fit-minutes.")
    task = _first_task(recipe, config)
    space = _with_metric(space, task.evaluation)
    scales = [name for name in space.searched if rescales(name, str(space.metric))]
    if scales and not stored:
        raise UserError(
            f"{flag(scales[0])} changes the scale of {space.metric}, so a trial could win by that "
            "alone. Give the space a metric of quality, or search without that setting."
        )
    known: dict[str, Any] = {"space": space_name, "data_fingerprint": dict(task.data.fingerprint)}
    del task
    if "seed" in space.searched:
        flags += [f"--split-seed={config.seed_of_split}"]
    if not config.wandb_group:
        flags += [f"--wandb-group={output.absolute().name}"]

    with writing(output, UserError):
        output.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output / ".lock", timeout=3):
            study = Study(output, space, config.seed, _identity(config, space), stored | known)
            _check_data(output, stored.get("data_fingerprint"), known["data_fingerprint"])
            _search(study, wanted, [str(file), *flags], outputs)
    except Timeout:
        raise UserError(f"Another search is at work in {output}.") from None
    _announce(study, name)


def _as_flag(name: str, value: object) -> str:
    return flag(f"no_{name}") if value is False else f"{flag(name)}={value}"


def _as_flags(values: dict[str, str]) -> list[str]:
    return [f"{flag(name)}={value}" for name, value in values.items()]


def _first_task(recipe: Recipe[Any], config: Config) -> "Task":
    """Build the defaults' task: to fill the cache, and to see that it has validation data."""
    config = completed(with_reading(config, recipe.script.program))
    with folding(config):
        task = recipe.build(config)
    if task.evaluation.val is None:
        raise UserError(
            "A search ranks its trials by validation data, and there is none. Give --val-data, or "
            "--val-fraction 0.2."
        )
    return task


def _with_metric(space: "Space", evaluation: "Evaluation") -> "Space":
    if space.metric:
        return space
    maximise = bool(evaluation.best_by and evaluation.higher_is_better)
    return replace(space, metric=f"val/{evaluation.best_by or 'loss'}", maximise=maximise)


def _check_data(output: Path, was: dict[str, str] | None, now: dict[str, str]) -> None:
    if changed := [name for name in was or {} if (was or {})[name] != now.get(name)]:
        raise UserError(
            f"The {changed[0]} data has changed since the search in {output} began, so its trials "
            "could not be compared. Restore the data, or give another --output."
        )


def _identity(config: Config, space: "Space") -> dict[str, Any]:
    free = set(config.marked(ADJUSTABLE)) - {"data", "val_data", "epochs", "fit_minutes", "preset"}
    settings = config.model_dump(mode="json", exclude=free)
    for name in ("data", "val_data"):
        if settings[name] and Path(settings[name]).exists():
            settings[name] = Path(settings[name]).name  # the data may have moved
    searched = {f"space of {name}": repr(values) for name, values in space.searched.items()}
    goal = f"the {'highest' if space.maximise else 'lowest'} {space.metric}"
    return {"recipe": config.recipe, "goal": goal, "method": space.method, **searched, **settings}


def _search(study: "Study", wanted: int, arguments: Sequence[str], outputs: Outputs) -> None:
    from common.tools.tuning.study import last_error, run_trial

    folder = study.path.parent
    space = study.space
    best = folder / "best.yaml"
    if best.is_file() and best.read_bytes() == _best_settings(study).encode():
        outputs.overwrite = True  # it is unedited, even if it was written on another machine
    outputs.claim(best)
    _write_best(study, outputs)
    while trial := study.next_trial(wanted):
        values = space.flag_values(trial.settings)
        run = folder / trial.name
        shown = " ".join(f"{flag(name)} {values[name]}" for name in trial.settings)
        notice(f"Trial {trial.number + 1} of {wanted}: {shown or 'the defaults'}")
        command = [sys.executable, "-m", "common.tools.main", *arguments, *_as_flags(values)]
        run_trial(study, trial, [*command, f"--output={run}"], run)
        study.save()
        _write_best(study, outputs)
        if trial.state == "failed":
            notice(f"  failed: {last_error(run)} See {run.with_suffix('.log')}.")
        else:
            notice(f"  {trial.state}: {space.metric} {trial.value:.4g}")


def _write_best(study: "Study", outputs: Outputs) -> None:
    if text := _best_settings(study):
        outputs.write(study.path.with_name("best.yaml"), text)


def _best_settings(study: "Study") -> str:
    """Return the best finished trial's settings as a config file, or nothing."""
    if not (ranked := study.ranked()):
        return ""
    best = ranked[0]
    settings = yaml.safe_load((study.path.parent / best.name / "config.yaml").read_bytes())
    settings |= dict.fromkeys(("output", "wandb_group", "wandb_name"))
    heading = f"# {best.name}: {study.space.metric} {best.value}\n"
    return heading + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _announce(study: "Study", recipe: str) -> None:
    folder = study.path.parent
    ranked = study.ranked()
    space = study.space
    table = [["trial", "state", str(space.metric), *space.searched]]
    for trial in (*ranked, *(trial for trial in study.trials if trial not in ranked)):
        values = space.flag_values(trial.settings)
        table.append(
            [
                trial.name,
                trial.state,
                as_cell(trial.value),
                *(values.get(name, "default") for name in space.searched),
            ]
        )
    print_table(table)
    if not ranked:
        raise LockstepError(f"No trial has finished. Their logs are in {folder}.")
    again = shell_command(["lockstep", recipe, "--config", folder / "best.yaml"])
    tied = [trial.name for trial in ranked[1:] if as_cell(trial.value) == as_cell(ranked[0].value)]
    tie = f" It ties with {first_few(tied)}." if tied else ""
    notice(
        f"The best model is {folder / ranked[0].name}.{tie} To train with its settings:\n  {again}"
    )
