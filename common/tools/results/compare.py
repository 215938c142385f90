"""`lockstep compare`: runs side by side, without an account."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.core.console import notice, printable
from common.core.outputs import Outputs
from common.core.progress import print_table
from common.run import curves
from common.run.reports.ranking import rankings
from common.run.reports.summary import (
    ABSENT,
    Summary,
    differing_settings,
    panels_of,
    read_summaries,
    side_by_side,
)

__all__ = ["ABSENT", "Summary", "compare"]


CURVES = Path("runs/compare.png")


def compare(
    runs: Annotated[list[Path], Argument(help="Runs, finished or not, or folders of runs.")],
    outputs: Outputs,
    output: Annotated[Path | None, Option(help=f"A .png file. By default {CURVES}.")] = None,
) -> None:
    """Print the settings that differ beside the results, and draw the curves together."""
    output = outputs.file(output, ".png") if output else outputs.claim(CURVES)
    found = read_summaries(runs)
    settings = [["Setting", *found], *differing_settings(found.values())]
    results = side_by_side([run.results for run in found.values()], "{:.4g}")
    blank = [""] * len(found)
    print_table([*settings, ["", *blank], ["Result", *blank], *results])
    for ranking in rankings(found):
        print(printable(f"{ranking.verdict} {ranking.caveat}".strip()))
    if panels := panels_of(found):
        outputs.write(output, curves.draw(panels))
        notice(f"\nThe curves are in {output}.")
