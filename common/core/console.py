"""Notices, on standard error and from the first process only."""

import errno
import os
import shlex
import sys
import threading
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from common.core.errors import LockstepError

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


def flag(name: str) -> str:
    """Return a setting's flag, such as `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


def shell_command(words: Iterable[object]) -> str:
    """Join words into a command that a shell reads back as those words."""
    return " ".join(map(shell_word, words))


def _is_harmless(character: str) -> bool:
    return character.isprintable() or unicodedata.category(character) == "Zs"


def say(message: str) -> None:
    """Print from whichever process this is. A closed pipe must not end a run."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def is_first_process() -> bool:
    """Whether this is the process of rank 0, or the only one."""
    return os.environ.get("RANK", "0") == "0"


def is_shown() -> bool:
    """Whether this process and thread tell the user what they do."""
    return is_first_process() and not _is_quiet.get()


def notice(message: str) -> None:
    """Print a message from the first process only."""
    if is_shown():
        say(message)


@contextmanager
def quietly() -> Iterator[None]:
    """Keep this thread's notices and progress bars back for a while."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


# Standard output and error that may be closed or lost without ending the command.

LOST = (errno.EPIPE, errno.EIO, errno.EBADF)


class ForgivingStream:
    """Passes everything on to a stream, and discards output once nobody is there to read it."""

    written_at = 0.0
    """When any such stream was last written to."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream = stream
        self._holds_results = holds_results

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        ForgivingStream.written_at = time.monotonic()
        with self._forgiving():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._holds_results and error.errno not in LOST:
                raise LockstepError(f"Cannot write the output: {error.strerror}.") from None
            # Libraries and the interpreter's own last flush write to the descriptor too.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """Let the work inside go on when its terminal or pipe goes away, or was closed at the start."""
    before = sys.stdout, sys.stderr
    # Opening takes the lowest free descriptor, which keeps a data file off those of the streams.
    stdout, stderr = (stream or Path(os.devnull).open("w") for stream in before)  # noqa: SIM115
    sys.stdout = ForgivingStream(stdout, holds_results=True)
    sys.stderr = ForgivingStream(stderr, holds_results=False)
    try:
        yield
    finally:
        forgiving = sys.stderr, sys.stdout
        sys.stdout = stdout
        sys.stderr = stderr
        for stream in forgiving:
            stream.flush()


MAX_SILENT_SECONDS = 9.5


@contextmanager
def never_silent() -> Iterator[None]:
    """Say that the work inside goes on, whenever it has printed nothing for long."""
    started = ForgivingStream.written_at = time.monotonic()
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(MAX_SILENT_SECONDS / 20):
            now = time.monotonic()
            if now - ForgivingStream.written_at > MAX_SILENT_SECONDS and is_first_process():
                ForgivingStream.written_at = now
                say(f"Still working, after {timedelta(seconds=round(now - started))}.")

    threading.Thread(target=watch, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
