"""`lockstep compare`: runs side by side, without an account."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.core.console import notice
from common.core.progress import print_table
from common.core.storage import check_output, write_file
from common.run import curves
from common.run.reports.summary import (
    ABSENT,
    Summary,
    differing_settings,
    panels_of,
    read_summaries,
    side_by_side,
)

__all__ = ["ABSENT", "Summary", "compare"]


def compare(
    runs: Annotated[list[Path], Argument(help="Runs, finished or not, or folders of runs.")],
    output: Annotated[Path, Option(help="A .png file for the curves.")] = Path("runs/compare.png"),
) -> None:
    """Print the settings that differ beside the results, and draw the curves together."""
    output = check_output(output, ".png")
    found = read_summaries(runs)
    settings = [["Setting", *found], *differing_settings(found.values())]
    results = side_by_side([run.results for run in found.values()], "{:.4g}")
    blank = [""] * len(found)
    print_table([*settings, ["", *blank], ["Result", *blank], *results])
    if panels := panels_of(found):
        write_file(output, curves.draw(panels))
        notice(f"\nThe curves are in {output}.")
