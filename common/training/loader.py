"""Loading this process's part of each batch, here or ahead of time in worker processes."""

import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from common.core.batches import Examples, chunks, shard, shuffled_batch
from common.core.config import Config
from common.core.errors import LocalError
from common.core.randomness import seed_everything
from common.distributed.forking import (
    exit_with_parent,
    fork_context,
    one_thread,
    stop_signals_blocked,
)
from common.distributed.processes import Processes
from common.training.task import Task

CPU = torch.device("cpu")


class MicroBatch(NamedTuple):
    number: int
    """Its place among all micro-batches of the step."""
    start: int
    """The position of its first example in the whole batch."""
    size: int
    """0 for a filler, which counts for nothing: FSDP needs as many passes in every process."""
    weight: float
    data: Any


class LocalBatch(NamedTuple):
    """The micro-batches of one step that one process computes."""

    step: int
    batch_size: int
    micro_batch_count: int
    """Over all processes."""
    micro_batches: list[MicroBatch]


def batch_of(task: Task, config: Config, step: int) -> Sequence[int]:
    """Return the examples of a step's whole batch."""
    if task.data.batches:
        seed_everything(CPU, config.seed, "batch", step)
        return task.data.batches(step)
    return shuffled_batch(task.train_size, config.batch_size, config.seed, step)


class LocalBatches(Dataset[LocalBatch]):
    """Maps a step to its local batch. It holds no state, so any worker may load any step."""

    def __init__(self, task: Task, config: Config, size: int, processes: Processes) -> None:
        self.task, self.config, self.size, self.processes = task, config, size, processes

    def __getitem__(self, step: int) -> LocalBatch:
        task, seed = self.task, self.config.seed
        batch = batch_of(task, self.config, step)
        pieces = chunks(len(batch), self.size)
        count, may_defer = self.processes.count, self.processes.device.type == "cuda"

        def micro_batch(number: int) -> MicroBatch:
            run = pieces[number]
            seed_everything(CPU, seed, "load", step, number)
            data = task.load(Examples(batch[run.start : run.stop], run, step, seed, may_defer))
            weight = float(task.objective.weight(data)) if task.objective.weight else len(run)
            return MicroBatch(number, run.start, len(run), weight, data)

        mine = [micro_batch(number) for number in shard(len(pieces), count, self.processes.rank)]
        if self.processes.shard and len(mine) < len(shard(len(pieces), count, 0)):
            mine.append(micro_batch(0)._replace(size=0, weight=0))
        return LocalBatch(step, len(batch), len(pieces), mine)


def load(shares: LocalBatches, steps: range) -> Generator[LocalBatch, None, None]:
    """Yield the local batches of `steps`, in order. Close the iterator to end its workers."""
    rounds = shares.task.data.rounds
    if shares.config.workers and not rounds:
        yield from _load_in_workers(shares, steps)
        return
    with rounds.feeding(shares.processes, steps) if rounds else nullcontext() as prepare:
        for step in steps:
            if prepare:
                prepare(step)
            with one_thread():
                share = shares[step]
            yield share


def _load_in_workers(shares: LocalBatches, steps: range) -> Iterator[LocalBatch]:
    config, processes = shares.config, shares.processes
    parent = os.getpid()
    loader = DataLoader(
        shares,
        sampler=steps,
        batch_size=None,
        collate_fn=lambda share: share,
        num_workers=config.workers,
        multiprocessing_context=fork_context("--workers"),
        worker_init_fn=lambda _: exit_with_parent(parent),
        pin_memory=processes.device.type == "cuda",
        timeout=config.timeout_seconds,
        generator=torch.Generator(),
    )
    with stop_signals_blocked():
        iterator: Any = iter(loader)

    def blame(number: int, what: str) -> LocalError:
        pid = iterator._workers[number].pid
        return LocalError(f"Loader worker {number} (pid {pid}) of process {processes.rank} {what}")

    def check_workers(*_: object) -> None:
        for number, worker in enumerate(iterator._workers):
            if worker.exitcode is not None:
                advice = "If it ran out of memory, resume with fewer --workers."
                raise blame(number, f"died with status {worker.exitcode}. {advice}") from None

    try:
        with _on_child_exit(check_workers):
            for turn, step in enumerate(steps):
                try:
                    with processes.watchdog.during("unbounded"):  # the loader has its own timeout
                        share = next(iterator)
                except RuntimeError as error:
                    check_workers()
                    if not str(error).startswith("DataLoader timed out"):
                        raise
                    raise blame(
                        turn % config.workers,
                        f"did not deliver step {step} in {config.timeout_seconds:g} s. If loading "
                        "is only slow, raise --timeout-seconds.",
                    ) from None
                yield share
    finally:
        with processes.watchdog.during("unbounded"), _on_child_exit(signal.SIG_DFL):
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()


@contextmanager
def _on_child_exit(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, before)
