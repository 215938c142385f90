"""Notices and progress bars, on standard error and from the first process only."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from common.core.environment import is_first_process, terminal_behind_launcher

PLAIN_PROGRESS_SECONDS = 10.0


def printable(text: str) -> str:
    """Spell out the control characters of users' text, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Print from whichever process this is. A closed pipe must not end a run."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def notice(message: str) -> None:
    """Print a message from the first process only."""
    if is_first_process():
        say(message)


def has_terminal() -> bool:
    """Whether this process should draw live bars."""
    on_terminal = sys.stderr.isatty() or terminal_behind_launcher()
    return on_terminal and is_first_process() and os.environ.get("TERM") != "dumb"


@contextmanager
def progress(
    label: str, total: int, done: int = 0, transient: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(done, detail)`: a live bar on a terminal, else a line every ten seconds."""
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
    started = shown = time.monotonic()

    def show(done: int, detail: str) -> None:
        nonlocal shown
        now = time.monotonic()
        if now - shown >= PLAIN_PROGRESS_SECONDS and done > first:
            shown = now
            left = timedelta(seconds=round((now - started) * (total - done) / (done - first)))
            bar = ("#" * (20 * done // total)).ljust(20, "-")
            notice(f"{label} [{bar}] {done}/{total}  {detail}  {left} left")

    return show
