"""Threads that fetch what will be needed soon."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from common.core.errors import LockstepError

MOST_THREADS = 8
SECONDS_TO_FINISH = 5.0

Job = Callable[[], object]


class _Prefetcher:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: deque[Job] = deque()
        self._threads = 0
        self._change = threading.Condition()

    def replace(self, jobs: Iterable[Job], threads: int) -> None:
        with self._change:
            self._jobs = deque(jobs)
            for _ in range(min(threads, MOST_THREADS, len(self._jobs)) - self._threads):
                self._threads += 1
                threading.Thread(target=self._work, name="prefetch", daemon=True).start()

    def finish(self) -> None:
        """Let the threads end: neither a fork nor an exit is safe in the middle of their work."""
        with self._change:
            self._jobs.clear()
            self._change.wait_for(lambda: not self._threads, SECONDS_TO_FINISH)

    def _work(self) -> None:
        try:
            while True:
                try:
                    job = self._jobs.popleft()
                except IndexError:
                    return
                with suppress(LockstepError, OSError):  # the step that needs it will report that
                    job()
        finally:
            with self._change:
                self._threads -= 1
                self._change.notify_all()


_prefetcher = _Prefetcher()
prefetch = _prefetcher.replace
"""(jobs, threads): start on these jobs, in place of those that are still waiting."""
stop_prefetching = _prefetcher.finish

atexit.register(_prefetcher.finish)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prefetcher.finish, after_in_child=_prefetcher.reset)
