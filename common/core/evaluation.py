"""Evaluating every example exactly once, on any number of processes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import nn

from common.core.batches import chunks, shard
from common.core.console import progress
from common.core.randomness import seed_torch
from common.core.samples import Sample
from common.core.storage import json_numbers

Item = TypeVar("Item")
Result = TypeVar("Result")

ITEMS_BETWEEN_EXCHANGES = 16


@dataclass(frozen=True)
class Report:
    """What an evaluation gives: numbers to log, and samples to look at."""

    metrics: Mapping[str, float]
    samples: Mapping[str, Sample] = field(default_factory=dict)

    def __or__(self, other: "Report") -> "Report":
        return Report({**self.metrics, **other.metrics}, {**self.samples, **other.samples})


class Interrupted(Exception):
    """A stop signal came during an evaluation, which the resumed run will make again."""


class ProcessGroup(Protocol):
    """What an evaluator needs of a run's processes."""

    count: int
    rank: int
    signal: int

    def each(self, function: Callable[[], Result]) -> list[Result]: ...


class Evaluator:
    """Shares evaluation out over a run's processes. Without `processes` it works alone."""

    def __init__(
        self, device: torch.device, seed: int, processes: ProcessGroup | None = None
    ) -> None:
        self.device, self.seed = device, seed
        self._processes = processes

    def map(self, function: Callable[[Item], Result], dataset: Sequence[Item]) -> list[Result]:
        """Compute `[function(item) for item in dataset]`, and give every process all results.

        To evaluate in batches, make the items batches: `map(function, cut(len(data), 64))`.
        Results travel by pickle, so return numbers, arrays or CPU tensors.
        """

        def compute(indices: Sequence[int]) -> list[Result]:
            results = []
            for index in indices:
                seed_torch(self.device, self.seed, "evaluation", index)
                results.append(function(dataset[index]))
            return results

        processes = self._processes
        results: list[Result] = []
        if processes is None:
            with progress("Working", len(dataset), transient=True) as show:
                for done in range(len(dataset)):
                    results += compute([done])
                    show(done + 1, "")
            return results
        for run in chunks(len(dataset), ITEMS_BETWEEN_EXCHANGES * processes.count):
            mine = [run[at] for at in shard(len(run), processes.count, processes.rank)]
            results += [
                result for part in processes.each(partial(compute, mine)) for result in part
            ]
            if processes.signal:
                raise Interrupted
        return results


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
    print(json.dumps(json_numbers(report.metrics), indent=2))
