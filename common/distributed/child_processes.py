"""Starting a run's loader workers and actors, by fork or by spawn."""

import ctypes
import importlib.util
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.sharedctypes import RawArray
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import psutil
import torch
from torch import Tensor, nn

from common.core.errors import UserError, first_line
from common.distributed.processes import STOP_SIGNALS

# Handing work to helper processes that are spawned, as on Windows and macOS, and not forked.

T = TypeVar("T")

RECIPE_PREFIX = "_recipe_"
"""The module of a recipe that was loaded by its path has a name that begins so."""


class NotPicklable(UserError):
    """Work cannot be sent to a spawned process."""


def forks() -> bool:
    """Whether helpers are forked. Only on Linux is that safe, and a program may ask for spawn."""
    can_fork = sys.platform == "linux" and "fork" in multiprocessing.get_all_start_methods()
    is_refused = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return can_fork and hasattr(os, "fork") and not is_refused


def spawnable_bytes(count: int) -> np.ndarray:
    """Allocate memory that stays shared when an array on it goes through `for_helper`."""
    memory: Any = RawArray(ctypes.c_uint8, count)
    return np.frombuffer(memory, np.uint8)


def for_helper(value: T, flag: str, model: nn.Module | None = None) -> T:
    """Return what becomes `value`, closures and all, as an argument of a new helper process.

    A helper does not run the `model`, which arrives without weights and pretrained networks.
    """
    if forks():
        return value
    file = io.BytesIO()
    pickler = _Pickler(
        file, set(map(id, (*model.modules(), *model.parameters()))) if model is not None else ()
    )
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise NotPicklable(
            f"{flag} needs a task that can be pickled on this system: {first_line(error)}. Open "
            f"files and connections inside the functions that use them, or give {flag} 0."
        ) from None
    recipes = {n: m.__file__ for n, m in list(sys.modules.items()) if n.startswith(RECIPE_PREFIX)}
    parcel: Any = _Parcel(file.getvalue(), pickler.memories, recipes, torch.get_default_dtype())
    return parcel


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, unneeded: Collection[int]) -> None:
        super().__init__(file)
        self.unneeded = unneeded
        self.memories: list[ctypes.Array[ctypes.c_uint8]] = []

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        """Refer to an array on shared memory by its place there."""
        base: Any = value
        while isinstance(base, np.ndarray | memoryview):
            base = base.base if isinstance(base, np.ndarray) else base.obj
        if not (isinstance(value, np.ndarray) and isinstance(base, ctypes.Array)):
            return None
        self.memories.append(base)
        offset = value.ctypes.data - ctypes.addressof(base)
        return len(self.memories) - 1, value.shape, value.dtype.str, offset, value.strides

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, nn.Parameter) and id(value) in self.unneeded:
            return nn.Parameter, (torch.empty_like(value, device="meta"), False)
        if id(value) in self.unneeded and hasattr(value, "save_pretrained"):
            return nn.Identity, ()
        if isinstance(value, Tensor) and not (value.is_cpu or value.is_meta):
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return super().reducer_override(value)


class _Parcel:
    """Unpickles as its content, in a process that has been made ready for that."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self.parts


def _unpack(
    content: bytes, memories: list[Any], recipes: dict[str, str], dtype: torch.dtype
) -> Any:
    torch.set_default_dtype(dtype)
    for name, file in recipes.items():
        spec = importlib.util.spec_from_file_location(name, file)
        if name not in sys.modules and name.encode() in content and spec and spec.loader:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> np.ndarray:
            number, shape, kind, offset, strides = place
            return np.ndarray(shape, kind, memories[number], offset, strides)

    return Unpickler(io.BytesIO(content)).load()


# Starting the helper processes of a run, loader workers and actors, so that none outlives it.

PR_SET_PDEATHSIG = 1


def helper_context() -> Any:
    """Return multiprocessing's context for helpers. Send their arguments through `for_helper`."""
    return multiprocessing.get_context("fork" if forks() else "spawn")


def fork_context(flag: str) -> Any:
    """Return the context that forks, for work that cannot be pickled."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise UserError(f"{flag} needs a system that can fork processes. Use {flag} 0.")
    return multiprocessing.get_context("fork")


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block stop signals for children started inside, so that the step can end after one."""
    if not hasattr(signal, "pthread_sigmask"):  # then `become_helper` ignores them, a little later
        yield
        return
    if not forks():
        resource_tracker.ensure_running()  # whose start would unblock them
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def become_helper(parent: int, *_: object) -> None:
    """Leave it to the parent to stop, and never outlive it."""
    if not hasattr(signal, "pthread_sigmask"):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)


def exit_with_parent(parent: int) -> None:
    """End this process soon after its parent, even in the middle of work that hangs."""

    def follow() -> None:
        while psutil.pid_exists(parent) and (os.name == "nt" or os.getppid() == parent):
            time.sleep(0.25)
        os._exit(1)

    if sys.platform == "linux":  # this reaches a process whose threads cannot run, too
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=follow, daemon=True).start()


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute as a helper process does: torch rounds differently with more threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
