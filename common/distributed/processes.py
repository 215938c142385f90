"""The processes of a run, and the few ways in which they talk to each other."""

import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from common.core.devices import is_out_of_memory
from common.core.environment import threads_were_chosen, usable_cores
from common.core.errors import LocalError, LockstepError
from common.core.profiling import phase
from common.distributed.accelerator import (
    GROUP_TIMEOUT,
    choose_kernels,
    make_accelerator,
    wants_sharding,
)
from common.distributed.watchdog import Watchdog, exit_now
from common.settings.config import Config

T = TypeVar("T")

STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
STOP_SIGNALS = [getattr(signal, name) for name in STOP_SIGNAL_NAMES if hasattr(signal, name)]


class OutOfMemory(LockstepError):
    """Some process ran out of memory. All of them raise this at the same point."""


class Processes:
    """This process's view of all processes. Each must make the same calls in the same order."""

    def __init__(self, config: Config) -> None:
        self.signal = 0
        """The stop signal that any process had at the last exchange. All agree on it."""
        self.out_of_time = False
        """Whether any process had set `wants_pause` at the last exchange."""
        self.wants_pause = False
        self._received: list[int] = []
        self._stops_gently = False
        self._last_labels: dict[str, list[tuple[Any, int]]] = {}

        self.watchdog = Watchdog(config.timeout_seconds, self._on_orphaned)
        try:
            self.accelerator = make_accelerator()
        except BaseException:
            self.watchdog.close()
            raise
        self.count: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.is_main = self.rank == 0
        self.device: torch.device = self.accelerator.device
        self.shard = wants_sharding()
        self.configure(config)
        if self.count > 1:
            # Messages stay on the CPU: they neither wait for a GPU nor need its memory.
            group = distributed.new_group(backend="gloo", timeout=GROUP_TIMEOUT)
            # Torch alone keeps it, so its threads are joined at the exit. One that freed the last
            # message while Python shuts down would abort the process.
            self._messages = weakref.ref(group)
            self.watchdog.watch_peers(self.each(os.getpid))

    def each(self, function: Callable[[], T]) -> list[T]:
        """Run `function` in every process, and give all of them all results, in rank order.

        If it raises one of our errors or runs out of memory anywhere, it raises everywhere.
        """
        return self._exchange(*self._attempt(function))

    def each_numbers(
        self, topic: str, function: Callable[[], tuple[T, list[float]]]
    ) -> list[tuple[T, list[float]]]:
        """Like `each`, for a function that gives a label and numbers at every step.

        While the labels of a `topic` stay as they were, one small tensor travels and no pickle.
        """
        result, failure = self._attempt(function)
        if self.count > 1 and (known := self._last_labels.get(topic)):
            label, numbers = result or (None, [])
            has_news = failure or self._received or self.wants_pause
            row = torch.zeros(1 + max(size for _, size in known), dtype=torch.float64)
            if not has_news and known[self.rank] == (label, len(numbers)):
                row[: 1 + len(numbers)] = torch.tensor([1, *numbers], dtype=row.dtype)
            rows = row.new_empty(self.count, len(row))
            with self.talking():
                distributed.all_gather(list(rows), row, group=self._messages())
            if rows[:, 0].all():
                self.out_of_time = False
                pairs = zip(known, rows[:, 1:].tolist(), strict=True)
                return [(label, values[:size]) for (label, size), values in pairs]
        results = self._exchange(result, failure)
        self._last_labels[topic] = [(label, len(numbers)) for label, numbers in results]
        return results

    def together(self, function: Callable[[], object]) -> None:
        """Run `function` in every process. If it fails anywhere, as in `each`, it does in all."""

        def run() -> tuple[None, list[float]]:
            function()
            return None, []

        self.each_numbers("together", run)

    def _attempt(self, function: Callable[[], T]) -> tuple[T | None, LockstepError | None]:
        result = None
        failure = None
        try:
            result = function()
        except LocalError:
            raise
        except LockstepError as error:
            failure = type(error)(str(error))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            failure = OutOfMemory(f"Process {self.rank} ran out of memory on {self.device.type}.")
            if self.shard:  # the others wait inside FSDP, where no message reaches them
                raise LocalError(f"{failure} Resume with a smaller --micro-batch-size.") from None
        return result, failure

    def _exchange(self, result: Any, failure: LockstepError | None) -> list[Any]:
        message = result, failure, self._received[0] if self._received else 0, self.wants_pause
        messages = self._gather(message) if self.count > 1 else [message]
        self.beat()
        results, failures, signals, pauses = zip(*messages, strict=True)
        self.signal = max(signals)
        self.out_of_time = any(pauses)
        for failure in failures:
            if failure:
                raise failure
        return list(results)

    def beat(self) -> None:
        """Tell the watchdog that this process makes progress."""
        self.watchdog.beats += 1

    def configure(self, config: Config) -> None:
        """Apply the settings that concern a whole process. A resume learns some of them late."""
        self.watchdog.timeout_seconds = config.timeout_seconds
        choose_kernels(self.device, config.exact, config.deterministic)
        self._keeps_threads = config.exact or threads_were_chosen()

    def on_main(self, function: Callable[[], T]) -> T:
        """Run `function` in the main process while the others wait, and give all its result."""
        box: list[Any] = []
        self.each(lambda: box.append(function() if self.is_main else None))
        if self.count > 1:
            with self.talking():
                distributed.broadcast_object_list(box, 0, self._messages())
        return box[0]

    def on_main_with_all_cores(self, function: Callable[[], T]) -> T:
        """Like `on_main`, for long work, which also gets the cores of the waiting processes."""
        if self._keeps_threads or not self.is_main or self.count == 1:
            return self.on_main(function)
        threads = torch.get_num_threads()
        torch.set_num_threads(usable_cores())
        try:
            return self.on_main(function)
        finally:
            torch.set_num_threads(threads)

    def main_first(self, function: Callable[[], T]) -> T:
        """Run `function` in the main process, then in the others, which find its caches filled."""
        box: list[T] = []
        self.each(lambda: box.append(function()) if self.is_main else None)
        self.each(lambda: None if self.is_main else box.append(function()))
        return box[0]

    def all_at_once(self, function: Callable[[], T]) -> T:
        """Run `function` in every process, and return this one's result. A failure is shared."""
        box: list[T] = []
        self.each(lambda: box.append(function()))
        return box[0]

    def sum(self, tensor: Tensor, in_place: bool = False) -> Tensor:
        """Return the sum of this tensor over all processes."""
        tensor = tensor if in_place else tensor.clone()
        if self.count > 1:
            with self.talking():
                distributed.all_reduce(tensor)
        return tensor

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Join every process's tensor, all of one shape, along the first axis."""
        with self.talking():
            return self.accelerator.gather(tensor)

    def gather_into(self, everyone: Tensor, tensor: Tensor) -> None:
        """Fill a row of `everyone` with each process's tensor. It needs no other memory."""
        # torch 2.13 renamed it, and warns of the old name.
        gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
        with self.talking():
            gather(everyone.view(-1), tensor.view(-1))

    def _gather(self, message: Any) -> list[Any]:
        messages = [None] * self.count
        with self.talking():
            distributed.all_gather_object(messages, message, self._messages())
        return messages

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Wrap a wait for the other processes, so that a lost or hung one gets the blame."""
        try:
            with self.watchdog.during("waiting"), phase("sync"):
                yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise LocalError(
                f"Process {self.rank} lost contact with the others; the launcher names the one "
                f"that ended. The same command resumes from the last checkpoint.\n  ({error})"
            ) from None

    @contextmanager
    def stopping_gently(self) -> Iterator[None]:
        """Make a stop signal only show in `signal`, so that all processes can save at one step."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {
            number: signal.signal(number, self._on_signal)
            for number in STOP_SIGNALS
            if in_main_thread and not _is_under_nohup(number)
        }
        self._stops_gently = True
        try:
            yield
        finally:
            self._stops_gently = False
            for number, handler in before.items():
                # After a stop, the launcher's own signal must not cut the exit short.
                signal.signal(number, signal.SIG_IGN if self._is_echo(number) else handler)

    def was_signalled(self) -> bool:
        """Whether this process has had a stop signal, of which the others may not know yet."""
        return bool(self._received)

    def _is_echo(self, number: int) -> bool:
        return bool(self.signal) and signal.Signals(number).name in ("SIGTERM", "SIGHUP")

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # It writes past Python's buffers, which the interrupted code may be holding. The launcher
        # of one process follows a Ctrl-C with a SIGTERM; that of several turns a second into one.
        impatient = number == signal.SIGINT or (number == signal.SIGTERM and self.count > 1)
        if impatient and signal.SIGINT in self._received:
            with suppress(OSError):
                if sys.stdout.isatty():
                    os.write(2, b"\x1b[?25h\n")  # the bar had hidden the cursor
            exit_now(128 + signal.SIGINT)
        if number == signal.SIGINT and self.is_main:
            with suppress(OSError):
                os.write(2, b"\nStopping after this step. Ctrl-C again stops without saving.\n")
        self._received.append(number)

    def _on_orphaned(self) -> bool:
        self._received.append(signal.SIGTERM)
        return self._stops_gently


def _is_under_nohup(number: int) -> bool:
    return signal.Signals(number).name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
