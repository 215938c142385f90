"""`lockstep report`: one page to send to a colleague."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.core.console import notice
from common.core.storage import check_output, write_file
from common.run.reports.page import report_page
from common.run.reports.summary import read_summaries


def report(
    runs: Annotated[list[Path], Argument(help="Runs, finished or not, or folders of runs.")],
    output: Annotated[Path, Option(help="An .html file.")] = Path("runs/report.html"),
) -> None:
    """Write results, curves, settings, pictures and sounds into a page that needs no network."""
    output = check_output(output, ".html")
    write_file(output, report_page(read_summaries(runs)))
    notice(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
