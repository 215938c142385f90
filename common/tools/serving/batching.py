"""One thread does the model's work, and takes requests that arrive together as one batch."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from common.data.service import Service, Uploads
from common.models.prediction import silently

MOST_EXAMPLES = 256
PATIENCE, LONGEST_WAIT_SECONDS = 0.25, 0.05
"""The last batch's clients are waited for, for this fraction of its time."""


@dataclass(frozen=True)
class Job:
    uploads: Uploads
    is_for_page: bool
    result: Future[Any] = field(default_factory=Future)


class Batcher:
    def __init__(self, service: Service) -> None:
        self.service, self.jobs = service, SimpleQueue[Job]()
        threading.Thread(target=self._work, name="model", daemon=True).start()

    def submit(self, uploads: Uploads, is_for_page: bool = False) -> Future[Any]:
        self.jobs.put(job := Job(uploads, is_for_page))
        return job.result

    def _work(self) -> None:
        clients, seconds = 1, 0.0
        with silently():
            while True:
                clients, seconds = self._turn(clients, seconds)

    def _turn(self, clients: int, seconds: float) -> tuple[int, float]:
        """Answer one batch. Return how many clients there seem to be, and the time that it took."""
        batch, count = list[tuple[Job, list[Any]]](), 0
        job, patience = self.jobs.get(), min(LONGEST_WAIT_SECONDS, PATIENCE * seconds)
        with suppress(Empty):
            while True:
                if examples := self._read(job):
                    batch.append((job, examples))
                if not batch or (count := count + len(examples)) >= MOST_EXAMPLES:
                    break
                job = self.jobs.get(block=len(batch) < clients, timeout=patience)
        started = time.monotonic()
        answers = self._answers(batch)
        clients, seconds = len(batch) + self.jobs.qsize(), time.monotonic() - started
        for (job, _), own in zip(batch, answers, strict=True):
            _settle(job, own)
        return clients, seconds

    def _read(self, job: Job) -> list[Any]:
        """Return a job's examples, or settle it and return none."""
        if not job.result.set_running_or_notify_cancel():
            return []
        work = self.service.show if job.is_for_page else self.service.read
        outcome = _attempt(work, job.uploads)
        if job.is_for_page or isinstance(outcome, Exception) or not outcome:
            _settle(job, outcome)
            return []
        return outcome

    def _answers(self, batch: list[tuple[Job, list[Any]]]) -> list[Any]:
        """Return each job's answers or its error. One job's fault does not reach the others."""
        if len(batch) > 1:
            together = _attempt(self.service.answer, [e for _, own in batch for e in own])
            if not isinstance(together, Exception):
                answers = iter(together)
                return [[next(answers) for _ in own] for _, own in batch]
        return [_attempt(self.service.answer, own) for _, own in batch]


def _attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except Exception as error:
        return error


def _settle(job: Job, outcome: Any) -> None:
    if isinstance(outcome, Exception):
        job.result.set_exception(outcome)
    else:
        job.result.set_result(outcome)
