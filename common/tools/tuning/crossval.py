"""`lockstep crossval`: a recipe on every fold and seed."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any

from typer import Option

from common.cli.catalogue import load_recipe
from common.cli.flags import RecipeName, TrainingFlags
from common.cli.launch import needs_launcher
from common.cli.recipe import Recipe
from common.core.console import notice, printable
from common.core.errors import LockstepError, UserError, first_few
from common.core.outputs import Outputs
from common.core.storage import expand_home, read_json

DEFAULT_FOLDS = 5


def crossval(
    name: RecipeName,
    flags: TrainingFlags = None,
    *,
    outputs: Outputs,
    output: Annotated[Path, Option(help="A folder for the runs. The same command resumes them.")],
    folds: Annotated[
        int | None, Option(help="Stratified folds, which keep each group together. By default 5.")
    ] = None,
    fold_column: Annotated[
        str | None, Option(help="Take the folds from this column instead, one for each value.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs for each fold, from --seed up.")] = 1,
) -> None:
    """Run a recipe on every fold and seed, and print each metric's mean and spread."""
    flags = flags or []
    recipe, file = load_recipe(name)
    config = recipe.parse(flags, f"lockstep crossval {name}")
    if fold_column and (folds or config.group_column):
        raise UserError("--fold-column gives the folds. Leave out --folds and --group-column.")
    output = expand_home(output)
    if (output / "run.json").exists():
        raise UserError(f"{output} is a run. Give --output a new or empty folder.")
    outputs.folder(output, names=("folds.json", "results.json"))
    flags += [f"--split-seed={config.seed_of_split}"]
    if fold_column:
        flags += [f"--group-column={fold_column}"]
    else:
        flags += [f"--folds={DEFAULT_FOLDS if folds is None else folds}"]
    if not config.wandb_group:
        flags += [f"--wandb-group={output.absolute().name}"]

    runs: list[Path] = []
    done: list[dict[str, Any]] = []
    while not done or len(done) < done[0]["folds"]:  # a column's folds are known after a run
        for seed in range(config.seed, config.seed + seeds):
            runs.append(output / f"fold-{len(done)}-seed-{seed}")
            notice(f"\nFold {len(done)}, seed {seed}:")
            _train(recipe, file, [*flags, f"--fold={len(done)}", f"--seed={seed}"], runs[-1])
        done.append(read_json(runs[-1] / "run.json")["fold"])
    results = summarise([read_json(run / "results.json") for run in runs])
    record = {"runs": [run.name for run in runs], "folds": done}
    outputs.write(output / "folds.json", json.dumps(record, indent=2) + "\n")
    outputs.write(output / "results.json", json.dumps(results, indent=2) + "\n")
    _print(results, done, len(runs))
    notice(f"These figures are in {output / 'results.json'}, and the groups in folds.json.")


def _train(recipe: Recipe[Any], file: Path, flags: Sequence[str], run: Path) -> None:
    from common.training.fit import fit

    flags = [*flags, f"--output={run}"]
    config = recipe.parse(flags)
    if needs_launcher():
        command = [sys.executable, "-m", "common.tools.main", str(file), *flags]
        if status := subprocess.run(command, check=False).returncode:
            sys.exit(status)
    else:
        fit(config, recipe.build, owns_process=True)
    if not (run / "results.json").is_file():
        raise LockstepError(f"{run} is paused. The same command goes on, without --stop-at.")


def summarise(results: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each metric's mean, its sample standard deviation, and its value in each run."""
    summary = {}
    for name in dict.fromkeys(name for result in results for name in result if "/" in name):
        values = [result.get(name) for result in results]
        if known := [value for value in values if value is not None]:
            std = stdev(known) if len(known) > 1 else None
            summary[name] = {"mean": fmean(known), "std": std, "values": values}
    return summary


def _print(results: dict[str, dict[str, Any]], folds: Sequence[dict[str, Any]], runs: int) -> None:
    for fold in folds:
        if groups := fold["held_out_groups"]:
            print(printable(f"Fold {fold['number']} held out {first_few(groups, 20)}"))
    print(f"Mean and standard deviation of {runs} runs on {len(folds)} folds:")
    width = max(map(len, results), default=0)
    for name, result in results.items():
        spread = "" if result["std"] is None else f" ± {result['std']:.2g}"
        print(printable(f"  {name:<{width}}  {result['mean']:.4g}{spread}"))
