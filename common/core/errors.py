"""The ways in which a command ends early, each with its exit status."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class LockstepError(Exception):
    """A failure whose message says all there is to say, so it is shown without a traceback."""

    status = 1


class UserError(LockstepError):
    """The input is wrong. The message names the file, row or flag, and the remedy."""

    status = 2


class Unavailable(UserError):
    """A pretrained part that `auto` has chosen cannot be loaded."""


class LocalError(LockstepError):
    """A failure that only this process knows of, so this process reports it."""


class Stopped(SystemExit):
    """A signal ended the run after a checkpoint was saved."""

    def __init__(self, signal_number: int, reached_launcher: bool = False) -> None:
        super().__init__(128 + signal_number)
        self.reached_launcher = reached_launcher


def unsupported(name: str) -> UserError:
    """Return the error for a set-up of Accelerate that Lockstep does not support."""
    return UserError(f"{name} is not supported. Start from a file of `lockstep configs`.")


def missing_extra(feature: str, library: str, extra: str) -> UserError:
    """Return the error for a feature whose optional library is not installed."""
    return UserError(f'{feature} needs {library}: pip install "lockstep-recipes[{extra}]"')


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or nothing if none is near."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_few(items: Sequence[object], limit: int = 5) -> str:
    """List the first few items and count the rest, for a message."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0].strip().rstrip(".")


class WrongInput(UserError, ValueError):
    """A predictor was given something that it cannot take."""


class UnlikeTraining(WrongInput):
    """The input differs from the training data so much that only `force` gets an answer."""
