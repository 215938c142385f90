"""Noticing that memory ran out, and doing the work in smaller batches."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(phrase in str(error) for phrase in phrases)


class Halving:
    """Applies a function to batches, in smaller parts once one has not fitted in memory."""

    def __init__(self) -> None:
        self.largest: int | None = None
        """The size that batches are cut to, or None while all have fitted."""

    def apply(self, function: Callable[[Any], Result], batch: Any) -> list[Result]:
        """Return the result of each part, in order. `batch` is anything that can be sliced."""
        results: list[Result] = []
        start = 0
        while start < len(batch):
            part = batch[start : start + (self.largest or len(batch))]
            try:
                results.append(function(part))
                start += len(part)
            except (RuntimeError, MemoryError) as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
                self.largest = math.ceil(len(part) / 2)
        return results
