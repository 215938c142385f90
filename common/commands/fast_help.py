"""`--help` and a mistyped flag, answered in less time than importing torch takes.

A recipe's flags follow from its settings and its commands' signatures, and from nothing that the
heavy libraries compute. So a child process reads the recipe with stand-ins for those. Whatever else
happens in the child, the command then runs as usual.
"""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HEAVY = (
    *("torch", "accelerate", "safetensors", "datasets", "pyarrow", "huggingface_hub"),
    *("numpy", "scipy", "sklearn", "matplotlib", "soundfile", "soxr"),
)
NOT_ANSWERED = 100


def answer_without_torch(check_flags: Callable[[], None]) -> None:
    """Run `check_flags` in a child process, and exit with its status if it exits."""
    if not hasattr(os, "fork"):
        return
    if child := os.fork():
        if 0 <= (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < NOT_ANSWERED:
            sys.exit(status)
        return
    status = NOT_ANSWERED
    try:
        sys.meta_path.insert(0, _StandIns())
        check_flags()
    except SystemExit as answer:
        sys.stdout.flush()
        status = answer.code if isinstance(answer.code, int) else NOT_ANSWERED
    finally:
        os._exit(status)


class _Anything(ModuleType):
    """A stand-in that serves as a module, a base class, a decorator, a type and a constant."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type("Base", (), {}),)

    def _itself(self, *_: object, **__: object) -> Any:
        return self

    def __len__(self) -> int:
        return 1

    __call__ = __getitem__ = __or__ = __ror__ = _itself
    __iter__ = None  # or `__getitem__` would make it endless


class _StandIns:
    """A finder and a loader, in the sense of importlib."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.split(".")[0] in HEAVY else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Anything(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: a stand-in has no code."""
