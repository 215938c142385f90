"""Starting the helper processes of a run, loader workers and actors, so that none outlives it."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

import psutil
import torch

from common.core.errors import UserError
from common.distributed.processes import STOP_SIGNALS
from common.distributed.spawning import forks

PR_SET_PDEATHSIG = 1


def helper_context() -> Any:
    """Return multiprocessing's context for helpers. Send their arguments through `for_helper`."""
    return multiprocessing.get_context("fork" if forks() else "spawn")


def fork_context(flag: str) -> Any:
    """Return the context that forks, for work that cannot be pickled."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise UserError(f"{flag} needs a system that can fork processes. Use {flag} 0.")
    return multiprocessing.get_context("fork")


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block stop signals for children started inside, so that the step can end after one."""
    if not hasattr(signal, "pthread_sigmask"):  # then `become_helper` ignores them, a little later
        yield
        return
    if not forks():
        resource_tracker.ensure_running()  # whose start would unblock them
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def become_helper(parent: int, *_: object) -> None:
    """Leave it to the parent to stop, and never outlive it."""
    if not hasattr(signal, "pthread_sigmask"):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)


def exit_with_parent(parent: int) -> None:
    """End this process soon after its parent, even in the middle of work that hangs."""

    def follow() -> None:
        while psutil.pid_exists(parent) and (os.name == "nt" or os.getppid() == parent):
            time.sleep(0.25)
        os._exit(1)

    if sys.platform == "linux":  # this reaches a process whose threads cannot run, too
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=follow, daemon=True).start()


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute as a helper process does: torch rounds differently with more threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
