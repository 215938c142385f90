"""What every predictor shares: one input or many, and work that leaves no trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import torch

from common.core.console import quietly
from common.core.errors import WrongInput
from common.core.evaluation import Evaluator, ProcessGroup
from common.core.progress import progress
from common.core.storage import expand_home

T = TypeVar("T")
Result = TypeVar("Result")

INPUT_BATCH_SIZE = 512
"""So many inputs are held in memory, decoded, at a time."""
FILE_COLUMNS = ("file_name", "filename", "file", "path", "file_path", "image", "audio")


ABANDONED: ContextVar[Event | None] = ContextVar("abandoned", default=None)
"""Set by a server for slow work: the event that its client has left."""


def stop_if_abandoned() -> None:
    """End work that nobody waits for any more."""
    if (event := ABANDONED.get()) and event.is_set():
        raise CancelledError


class Inference(Evaluator):
    """An evaluator for a trained model, which draws no random number and so seeds nothing."""

    def __init__(self, device: torch.device, processes: ProcessGroup | None = None) -> None:
        super().__init__(device, 0, processes)

    @property
    def is_training(self) -> bool:
        return False

    def _seed(self, index: int) -> None:
        return

    def map(self, function: Callable[[T], Result], dataset: Sequence[T]) -> list[Result]:
        done = 0

        def work(item: T) -> Result:
            nonlocal done
            stop_if_abandoned()
            result = function(item)
            done = min(len(dataset), done + self.process_count)
            show(done, "")
            return result

        with torch.no_grad(), progress("Working", len(dataset), transient=True) as show:
            return self.each(work, dataset)


@contextmanager
def silently() -> Iterator[None]:
    """Print nothing and record no gradient, in this thread alone."""
    with quietly(), torch.no_grad():
        yield


def as_list(inputs: Any, is_one: Callable[[Any], bool]) -> list[Any]:
    """Return one input or many as a list. A data frame stands for its column of files."""
    if isinstance(inputs, str | bytes | bytearray | Path) or is_one(inputs):
        return [inputs]
    if hasattr(inputs, "columns"):
        if not (column := next((name for name in FILE_COLUMNS if name in inputs.columns), None)):
            raise WrongInput(f"A data frame needs a column of files, such as {FILE_COLUMNS[0]}.")
        return list(inputs[column])
    return list(inputs) if isinstance(inputs, Iterable) else [inputs]


def content_of(source: Any) -> bytes | None:
    """Return the bytes of a path, of an open file or of bytes, and None for anything else."""
    if isinstance(source, str | Path):
        try:
            return expand_home(source).read_bytes()
        except OSError as error:
            raise WrongInput(f"{source} cannot be read: {error.strerror}.") from None
    if hasattr(source, "read"):
        return bytes(source.read())
    return bytes(source) if isinstance(source, bytes | bytearray) else None


def name_of(source: Any, number: int) -> str:
    """Name one of a program's inputs in a message."""
    return str(source) if isinstance(source, str | Path) else f"Input {number}"


def as_array(value: Any) -> Any:
    """Turn a tensor on any device into an array, and leave all else as it is."""
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
