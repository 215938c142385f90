"""Processes that work through numbered jobs beside the learner, and are replaced when they fail."""

import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import numpy as np
import psutil
import torch

from common.core.console import say
from common.core.errors import LockstepError
from common.distributed.forking import become_helper, helper_context, stop_signals_blocked
from common.distributed.spawning import for_helper, forks, spawnable_bytes

Work = Callable[[int], Iterable[object]]
"""Does the job of that number, and yields now and then as a sign of life. It may be repeated."""

LONGEST_TICK_SECONDS = 1.0


def shared_bytes(*shape: int) -> np.ndarray:
    """Allocate memory that helpers started later share with this one.

    It has no name, so nothing is left when they end, and the size of /dev/shm does not limit it.
    """
    if not forks():
        return spawnable_bytes(prod(shape)).reshape(shape)
    return np.frombuffer(mmap.mmap(-1, prod(shape)), np.uint8).reshape(shape)


@dataclass
class _Actor:
    process: BaseProcess
    pipe: Connection
    beats: np.ndarray
    jobs: range = range(0)
    """Those that it has not finished."""
    seen_beats: int = 0
    silent_seconds: float = 0.0


class Actors:
    """A pool of actors. Results travel through `shared_bytes`, which must exist before it does."""

    def __init__(self, work: Work, count: int, timeout_seconds: float, max_restarts: int) -> None:
        self.work, self.timeout_seconds, self.max_restarts = work, timeout_seconds, max_restarts
        self.restarts = 0
        self.failure: LockstepError | None = None
        self._checked_at = time.monotonic()
        self._actors: list[_Actor] = []
        try:
            self._actors.extend(self._start() for _ in range(count))
        except BaseException:
            self.close()
            raise

    def submit(self, jobs: range) -> None:
        """Share out new jobs, once `wait` has said that the last are done."""
        for number, actor in enumerate(self._actors):
            _assign(actor, jobs[number :: len(self._actors)])

    def wait(self, seconds: float) -> bool:
        """Wait at most this long, and return whether all jobs are done.

        Raises what ended an actor.
        """
        if busy := [actor for actor in self._actors if actor.jobs and not self.failure]:
            wait([*(a.pipe for a in busy), *(a.process.sentinel for a in busy)], seconds)
        self.tend()
        if self.failure:
            raise self.failure
        return not any(actor.jobs for actor in self._actors)

    def tend(self) -> None:
        """Take the actors' reports, and replace any that died or hangs. It never blocks."""
        now = time.monotonic()
        # A suspended job or a sleeping laptop must not count as a hang.
        tick, self._checked_at = min(now - self._checked_at, LONGEST_TICK_SECONDS), now
        for number, actor in enumerate(self._actors):
            status = actor.process.exitcode  # first, so that an actor's last words are read
            self._take_reports(number, actor)
            beats = int(actor.beats[0])
            is_silent = bool(actor.jobs) and beats == actor.seen_beats
            actor.seen_beats = beats
            actor.silent_seconds = actor.silent_seconds + tick if is_silent else 0.0
            if self.failure:
                return
            if status is not None:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "exited"
                self._replace(number, how)
            elif actor.silent_seconds > self.timeout_seconds:
                self._replace(number, f"made no progress for {self.timeout_seconds:g} s")

    def close(self) -> None:
        for actor in self._actors:
            _end(actor)
        self._actors = []

    def _take_reports(self, number: int, actor: _Actor) -> None:
        with suppress(EOFError, OSError):
            while actor.pipe.poll():
                report = actor.pipe.recv()
                if report is None:
                    actor.jobs = actor.jobs[1:]
                elif isinstance(report, LockstepError):
                    self.failure = report
                else:
                    self.failure = LockstepError(f"Actor {number} failed:\n{report.rstrip()}")

    def _replace(self, number: int, what: str) -> None:
        old = self._actors[number]
        event = f"Actor {number} (pid {old.process.pid}) {what}"
        _end(old)
        if self.restarts >= self.max_restarts:
            self.failure = LockstepError(
                f"{event}, after {self.restarts} replacements. The same command resumes from the "
                "last checkpoint. If the work is only slow, raise --actor-timeout-seconds; if it "
                "fails now and then, raise --max-actor-restarts."
            )
            return
        self.restarts += 1
        say(f"Warning: {event}. Another takes over, and the result stays the same.")
        self._actors[number] = self._start()
        _assign(self._actors[number], old.jobs)

    def _start(self) -> _Actor:
        context, beats = helper_context(), shared_bytes(8).view(np.int64)
        ours, theirs = context.Pipe()
        job = for_helper((self.work, beats), "--actors")
        process = context.Process(target=_act, args=(job, theirs, os.getpid()))
        with stop_signals_blocked():
            process.start()
        theirs.close()
        return _Actor(process, ours, beats)


def _assign(actor: _Actor, jobs: range) -> None:
    actor.jobs, actor.silent_seconds = jobs, 0.0
    with suppress(OSError):  # a dead actor is found and replaced by the next `tend`
        actor.pipe.send(jobs)


def _end(actor: _Actor) -> None:
    """Kill an actor, with whatever its simulator has started."""
    if actor.process.exitcode is None:
        with suppress(psutil.Error):
            for child in psutil.Process(actor.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    actor.process.kill()
    actor.process.join(5)
    actor.pipe.close()


def _act(given: tuple[Work, np.ndarray], pipe: Connection, parent: int) -> None:
    work, beats = given
    become_helper(parent)
    torch.set_num_threads(1)
    sys.stderr = sys.__stderr__  # the progress bar's stand-in may have been locked at the fork
    try:
        while True:
            for job in pipe.recv():
                for _ in work(job):
                    beats += 1
                pipe.send(None)
    except Exception as error:
        with suppress(OSError):
            pipe.send(error if isinstance(error, LockstepError) else traceback.format_exc())
