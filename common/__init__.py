"""What Lockstep's recipes share. A recipe needs the names below and little else.

They are imported on first use, so that the `lockstep` command starts without loading torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from common.batches import Examples
    from common.cli import Recipe
    from common.config import Config
    from common.errors import UserError
    from common.evaluation import Evaluator, Report
    from common.export import Exported
    from common.loop import fit
    from common.notebook import load_model
    from common.task import Task

__all__ = [
    "Config",
    "Evaluator",
    "Examples",
    "Exported",
    "Recipe",
    "Report",
    "Task",
    "UserError",
    "fit",
    "load_model",
]

_HOMES = {
    "Config": "config",
    "Evaluator": "evaluation",
    "Examples": "batches",
    "Exported": "export",
    "Recipe": "cli",
    "Report": "evaluation",
    "Task": "task",
    "UserError": "errors",
    "fit": "loop",
    "load_model": "notebook",
}

# `datasets` reads this when it is imported. Without it, loading a local file calls the Hub.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'common' has no attribute {name!r}")
    return getattr(import_module(f"common.{_HOMES[name]}"), name)
