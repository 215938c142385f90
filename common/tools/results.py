"""`lockstep runs`, `compare` and `report`: results from run folders, without an account."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from common.cli.catalogue import recipe_of_run
from common.core.console import notice, printable, quietly
from common.core.errors import LockstepError, UserError, suggest
from common.core.outputs import Outputs
from common.core.progress import print_table
from common.core.storage import expand_home
from common.run import history as curves
from common.run.export.onnx import median_milliseconds
from common.run.reports.page import report_page
from common.run.reports.ranking import comparison_key, rankings
from common.run.reports.summary import (
    ABSENT,
    Summary,
    as_cell,
    differing_settings,
    panels_of,
    plain_metric,
    read_summaries,
    runs_below,
    side_by_side,
)
from common.tools.export import portable_of

# `lockstep runs`: a folder's runs, ranked.

HIGHER_IS_BETTER = ("accuracy", "recall", "map", "f1", "r2", "auc", "bleu", "cider", "similarity")
"""Parts of metrics' names, for a metric that a run was not ranked by."""


def runs(
    outputs: Outputs,
    folder: Annotated[Path, Argument(help="A folder of runs.")] = Path("runs"),
    sort: Annotated[str, Option(help="A column, a metric or a setting.")] = "best",
    reverse: Annotated[bool, Option("--reverse", help="Turn the order round.")] = False,
    output: Annotated[
        Path | None, Option("--output", "--csv", help="A .csv file, with all results too.")
    ] = None,
) -> None:
    """List runs with their state, their progress and their best validation, the best first."""
    output = output and outputs.file(output, ".csv")
    if not runs_below(expand_home(folder)):
        raise UserError(f"There is no run in {folder}. Give the folder that holds your runs.")
    found = read_summaries([folder])
    rows = {label: _columns(label, run) for label, run in found.items()}
    whole = {label: run.settings | run.results | rows[label] for label, run in found.items()}
    known = list(dict.fromkeys(name for row in whole.values() for name in row))
    sort = sort if sort in known else sort.replace("-", "_")
    if sort not in known:
        raise UserError(f"--sort cannot be {sort}: no run has it.{suggest(sort, known)}")

    order = _ordered(found, whole, sort, reverse)
    header = list(dict.fromkeys([*rows[order[0]], *plain_metric(found.values(), "val"), sort]))
    print_table([header, *([as_cell(whole[label].get(n)) for n in header] for label in order)])
    for caveat in dict.fromkeys(ranking.caveat for ranking in rankings(found) if ranking.caveat):
        notice(caveat)
    if output:
        results = [name for name in known if "/" in name]
        settings = [row[0] for row in differing_settings(found.values())]
        header = list(dict.fromkeys([*header, *results, *settings]))
        cells = ([whole[label].get(name) for name in header] for label in order)
        text = (["" if cell is None else as_cell(cell, "{}") for cell in row] for row in cells)
        outputs.write_csv(output, header, text)
        notice(f"Wrote {output}.")


def _columns(label: str, run: Summary) -> dict[str, Any]:
    return {
        "run": label,
        "recipe": run.settings["recipe"],
        "state": run.state,
        "step": run.results.get("step", 0),
        "steps": run.settings.get("steps"),
        "metric": None if run.best is None else run.metric,
        "best": run.best,
        "started": run.started[:16].replace("T", " "),
    }


def _ordered(
    found: dict[str, Summary], rows: dict[str, dict[str, Any]], name: str, reverse: bool
) -> list[str]:
    """Put the better or the lower value first, and the runs without one last."""

    def key(label: str) -> tuple[str, float, str]:
        run = found[label]
        value = rows[label][name]
        if not isinstance(value, int | float):
            return "text", 0, as_cell(value)
        if name == "best" or name.partition("/")[2] == run.metric.partition("/")[2]:
            falls = run.higher_is_better
        else:
            falls = "/" in name and any(part in name.lower() for part in HIGHER_IS_BETTER)
        group = repr(comparison_key(run)) if name == "best" else ""
        return group, -value if falls else value, ""

    having = [label for label in rows if rows[label].get(name) is not None]
    return sorted(having, key=key, reverse=reverse) + [
        label for label in rows if label not in having
    ]


# `lockstep compare`: runs side by side, without an account.

__all__ = ["ABSENT", "Summary", "compare"]


CURVES = Path("runs/compare.png")
MAX_TIMED = 6
"""Of each ranking. Every model has to be loaded for that."""

Timing = Annotated[bool, Option(help="Load the best models, and time one input through each.")]


def _read(paths: list[Path], is_timed: bool) -> dict[str, Summary]:
    found = read_summaries(paths)
    for ranking in rankings(found) if is_timed else ():
        for label, run in islice(ranking.runs.items(), MAX_TIMED):
            found[label] = replace(run, milliseconds=_milliseconds(run.path))
    return found


def _milliseconds(run: Path) -> float | None:
    """Time a run's network here, if its script is at hand and one pass gives an answer."""
    with suppress(LockstepError, RuntimeError), quietly(), torch.no_grad():
        recipe = recipe_of_run(run)
        if recipe.restore is None:  # it would read the data again
            return None
        graph, *others = portable_of(recipe, recipe.open(run)).graphs
        if not others:
            sample = graph.smallest_sample
            return median_milliseconds(lambda: graph.module.eval()(*sample)) / len(sample[0])
    return None


def compare(
    runs: Annotated[list[Path], Argument(help="Runs, finished or not, or folders of runs.")],
    outputs: Outputs,
    output: Annotated[Path | None, Option(help=f"A .png file. By default {CURVES}.")] = None,
    timing: Timing = True,
) -> None:
    """Print the settings that differ beside the results, and draw the curves together."""
    output = outputs.file(output, ".png") if output else outputs.claim(CURVES)
    found = _read(runs, timing)
    settings = [["Setting", *found], *differing_settings(found.values())]
    results = side_by_side([run.results for run in found.values()], "{:.4g}")
    blank = [""] * len(found)
    print_table([*settings, ["", *blank], ["Result", *blank], *results])
    for ranking in rankings(found):
        print()
        print_table(ranking.table)
        print(printable(f"{ranking.verdict} {ranking.remarks}".strip()))
    if panels := panels_of(found):
        outputs.write(output, curves.draw(panels))
        notice(f"\nThe curves are in {output}.")


# `lockstep report`: one page to send to a colleague.

PAGE = Path("runs/report.html")


def report(
    runs: Annotated[list[Path], Argument(help="Runs, finished or not, or folders of runs.")],
    outputs: Outputs,
    output: Annotated[Path | None, Option(help=f"An .html file. By default {PAGE}.")] = None,
    timing: Timing = True,
) -> None:
    """Write results, curves, settings, pictures and sounds into a page that needs no network."""
    output = outputs.file(output, ".html") if output else outputs.claim(PAGE)
    outputs.write(output, report_page(_read(runs, timing)))
    notice(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
