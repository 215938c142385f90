"""Ending a command with one message and an exit status, which the launcher must not bury."""

import os
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.core.console import say, surviving_lost_output
from common.core.environment import (
    PARENT_PID,
    is_first_on_its_machine,
    is_launched,
    launcher_command,
)
from common.core.errors import LocalError, LockstepError, Stopped, UserError

# Keeping `accelerate launch` from burying a run's messages, or from dying with its terminal.

SECONDS_TO_COPY = 0.3


def bypass_launchers_pipe() -> None:
    """Write standard error straight to where the one-process launcher would copy it.

    That launcher dies at its first failed write, and a run ends with its launcher.
    """
    if not is_launched() or "TORCHELASTIC_RUN_ID" in os.environ:
        return
    launchers_stderr = Path(f"/proc/{PARENT_PID}/fd/2")
    with suppress(OSError):
        target = launchers_stderr.stat()
        if not (stat.S_ISFIFO(os.fstat(2).st_mode) and _runs_under_accelerate()):
            return
        if os.path.samestat(target, os.fstat(1)):
            descriptor = os.dup(1)
        elif stat.S_ISREG(target.st_mode):
            return  # a file cannot be lost, and two writers would write over each other
        else:
            descriptor = os.open(launchers_stderr, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
            os.set_blocking(descriptor, True)
        os.dup2(descriptor, 2)
        os.close(descriptor)


def end_launcher_quietly() -> None:
    """Make this process's last message the last that the user sees.

    The launcher answers any status but 0 with a traceback of its own, and a SIGTERM with a plain
    exit. So it is sent one, once there is nothing left to do.
    """
    is_ours = is_launched() and os.getppid() == PARENT_PID and _runs_under_accelerate()
    if os.name != "posix" or not is_ours or "--quiet" in launcher_command():
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher hands its signal on
    if is_first_on_its_machine():
        time.sleep(SECONDS_TO_COPY)
        os.kill(PARENT_PID, signal.SIGTERM)
    else:
        time.sleep(2 * SECONDS_TO_COPY)


def _runs_under_accelerate() -> bool:
    """Whether the parent is Accelerate's own command. `lockstep` passes a status on by itself."""
    names = {Path(word).name for word in launcher_command()[:3]}
    return bool(names & {"accelerate", "accelerate-launch", "accelerate.commands.launch"})


# Ending a command with one message and an exit status, and no traceback.

SECONDS_FOR_FIRST_PROCESS = 60


@contextmanager
def exit_status() -> Iterator[None]:
    """Turn our own errors into one message and their exit status."""
    try:
        with surviving_lost_output():
            yield
    except LockstepError as error:
        where = ""
        if not is_first_on_its_machine() and not isinstance(error, LocalError):
            # The first process usually has the same error. Its exit makes the launcher end this
            # one in its sleep, so the message appears once; an error of this one's own still shows.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(SECONDS_FOR_FIRST_PROCESS)
            where = f" in process {os.environ['RANK']}"
        with surviving_lost_output():
            say(f"Error{where}: {error}")
        if isinstance(error, UserError):
            end_launcher_quietly()
        sys.exit(error.status)
    except Stopped as stop:
        if not stop.reached_launcher:
            end_launcher_quietly()
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
