"""Ending a command with one message and an exit status, and no traceback."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from common.cli.launcher_output import end_launcher_quietly
from common.core.console import say
from common.core.environment import is_first_on_its_machine
from common.core.errors import LocalError, LockstepError, Stopped, UserError
from common.core.lost_output import surviving_lost_output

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
