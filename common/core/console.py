"""Notices, on standard error and from the first process only."""

import os
import shlex
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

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
    return " ".join(map(shell_word, words))


def _is_harmless(character: str) -> bool:
    return character.isprintable() or unicodedata.category(character) == "Zs"


def say(message: str) -> None:
    """Print from whichever process this is. A closed pipe must not end a run."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def is_first_process() -> bool:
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
