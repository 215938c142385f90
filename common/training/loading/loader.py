"""Loading this process's part of each batch, here or ahead of time in worker processes."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from common.core.batches import Examples, chunks, shard, shuffled_batch
from common.core.console import notice
from common.core.randomness import seed_everything
from common.distributed.accelerator import usable_cores
from common.distributed.forking import one_thread
from common.distributed.processes import Processes
from common.distributed.spawning import NotPicklable, for_helper
from common.settings.config import Config
from common.training.loading.workers import load_in_workers
from common.training.task import Task

CPU = torch.device("cpu")
WARM_UP_STEPS, MEASURED_STEPS = 3, 5
NEGLIGIBLE_FRACTION, SHORTEST_WAIT_SECONDS, MOST_WORKERS = 0.05, 10.0, 12
"""Workers are started unless loading takes under this fraction of a step, or this long in all."""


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
        batch, seed, count = self.batch_of(step), self.seed, self.process_count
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
        self.task, self.config, self.size, self.processes = task, config, size, processes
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
        loader = for_helper(self._loader, "--workers", self.task.model)
        return load_in_workers(loader, steps, count, self.config.timeout_seconds, self.processes)


def load(local_batches: LocalBatches, steps: range) -> Generator[LocalBatch, None, None]:
    """Yield the local batches of `steps`, in order. Close the iterator to end its workers."""
    config, rounds = local_batches.config, local_batches.task.data.rounds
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
    spare = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return max(0, min(math.ceil(1.5 * loading / max(working, 1e-6)), spare, MOST_WORKERS))
