"""A thread that ends this process, with a reason, when it or a peer stops making progress."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Literal, NoReturn

import psutil
from torch import distributed

from common.core.console import say
from common.core.environment import PARENT_PID, launcher_is_gone

TICK_SECONDS = 0.25
ORPHAN_GRACE_SECONDS = 60.0

State = Literal["working", "waiting", "unbounded"]


class Watchdog:
    """Watches for hangs: a `working` process must beat within the timeout.

    Time is counted in ticks, so a sleeping laptop or a suspended job is not taken for a hang.
    """

    def __init__(self, timeout_seconds: float, on_orphaned: Callable[[], bool]) -> None:
        self.timeout_seconds = timeout_seconds
        self.on_orphaned = on_orphaned
        self.rank = int(os.environ.get("RANK", 0))
        self.state: State = "unbounded"
        self.beats = 0
        self._pids: Sequence[int] = ()
        self._store: distributed.Store | None = None
        self._watched = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def watch_peers(self, pids: Sequence[int]) -> None:
        """Exchange signs of life through the store at which the processes first met."""
        self._pids = pids
        address = os.environ.get("MASTER_ADDR", "127.0.0.1"), int(os.environ["MASTER_PORT"])
        self._store = distributed.TCPStore(*address, timeout=timedelta(seconds=60))

    @contextmanager
    def during(self, state: State) -> Iterator[None]:
        """Tell the watchdog what the process is doing, for as long as the block lasts."""
        before = self.state
        self.state = state
        self.beats += 1
        try:
            yield
        finally:
            self.state = before
            self.beats += 1

    def close(self) -> None:
        """Stop watching."""
        self._done.set()
        self._thread.join(timeout=5)

    def _watch(self) -> None:
        seen: dict[str, tuple[int, float]] = {}

        def unchanged_for(name: str, value: int) -> float:
            last, seconds = seen.get(name, (None, 0.0))
            seen[name] = value, seconds + TICK_SECONDS if value == last else 0.0
            return seen[name][1]

        limit = self.timeout_seconds
        while not self._done.wait(TICK_SECONDS):
            if launcher_is_gone():
                self._leave_with_launcher()
                return
            if self.state == "unbounded":
                self.beats += 1
            idle = unchanged_for("own", self.beats)
            if self.state == "working" and idle > limit:
                stack = traceback.format_stack(sys._current_frames()[self._watched], limit=4)
                self._abort(self.rank, f"made no progress for {limit:g} s, at:\n{''.join(stack)}")
            if self._store is None:
                continue
            with suppress(RuntimeError):  # a lost store means a lost launcher or peer, found above
                self._store.add(f"lockstep/ticks/{self.rank}", 1)
                for peer in range(len(self._pids)):
                    if (
                        unchanged_for(str(peer), self._store.add(f"lockstep/ticks/{peer}", 0))
                        > limit
                    ):
                        self._abort(peer, f"has not answered for {limit:g} s.")
                if (
                    unchanged_for("all", self._store.add("lockstep/beats", int(not idle)))
                    > 2 * limit
                ):
                    self._abort(self.rank, f"and all others waited {2 * limit:g} s for each other.")

    def _leave_with_launcher(self) -> None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            os.dup2(1, 2)  # standard error was a pipe to the launcher
        if not (self.on_orphaned() and self._done.wait(ORPHAN_GRACE_SECONDS)):
            exit_now(1)

    def _abort(self, rank: int, what: str) -> NoReturn:
        pid = self._pids[rank] if self._pids else os.getpid()
        say(
            f"Error: process {rank} (pid {pid}) {what}\nThe same command resumes from the last "
            "checkpoint. If the work is only slow, raise --timeout-seconds."
        )
        if rank != self.rank:
            with suppress(psutil.Error):
                if (frozen := psutil.Process(pid)).ppid() == PARENT_PID:
                    frozen.kill()  # it would sit out the launcher's polite signal
                    time.sleep(1)  # so that the launcher blames it, not this one
        exit_now(1)


def exit_now(status: int) -> NoReturn:
    """End this process and its children, whatever they are stuck in."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(status)
