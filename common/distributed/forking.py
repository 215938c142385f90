"""Forking the helper processes of a run, loader workers and actors, so that none outlives it."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkContext

import torch

from common.core.errors import UserError
from common.distributed.processes import STOP_SIGNALS

PR_SET_PDEATHSIG = 1


def fork_context(flag: str) -> ForkContext:
    """Return the context that forks: a task's functions are closures, which cannot be pickled."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise UserError(f"{flag} needs a system that can fork processes. Use {flag} 0.")
    return multiprocessing.get_context("fork")


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block stop signals for children forked inside, so that the step can end after one."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_with_parent(parent: int) -> None:
    """End this process soon after its parent, even in the middle of work that hangs."""

    def follow() -> None:
        while os.getppid() == parent:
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
