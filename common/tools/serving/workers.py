"""The threads that run the model: one for batches of quick answers, and one for slow work."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from common.core.errors import LockstepError, UnlikeTraining
from common.data.service import Answer, Failure, Item, Service
from common.models.prediction import ABANDONED, silently

T = TypeVar("T")

MAX_EXAMPLES = 256
PATIENCE, LONGEST_WAIT_SECONDS = 0.25, 0.05
"""The last batch's clients are waited for, for this fraction of its time."""
READERS = 4


@dataclass(frozen=True)
class Job:
    """Some items that wait for the model."""

    items: Sequence[Item]
    result: Future[list[Answer | Failure]] = field(default_factory=Future)


class Workers:
    """Does a service's work off the server's own thread. Work that is cancelled is dropped."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._jobs = SimpleQueue[Job]()
        self._readers = ThreadPoolExecutor(READERS, "reader")
        self._slow = ThreadPoolExecutor(1, "slow work")
        threading.Thread(target=self._work, name="model", daemon=True).start()

    async def aside(self, function: Callable[..., T], *arguments: Any) -> T:
        """Decode or draw something."""
        return await _in(self._readers, function, *arguments)

    async def answer(self, items: Sequence[Item]) -> list[Answer | Failure]:
        """Answer quick items, in a batch with any others that wait, or else one slow item."""
        if items[0].is_slow:
            return await _in(self._slow, self._outcomes, items)
        self._jobs.put(job := Job(items))
        return await asyncio.wrap_future(job.result)

    def _work(self) -> None:
        clients = 1
        seconds = 0.0
        with silently():
            while True:
                batch = self._next_batch(clients, min(LONGEST_WAIT_SECONDS, PATIENCE * seconds))
                started = time.monotonic()
                outcomes = self._attempt([item for job in batch for item in job.items])
                clients = len(batch) + self._jobs.qsize()
                seconds = time.monotonic() - started
                self._settle(batch, outcomes)

    def _next_batch(self, clients: int, patience: float) -> list[Job]:
        """Wait for a job, and briefly for those of the other clients that there seem to be."""
        batch: list[Job] = []
        with suppress(Empty):
            while sum(len(job.items) for job in batch) < MAX_EXAMPLES:
                job = self._jobs.get(len(batch) < clients, patience if batch else None)
                if job.result.set_running_or_notify_cancel():
                    batch.append(job)
        return batch

    def _attempt(self, items: Sequence[Item]) -> list[Answer | Failure] | Exception:
        try:
            return self._outcomes(items)
        except Exception as error:  # which must not end the thread
            return error

    def _settle(self, batch: Sequence[Job], outcomes: list[Answer | Failure] | Exception) -> None:
        for job in batch:
            if not isinstance(outcomes, Exception):
                job.result.set_result(outcomes[: len(job.items)])
                outcomes = outcomes[len(job.items) :]
            elif len(batch) == 1:
                job.result.set_exception(outcomes)
            else:
                self._settle([job], self._attempt(job.items))

    def _outcomes(self, items: Sequence[Item]) -> list[Answer | Failure]:
        """Answer the items together. One item's fault does not reach the others."""
        try:
            return [*self.service.answer(items)]
        except LockstepError as error:
            if len(items) == 1:
                return [Failure(items[0].name, str(error), isinstance(error, UnlikeTraining))]
        return [outcome for item in items for outcome in self._outcomes([item])]


async def _in(pool: ThreadPoolExecutor, function: Callable[..., T], *arguments: Any) -> T:
    abandoned = threading.Event()

    def work() -> T:
        ABANDONED.set(abandoned)
        with silently():
            return function(*arguments)

    try:
        return await asyncio.wrap_future(pool.submit(work))
    finally:
        abandoned.set()
