"""Loading this process's part of each batch, here or ahead of time in worker processes."""

import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from statistics import median
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from common.core.batches import Examples, chunks, shard, shuffled_batch
from common.core.console import notice
from common.core.environment import cores_of_this_process
from common.core.errors import LocalError, LockstepError
from common.core.prefetching import MAX_LOADERS
from common.core.randomness import seed_everything
from common.distributed.child_processes import (
    NotPicklable,
    become_helper,
    for_helper,
    helper_context,
    one_thread,
    stop_signals_blocked,
)
from common.distributed.processes import Processes
from common.settings.config import Config
from common.training.task import Task

# Loading batches ahead of time, in worker processes.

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
    workers = sorted(
        set(multiprocessing.active_children()) - others, key=lambda worker: worker.pid or 0
    )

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


# Loading this process's part of each batch, here or ahead of time in worker processes.

CPU = torch.device("cpu")
WARM_UP_STEPS = 3
MEASURED_STEPS = 5
NEGLIGIBLE_FRACTION, SHORTEST_WAIT_SECONDS = 0.05, 10.0
"""Workers are started unless loading takes under this fraction of a step, or this long in all."""


class MicroBatch(NamedTuple):
    """A loaded micro-batch, with its place in the whole batch."""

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
    return _batch(task.data.batches, task.train_size, config.batch_size, config.seed, step)


def _batch(
    batches: Callable[[int], Sequence[int]] | None, size: int, batch_size: int, seed: int, step: int
) -> Sequence[int]:
    if batches:
        seed_everything(CPU, seed, "batch", step)
        return batches(step)
    return shuffled_batch(size, batch_size, seed, step)


@dataclass(frozen=True)
class _Loader(Dataset[LocalBatch]):
    """All that it takes to load a process's batches, and so all that a spawned worker gets."""

    batch_of: Callable[[int], Sequence[int]]
    load: Callable[[Examples], Any]
    weight: Callable[[Any], float] | None
    seed: int
    micro_batch_size: int
    process_count: int
    rank: int
    may_defer: bool
    needs_filler: bool

    def __getitem__(self, step: int) -> LocalBatch:
        batch = self.batch_of(step)
        seed = self.seed
        count = self.process_count
        pieces = chunks(len(batch), self.micro_batch_size)

        def micro_batch(number: int) -> MicroBatch:
            run = pieces[number]
            seed_everything(CPU, seed, "load", step, number)
            data = self.load(Examples(batch[run.start : run.stop], run, step, seed, self.may_defer))
            weight = float(self.weight(data)) if self.weight else len(run)
            return MicroBatch(number, run.start, len(run), weight, data)

        mine = [micro_batch(number) for number in shard(len(pieces), count, self.rank)]
        if self.needs_filler and len(mine) < len(shard(len(pieces), count, 0)):
            mine.append(micro_batch(0)._replace(size=0, weight=0))
        return LocalBatch(step, len(batch), len(pieces), mine)


class LocalBatches(Dataset[LocalBatch]):
    """Maps a step to its local batch. It holds no state, so any worker may load any step."""

    def __init__(self, task: Task, config: Config, size: int, processes: Processes) -> None:
        self.task = task
        self.config = config
        self.size = size
        self.processes = processes
        self._loader = _Loader(
            partial(_batch, task.data.batches, task.train_size, config.batch_size, config.seed),
            task.load,
            task.objective.weight,
            config.seed,
            size,
            processes.count,
            processes.rank,
            may_defer=processes.device.type == "cuda",
            needs_filler=processes.shard,
        )

    def __getitem__(self, step: int) -> LocalBatch:
        return self._loader[step]

    def in_workers(self, steps: range, count: int) -> Iterator[LocalBatch]:
        """Load these steps' batches in so many worker processes."""
        loader = for_helper(self._loader, "--workers", self.task.model)
        return load_in_workers(loader, steps, count, self.config.timeout_seconds, self.processes)


def load(local_batches: LocalBatches, steps: range) -> Generator[LocalBatch, None, None]:
    """Yield the local batches of `steps`, in order. Close the iterator to end its workers."""
    config = local_batches.config
    rounds = local_batches.task.data.rounds
    if config.workers and not rounds:
        yield from local_batches.in_workers(steps, config.workers)
        return
    # On a CPU, a worker would only take a core from the training.
    may_add = config.auto_workers and not rounds and local_batches.processes.device.type != "cpu"
    timings: list[tuple[float, float]] = []
    with rounds.feeding(local_batches.processes, steps) if rounds else nullcontext() as prepare:
        for done, step in enumerate(steps):
            if may_add and done == WARM_UP_STEPS + MEASURED_STEPS:
                if count := useful_workers(timings[WARM_UP_STEPS:], len(steps) - done):
                    with suppress(NotPicklable):
                        rest = local_batches.in_workers(steps[done:], count)
                        notice(f"Loading is slow, so it goes on with --workers {count}.")
                        yield from rest
                        return
                may_add = False
            if prepare:
                prepare(step)
            started = time.monotonic()
            with one_thread():
                local_batch = local_batches[step]
            loaded = time.monotonic()
            yield local_batch
            if may_add:
                timings.append((loaded - started, time.monotonic() - loaded))


def useful_workers(timings: Sequence[tuple[float, float]], steps_left: int) -> int:
    """Return how many workers keep up with the device, from steps' seconds of loading and work."""
    loading, working = map(median, zip(*timings, strict=True))
    if loading < NEGLIGIBLE_FRACTION * working or loading * steps_left < SHORTEST_WAIT_SECONDS:
        return 0
    spare = cores_of_this_process() - 1
    return max(0, min(math.ceil(1.5 * loading / max(working, 1e-6)), spare, MAX_LOADERS))
