"""Keeping `accelerate launch` from burying a run's messages, or from dying with its terminal."""

import os
import signal
import stat
import time
from contextlib import suppress
from pathlib import Path

from common.core.environment import (
    PARENT_PID,
    is_first_on_its_machine,
    is_launched,
    launcher_command,
)

SECONDS_TO_COPY = 0.3


def bypass_launchers_pipe() -> None:
    """Write standard error straight to where the one-process launcher would copy it.

    That launcher dies at its first failed write, and a run ends with its launcher.
    """
    if not is_launched() or "TORCHELASTIC_RUN_ID" in os.environ:
        return
    theirs = Path(f"/proc/{PARENT_PID}/fd/2")
    with suppress(OSError):
        target = theirs.stat()
        if not (stat.S_ISFIFO(os.fstat(2).st_mode) and _runs_under_accelerate()):
            return
        if os.path.samestat(target, os.fstat(1)):
            descriptor = os.dup(1)
        elif stat.S_ISREG(target.st_mode):
            return  # a file cannot be lost, and two writers would write over each other
        else:
            descriptor = os.open(theirs, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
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
