"""Loading batches ahead of time, in worker processes."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from common.core.errors import LocalError, LockstepError
from common.distributed.forking import become_helper, helper_context, stop_signals_blocked
from common.distributed.processes import Processes

T = TypeVar("T")

PINS_IN_A_THREAD = True


class _Sender:
    """Sends a worker's tensors through shared memory, or through the pipe once that is full.

    Left to the DataLoader, a batch that finds no room there is dropped, and the learner waits for
    it for ever. Docker gives a container 64 MB.
    """

    def __init__(self) -> None:
        self.shares_memory = True

    def __call__(self, batch: object) -> "_Pickled":
        if self.shares_memory:
            try:
                return _Pickled(bytes(ForkingPickler.dumps(batch)))
            except (RuntimeError, OSError):
                self.shares_memory = False
        return _Pickled(pickle.dumps(batch))


class _Pickled:
    def __init__(self, content: bytes) -> None:
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


class _Reporting(Dataset[Any]):
    """Hands our own errors over as they are. The DataLoader would wrap them in a traceback."""

    def __init__(self, batches: Dataset[Any]) -> None:
        self.batches = batches

    def __getitem__(self, step: int) -> Any:
        try:
            return self.batches[step]
        except LockstepError as error:
            return error


def load_in_workers(
    batches: Dataset[T], steps: range, count: int, timeout_seconds: float, processes: Processes
) -> Iterator[T]:
    """Yield `batches[step]` for each step. `batches` must have gone through `for_helper`."""
    loader = DataLoader(
        _Reporting(batches),
        sampler=steps,
        batch_size=None,
        collate_fn=_Sender(),
        num_workers=count,
        multiprocessing_context=helper_context(),
        worker_init_fn=partial(become_helper, os.getpid()),
        pin_memory=PINS_IN_A_THREAD and processes.device.type == "cuda",
        timeout=timeout_seconds,
        generator=torch.Generator(),
    )
    others = set(multiprocessing.active_children())
    with stop_signals_blocked():
        iterator = iter(loader)
    workers = sorted(set(multiprocessing.active_children()) - others, key=lambda own: own.pid or 0)

    def blame(number: int, what: str) -> LocalError:
        pid = workers[number].pid
        return LocalError(f"Loader worker {number} (pid {pid}) of process {processes.rank} {what}")

    def check_workers(*_: object) -> None:
        for number, worker in enumerate(workers):
            if worker.exitcode is not None:
                advice = "If it ran out of memory, resume with fewer --workers."
                raise blame(number, f"died with status {worker.exitcode}. {advice}") from None

    try:
        with _on_child_exit(check_workers):
            for turn, step in enumerate(steps):
                deadline = time.monotonic() + timeout_seconds
                try:
                    with processes.watchdog.during("unbounded"):  # the loader has its own timeout
                        batch = next(iterator)
                except RuntimeError as error:
                    traceback.clear_frames(error.__traceback__)  # which would hold the iterator
                    check_workers()
                    if time.monotonic() < deadline:
                        raise
                    raise blame(
                        turn % len(workers),
                        f"did not deliver step {step} in {timeout_seconds:g} s. If loading is only "
                        "slow, raise --timeout-seconds.",
                    ) from None
                if isinstance(batch, LockstepError):
                    raise batch
                yield batch
    finally:
        with processes.watchdog.during("unbounded"), _on_child_exit(signal.SIG_DFL):
            del iterator  # which asks its workers to end
            for worker in workers:
                worker.kill()


@contextmanager
def _on_child_exit(handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    """Where there is no such signal, the DataLoader's own check finds a dead worker."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGCHLD"):
        yield
        return
    before = signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, before)
