"""Progress bars and tables on a terminal."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common.core.console import is_shown, notice, printable
from common.core.environment import terminal_behind_launcher

PLAIN_PROGRESS_SECONDS = 8.0
LINES_FOR_PACE = 3
"""The time left follows the pace over this many of the latest lines."""


def print_table(rows: Iterable[Iterable[str]]) -> None:
    """Print rows in aligned columns, on standard output. No cell is cut, or read as markup."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(" ".join(cell.split()))) for cell in row))
    console = Console(width=1_000_000, color_system=None)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def has_terminal() -> bool:
    """Whether this process should draw live bars."""
    on_terminal = sys.stderr.isatty() or terminal_behind_launcher()
    return on_terminal and is_shown() and os.environ.get("TERM") != "dumb"


@contextmanager
def progress(
    label: str, total: int, done: int = 0, transient: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(done, detail)`: a live bar on a terminal, else a line every few seconds."""
    if not has_terminal():
        yield _plain_progress(label, total, done)
        return
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True, force_terminal=True),
        refresh_per_second=4,
        redirect_stdout=False,
        transient=transient,
    ) as bar:
        task = bar.add_task(printable(label), total=total, completed=done, detail="")
        yield lambda done, detail: bar.update(task, completed=done, detail=detail)


def _plain_progress(label: str, total: int, first: int) -> Callable[[int, str], None]:
    recent = deque([(time.monotonic(), first)], maxlen=LINES_FOR_PACE)

    def show(done: int, detail: str) -> None:
        now = time.monotonic()
        since, done_since = recent[0]
        if now - recent[-1][0] >= PLAIN_PROGRESS_SECONDS and done > done_since:
            recent.append((now, done))
            left = timedelta(seconds=round((now - since) * (total - done) / (done - done_since)))
            bar = ("#" * (20 * done // total)).ljust(20, "-")
            notice(f"{label} [{bar}] {done}/{total}  {detail}  {left} left")

    return show
