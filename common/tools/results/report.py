"""`lockstep report`: one page to send to a colleague."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.core.console import notice
from common.core.outputs import Outputs
from common.run.reports.page import report_page
from common.run.reports.summary import read_summaries

PAGE = Path("runs/report.html")


def report(
    runs: Annotated[list[Path], Argument(help="Runs, finished or not, or folders of runs.")],
    outputs: Outputs,
    output: Annotated[Path | None, Option(help=f"An .html file. By default {PAGE}.")] = None,
) -> None:
    """Write results, curves, settings, pictures and sounds into a page that needs no network."""
    output = outputs.file(output, ".html") if output else outputs.claim(PAGE)
    outputs.write(output, report_page(read_summaries(runs)))
    notice(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
