"""Actor processes, which fill one round of examples while the learner passes over another."""

import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from math import ceil, prod
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Annotated

import numpy as np
import psutil
import torch
from pydantic import Field, PositiveInt

from common.core.batches import shuffled_batch
from common.core.console import say
from common.core.errors import LockstepError, UserError
from common.core.evaluation import Interrupted
from common.core.randomness import preserved_random_state, seed_everything
from common.distributed.child_processes import (
    become_helper,
    for_helper,
    forks,
    helper_context,
    one_thread,
    spawnable_bytes,
    stop_signals_blocked,
)
from common.distributed.processes import Processes
from common.settings.config import Config
from common.settings.sections import ADJUSTABLE, THIS_LAUNCH, Section

# Processes that work through numbered jobs beside the learner, and are replaced when they fail.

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
        self.work = work
        self.timeout_seconds = timeout_seconds
        self.max_restarts = max_restarts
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
        tick = min(now - self._checked_at, LONGEST_TICK_SECONDS)
        self._checked_at = now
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
        """End the actor processes."""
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
        context = helper_context()
        beats = shared_bytes(8).view(np.int64)
        parent_end, child_end = context.Pipe()
        job = for_helper((self.work, beats), "--actors")
        process = context.Process(target=_act, args=(job, child_end, os.getpid()))
        with stop_signals_blocked():
            process.start()
        child_end.close()
        return _Actor(process, parent_end, beats)


def _assign(actor: _Actor, jobs: range) -> None:
    actor.jobs = jobs
    actor.silent_seconds = 0.0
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


# Training in rounds: actors fill one round's slots while the learner passes over the last.
#
# A slot's content depends on the seed, the round and the slot alone. So it does not matter who
# fills it, or how often, and a resumed run simply fills its round again.

Fill = Callable[[int, range], Iterable[np.ndarray]]
"""(round, slots) -> their content in order, as uint8 arrays of a few slots each."""

POLL_SECONDS = 0.2


class ActorSettings(Section):
    title = "Actors"

    actors: Annotated[int, ADJUSTABLE, THIS_LAUNCH] = Field(0, ge=0)
    """Processes that fill the next round, for each training process. Changes no result."""
    round_size: PositiveInt = 4096
    """Examples in a round. It is rounded up to whole batches."""
    passes: PositiveInt = 1
    """Shuffled passes over each round."""
    actor_timeout_seconds: Annotated[float, ADJUSTABLE] = Field(120.0, gt=0)
    """Replace an actor that makes no progress for this long."""
    max_actor_restarts: Annotated[int, ADJUSTABLE] = Field(5, ge=0)
    """Stop with an error rather than replace more actors than this."""


class ActorConfig(ActorSettings, Config):
    """The settings of a recipe that trains in rounds."""

    @property
    def slots(self) -> int:
        return ceil(self.round_size / self.batch_size) * self.batch_size


def start_actors(config: ActorConfig, work: Work) -> "Actors | _InlineActors":
    """Start the actors that the settings ask for, or a stand-in that works in this process."""
    count = config.actors or config.workers
    if not count:
        return _InlineActors(work)
    timeout = min(config.actor_timeout_seconds, config.timeout_seconds)
    return Actors(work, count, timeout, config.max_actor_restarts)


class Rounds:
    """Two buffers of examples: actors fill one while the learner reads the other.

    Give a `Task` `rounds=rounds` and `batches=rounds.batch`, and `read` in its `load`.

    `fill` is asked for `piece_size` slots at a time. Examples are numbered on from round to round.
    """

    def __init__(
        self, config: ActorConfig, fill: Fill, slot_shape: Sequence[int], piece_size: int
    ) -> None:
        self.config = config
        self.fill = fill
        self.slot_shape = tuple(slot_shape)
        self.size = config.slots
        self.piece_size = min(piece_size, config.slots)
        self._steps_a_round = config.passes * self.size // config.batch_size
        self._buffers = np.empty(0, np.uint8)
        self._held: int | None = None
        needed = 2 * self.size * prod(slot_shape)
        there = psutil.virtual_memory().total
        if needed > 0.8 * there:
            raise UserError(
                f"Two rounds of {self.size:,} need {needed / 1e9:,.1f} GB of shared memory, and "
                f"this machine has {there / 1e9:,.1f} GB in all. Use a smaller --round-size."
            )

    def round_of(self, step: int) -> int:
        """Return the round that a step belongs to."""
        return (step - 1) // self._steps_a_round

    def batch(self, step: int) -> list[int]:
        """Return a step's examples: slots of its round."""
        # Batches divide a round evenly, so each of these epochs is one pass.
        slots = shuffled_batch(self.size, self.config.batch_size, self.config.seed, step)
        return [self.round_of(step) * self.size + slot for slot in slots]

    def read(self, examples: Sequence[int], *part: int) -> np.ndarray:
        """Return a copy of these examples of the current round, or of `example[part]` of each."""
        rounds, slots = np.divmod(examples, self.size)
        assert self._held is not None and (rounds == self._held).all(), "not of the current round"
        return self._buffers[(self._held % 2, slots, *part)]

    def peek(self, examples: Sequence[int]) -> list[np.ndarray]:
        """Make these examples on the spot. It is slow, and needs no actors."""
        found = []
        for round_, slot in (divmod(example, self.size) for example in examples):
            start = slot - slot % self.piece_size
            piece = self.fill(round_, range(self.size)[start:][: self.piece_size])
            found.append(next(islice(chain.from_iterable(piece), slot - start, None)))
        return found

    @contextmanager
    def feeding(self, processes: Processes, steps: range) -> Iterator[Callable[[int], None]]:
        """Yield `prepare(step)`, which every process calls before it loads that step.

        The processes take turns at the pieces of a round and then exchange them, so that nothing
        is simulated twice.
        """
        count = processes.count
        last = self.round_of(steps[-1])
        pieces = ceil(self.size / self.piece_size / count) * count
        self._buffers = shared_bytes(2, pieces * self.piece_size, *self.slot_shape)

        def order(round_: int) -> None:
            actors.submit(range(round_ * pieces + processes.rank, (round_ + 1) * pieces, count))

        def prepare(step: int) -> None:
            if (round_ := self.round_of(step)) == self._held:
                actors.tend()
                return
            while not all(processes.each(lambda: actors.wait(POLL_SECONDS))):
                if processes.signal:
                    raise Interrupted
            if count > 1:
                _exchange(self._buffers[round_ % 2], self.piece_size, processes)
            self._held = round_
            if round_ < last:
                order(round_ + 1)

        def work(job: int) -> Iterator[None]:
            return self._fill_piece(*divmod(job, pieces))

        try:
            with closing(start_actors(self.config, work)) as actors:
                order(self.round_of(steps[0]))
                yield prepare
        finally:
            self._buffers = np.empty(0, np.uint8)
            self._held = None

    def _fill_piece(self, round_: int, piece: int) -> Iterator[None]:
        slots = range(self.size)[piece * self.piece_size :][: self.piece_size]
        if slots:
            seed_everything(torch.device("cpu"), self.config.seed, f"round {round_} piece {piece}")
            place = self._buffers[round_ % 2, slots.start : slots.stop]
            yield from _copy(self.fill(round_, slots), place)


def collect(
    config: ActorConfig, make: Callable[[int], Iterable[np.ndarray]], shape: Sequence[int]
) -> np.ndarray:
    """Have actors make the uint8 array `[make(0), make(1), ...]`, as for validation."""
    result = shared_bytes(*shape)
    with closing(start_actors(config, lambda job: _copy(make(job), result[job]))) as actors:
        actors.submit(range(len(result)))
        while not actors.wait(POLL_SECONDS):
            pass
    return result.copy()


def _copy(blocks: Iterable[np.ndarray], place: np.ndarray) -> Iterator[None]:
    done = 0
    for block in blocks:
        place[done : done + len(block)] = block
        done += len(block)
        yield
    assert done == len(place), f"{len(place)} slots were asked for, and {done} were filled"


def _exchange(buffer: np.ndarray, piece_size: int, processes: Processes) -> None:
    for turn in buffer.reshape(-1, processes.count, piece_size, *buffer.shape[1:]):
        mine = torch.from_numpy(turn[processes.rank]).to(processes.device)
        turn[...] = processes.concatenate(mine).cpu().numpy().reshape(turn.shape)


class _InlineActors:
    """Stands in for `Actors` where there are none: the learner does the jobs while it waits."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.jobs = range(0)

    def submit(self, jobs: range) -> None:
        self.jobs = jobs

    def wait(self, seconds: float) -> bool:
        with one_thread(), preserved_random_state():
            if self.jobs:
                for _ in self.work(self.jobs[0]):
                    pass
        self.jobs = self.jobs[1:]
        return not self.jobs

    def tend(self) -> None:
        """Do nothing: there is no actor to look after."""

    def close(self) -> None:
        """Do nothing: there is no actor to end."""
