"""Runs a recipe on every fold and seed, and prints each metric's mean and spread.

--folds K             stratified folds, which keep each --group-column together (default 5)
--fold-column NAME    take the folds from this column instead, one for each value
--seeds N             runs for each fold, from --seed up, on the same folds (default 1)
--output DIR          where the runs and results.json go. The same command resumes them
"""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from common.commands.catalogue import load_recipe
from common.commands.flags import with_dashes
from common.commands.launch import needs_launcher
from common.commands.recipe import Recipe
from common.core.console import notice, printable
from common.core.errors import LockstepError, UserError, first_few
from common.core.storage import expand_home, read_json, write_json

USUAL_FOLDS = 5


def crossval(name: str, arguments: Sequence[str]) -> None:
    parser = ArgumentParser("lockstep crossval RECIPE", add_help=False, allow_abbrev=False)
    for option, kind in (("folds", int), ("seeds", int), ("fold-column", str), ("output", str)):
        parser.add_argument(f"--{option}", type=kind)
    own, flags = parser.parse_known_args(with_dashes(arguments))
    recipe, file = load_recipe(name)
    config = recipe.parse(flags, f"lockstep crossval {name}")
    if not own.output:
        raise UserError("lockstep crossval needs --output, a folder for its runs.")
    if (seed_count := 1 if own.seeds is None else own.seeds) < 1:
        raise UserError(f"--seeds cannot be {seed_count}: it must be at least 1.")
    if own.fold_column and (own.folds or config.group_column):
        raise UserError("--fold-column gives the folds. Leave out --folds and --group-column.")
    output = expand_home(own.output)
    if (output / "run.json").exists():
        raise UserError(f"{output} is a run. Give --output a new or empty folder.")
    flags += [f"--split-seed={config.seed_of_split}"]
    if own.fold_column:
        flags += [f"--group-column={own.fold_column}"]
    else:
        flags += [f"--folds={USUAL_FOLDS if own.folds is None else own.folds}"]
    if not config.wandb_group:
        flags += [f"--wandb-group={output.absolute().name}"]

    runs: list[Path] = []
    folds: list[dict[str, Any]] = []
    while not folds or len(folds) < folds[0]["folds"]:  # a column's folds are known after a run
        for seed in range(config.seed, config.seed + seed_count):
            runs.append(output / f"fold-{len(folds)}-seed-{seed}")
            notice(f"\nFold {len(folds)}, seed {seed}:")
            _train(recipe, file, [*flags, f"--fold={len(folds)}", f"--seed={seed}"], runs[-1])
        folds.append(read_json(runs[-1] / "run.json")["fold"])
    results = summarise([read_json(run / "results.json") for run in runs])
    write_json(output / "folds.json", {"runs": [run.name for run in runs], "folds": folds})
    write_json(output / "results.json", results)
    _print(results, folds, len(runs))
    notice(f"These figures are in {output / 'results.json'}, and the groups in folds.json.")


def _train(recipe: Recipe[Any], file: Path, flags: Sequence[str], run: Path) -> None:
    from common.training.fit import fit

    flags = [*flags, f"--output={run}"]
    config = recipe.parse(flags)
    if needs_launcher():
        command = [sys.executable, "-m", "common.commands.main", str(file), *flags]
        if status := subprocess.run(command, check=False).returncode:
            sys.exit(status)
    else:
        fit(config, recipe.build, owns_process=True)
    if not (run / "results.json").is_file():
        raise LockstepError(f"{run} is paused. The same command goes on, without --stop-at.")


def summarise(results: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each metric's mean, its sample standard deviation, and its value in each run."""
    summary = {}
    for name in dict.fromkeys(name for own in results for name in own if "/" in name):
        values = [own.get(name) for own in results]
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
    for name, own in results.items():
        spread = "" if own["std"] is None else f" ± {own['std']:.2g}"
        print(printable(f"  {name:<{width}}  {own['mean']:.4g}{spread}"))
