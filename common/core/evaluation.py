"""Evaluating every example exactly once, on any number of processes."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import chunks
from common.core.console import notice
from common.core.devices import Halving
from common.core.errors import LockstepError, first_few
from common.core.headline import Headline
from common.core.prefetching import Prefetcher, Rows
from common.core.progress import progress
from common.core.randomness import seed_everything
from common.core.storage import json_numbers

T = TypeVar("T")
Result = TypeVar("Result")

ITEMS_BETWEEN_EXCHANGES = 16
MIN_TO_CHOOSE_BY = 50
"""Labelled validation examples. On fewer, which step is best is mostly chance."""


@dataclass(frozen=True)
class Report:
    """What an evaluation gives: numbers to log, and samples to look at."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    samples: Mapping[str, Any] = field(default_factory=dict)
    """Each is a `Sample`, or what `as_sample` makes one of."""
    remarks: Sequence[str] = ()
    """Sentences for the run's closing summary, on what the metrics would hide."""
    headline: Headline | None = None

    def __or__(self, other: "Report") -> "Report":
        metrics = {**self.metrics, **other.metrics}
        samples = {**self.samples, **other.samples}
        return Report(
            metrics, samples, [*self.remarks, *other.remarks], other.headline or self.headline
        )


class Interrupted(Exception):
    """A stop signal came during an evaluation, which the resumed run will make again."""


class ProcessGroup(Protocol):
    """What an evaluator needs of a run's processes."""

    count: int
    rank: int
    signal: int

    def each(self, function: Callable[[], Result]) -> list[Result]: ...

    def on_main_with_all_cores(self, function: Callable[[], Result]) -> Result: ...

    def sum(self, tensor: Tensor, in_place: bool = False) -> Tensor: ...

    def beat(self) -> None: ...


class Evaluator:
    """Shares evaluation out over a run's processes. Without `processes` it works alone."""

    def __init__(
        self, device: torch.device, seed: int, processes: ProcessGroup | None = None
    ) -> None:
        self.device = device
        self.seed = seed
        self._processes = processes
        self.halving = Halving()

    @property
    def process_count(self) -> int:
        return self._processes.count if self._processes else 1

    @property
    def is_main(self) -> bool:
        return not (self._processes and self._processes.rank)

    def once(self, function: Callable[[], Result]) -> Result:
        """Run `function` in the main process alone, and give every process its result."""
        return self._processes.on_main_with_all_cores(function) if self._processes else function()

    def add_up(self, tensor: Tensor) -> None:
        """Replace each process's tensor with the sum of them all."""
        if self._processes:
            self._processes.sum(tensor, in_place=True)

    def beat(self) -> None:
        """Tell the watchdog, from inside a long piece of work, that it goes on."""
        if self._processes:
            self._processes.beat()

    def map(self, function: Callable[[T], Result], dataset: Sequence[T]) -> list[Result]:
        """Compute `[function(item) for item in dataset]`, and give every process all results.

        Results travel by pickle, so return numbers, arrays or CPU tensors.
        """
        if self._processes:
            return self.each(function, dataset)
        results: list[Result] = []
        with progress("Working", len(dataset), transient=True) as show:
            for done in range(len(dataset)):
                results += self._compute(function, dataset, [done])
                show(done + 1, "")
        return results

    def each(self, function: Callable[[T], Result], dataset: Sequence[T]) -> list[Result]:
        """Like `map`, for a caller that shows the progress itself."""
        processes = self._processes
        compute = partial(self._compute, function, dataset)
        if processes is None:
            return compute(range(len(dataset)))
        results: list[Result] = []
        for run in chunks(len(dataset), ITEMS_BETWEEN_EXCHANGES * processes.count):
            parts = processes.each(partial(compute, self.own_share(run)))
            results += [parts[i % len(parts)][i // len(parts)] for i in range(len(run))]
            if processes.signal:
                raise Interrupted
        return results

    def own_share(self, items: Sequence[T]) -> Sequence[T]:
        """Return the items that `map` and `each` give this process."""
        return items[self._processes.rank :: self._processes.count] if self._processes else items

    def _seed(self, index: int) -> None:
        seed_everything(self.device, self.seed, "evaluation", index)

    def _compute(
        self, function: Callable[[T], Result], dataset: Sequence[T], indices: Sequence[int]
    ) -> list[Result]:
        results = []
        for index in indices:
            self._seed(index)
            results.append(function(dataset[index]))
            self.beat()
        return results

    def map_batches(
        self, function: Callable[[Any], Result], batches: Sequence[Any]
    ) -> list[Result]:
        """Like `map` over batches, such as `rows.split(256)`, but halve one that does not fit.

        So there may be more results than batches: add them up, or concatenate them.
        """
        nested = self.map(partial(self.halving.apply, function), batches)
        return [result for results in nested for result in results]

    def map_loaded(
        self,
        function: Callable[[Any, Rows], Result],
        load: Callable[[Rows], Any],
        batches: Sequence[Rows],
    ) -> list[Result]:
        """Like `map_batches` of `function(load(rows), rows)`, for batches of indices.

        Threads load ahead, and `function` gets the tensors on the device.
        """
        with Prefetcher(load, self.own_share(batches), self.device) as loaded:
            return self.map_batches(lambda rows: function(loaded(rows), rows), batches)

    @property
    def is_training(self) -> bool:
        """Whether the model is still being trained."""
        return self._processes is not None

    def check_finite(self, outputs: np.ndarray, names: Sequence[str]) -> None:
        """Refuse a command's outputs unless all are finite. There is a row for each name.

        Training only warns, since later weights may do better.
        """
        rows = np.flatnonzero(~np.isfinite(outputs).reshape(len(outputs), -1).all(axis=1))
        if not len(rows):
            return
        problem = f"not finite for {first_few([names[row] for row in rows.tolist()])}"
        if not self.is_training:
            raise LockstepError(
                f"The model's output is {problem}. Look there for values unlike those of training."
            )
        notice(f"Warning: the model's output is {problem}.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model into eval mode without gradients, and back into train mode afterwards."""
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()


def print_metrics(report: Report) -> None:
    """Print the metrics as one JSON object, as every recipe's `evaluate` does."""
    if not math.isfinite(report.metrics.get("loss", 0.0)):
        raise LockstepError("The loss is not finite. Look for values unlike those of training.")
    print(json.dumps(json_numbers(report.metrics), indent=2))
    if report.headline:
        notice(report.headline.estimate().sentence())
    for remark in report.remarks:
        notice(remark)
