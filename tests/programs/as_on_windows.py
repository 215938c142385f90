"""`many.py`, in a Python that lacks what Windows' standard library lacks."""

import multiprocessing
import multiprocessing.context
import os
import runpy
import signal
import sys
from pathlib import Path

# The libraries make their own arrangements for Windows, by asking for its name.
import accelerate  # noqa: F401
import datasets  # noqa: F401
import psutil  # noqa: F401
import torch._dynamo  # noqa: F401

LACKING = {
    os: ("fork", "sched_getaffinity", "setsid", "killpg", "O_NOCTTY", "getpgid"),
    signal: ("SIGHUP", "SIGUSR1", "SIGCHLD", "pthread_sigmask"),
    multiprocessing.context: ("ForkContext", "ForkServerContext"),
}


def take_away():
    from multiprocessing import resource_tracker

    import torch.utils.data._utils.signal_handling as handling

    resource_tracker._HAVE_SIGMASK, handling.IS_WINDOWS = False, True
    for module, names in LACKING.items():
        for name in names:
            delattr(module, name)
    sys.modules.update(dict.fromkeys(("resource", "pwd", "termios", "pty")))
    multiprocessing.get_all_start_methods = lambda: ["spawn"]


take_away()  # in the spawned helpers too, which import this file
if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).with_name("many.py")))
