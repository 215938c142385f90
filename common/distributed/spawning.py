"""Handing work to helper processes that are spawned, as on Windows and macOS, and not forked."""

import ctypes
import importlib.util
import io
import multiprocessing
import os
import pickle
import sys
from collections.abc import Collection
from multiprocessing.sharedctypes import RawArray
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from common.core.errors import UserError, first_line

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
        owner: Any = value
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if not (isinstance(value, np.ndarray) and isinstance(owner, ctypes.Array)):
            return None
        self.memories.append(owner)
        offset = value.ctypes.data - ctypes.addressof(owner)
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
