"""Notices and progress bars, on standard error and from the first process only."""

import os
import shlex
import shutil
import sys
import time
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common.core.environment import TYPED_COMMAND, is_first_process, terminal_behind_launcher

PLAIN_PROGRESS_SECONDS = 10.0
LINES_FOR_PACE = 3
"""The time left follows the pace over this many of the latest lines."""

_is_quiet = ContextVar("is_quiet", default=False)


def printable(text: str) -> str:
    """Spell out the control characters of users' text, so that it cannot drive a terminal."""
    return "".join(c if _is_harmless(c) or c in "\n\t" else repr(c)[1:-1] for c in text)


def shell_word(word: object) -> str:
    """Quote a word so that it still means the same once it is printed and pasted into a shell."""
    text = str(word)
    if all(map(_is_harmless, text)):
        return shlex.quote(text)
    escaped = (
        c if _is_harmless(c) and c not in "\\'" else "".join(f"\\x{b:02x}" for b in os.fsencode(c))
        for c in text
    )
    return f"$'{''.join(escaped)}'"


def shell_command(words: Iterable[object]) -> str:
    return " ".join(map(shell_word, words))


def print_table(rows: Iterable[Iterable[str]]) -> None:
    """Print rows in aligned columns, on standard output. No cell is cut, or read as markup."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(" ".join(cell.split()))) for cell in row))
    console = Console(width=1_000_000, color_system=None)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def _is_harmless(character: str) -> bool:
    return character.isprintable() or unicodedata.category(character) == "Zs"


def say(message: str) -> None:
    """Print from whichever process this is. A closed pipe must not end a run."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def notice(message: str) -> None:
    """Print a message from the first process only."""
    if is_first_process() and not _is_quiet.get():
        say(message)


@contextmanager
def quietly() -> Iterator[None]:
    """Keep this thread's notices and progress bars back for a while."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def has_terminal() -> bool:
    """Whether this process should draw live bars."""
    on_terminal = sys.stderr.isatty() or terminal_behind_launcher()
    is_shown = is_first_process() and not _is_quiet.get()
    return on_terminal and is_shown and os.environ.get("TERM") != "dumb"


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


def resume_command(output: Path) -> str:
    """Return the command that the user typed, without its pause and with its run folder."""
    words = list(TYPED_COMMAND)
    if len(words) > 1 and Path(words[1]).name in ("accelerate", "lockstep", "torchrun"):
        words = words[1:]
    is_python = Path(words[0]).name.startswith("python")  # which must be this very environment's
    kept, dropping = [words[0] if is_python else Path(words[0]).name], False
    for word in words[1:]:
        if word.startswith("--"):
            dropping = word.partition("=")[0].replace("_", "-") in ("--stop-at", "--output")
        if not dropping:
            kept.append(word)
    command = shell_command([*kept, "--output", output])
    if shutil.which(kept[0]) is None:
        return f"{command}\n  (with {shell_word(Path(words[0]).absolute().parent)} on your PATH)"
    return command
