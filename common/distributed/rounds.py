"""Training in rounds: actors fill one round's slots while the learner passes over the last.

A slot's content depends on the seed, the round and the slot alone. So it does not matter who fills
it, or how often, and a resumed run simply fills its round again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from math import ceil, prod
from typing import Annotated

import numpy as np
import psutil
import torch
from pydantic import Field, PositiveInt

from common.core.batches import shuffled_batch
from common.core.errors import UserError
from common.core.evaluation import Interrupted
from common.core.randomness import preserved_random_state, seed_everything
from common.distributed.actors import Actors, Work, shared_bytes
from common.distributed.forking import one_thread
from common.distributed.processes import Processes
from common.settings.config import Config
from common.settings.sections import ADJUSTABLE, THIS_LAUNCH, Section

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
        self.config, self.fill, self.slot_shape = config, fill, tuple(slot_shape)
        self.size, self.piece_size = config.slots, min(piece_size, config.slots)
        self._steps_a_round = config.passes * self.size // config.batch_size
        self._buffers = np.empty(0, np.uint8)
        self._held: int | None = None
        needed, there = 2 * self.size * prod(slot_shape), psutil.virtual_memory().total
        if needed > 0.8 * there:
            raise UserError(
                f"Two rounds of {self.size:,} need {needed / 1e9:,.1f} GB of shared memory, and "
                f"this machine has {there / 1e9:,.1f} GB in all. Use a smaller --round-size."
            )

    def round_of(self, step: int) -> int:
        return (step - 1) // self._steps_a_round

    def batch(self, step: int) -> list[int]:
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
        count, last = processes.count, self.round_of(steps[-1])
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
            self._buffers, self._held = np.empty(0, np.uint8), None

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
        self.work, self.jobs = work, range(0)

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
