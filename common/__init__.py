"""What Lockstep's recipes share. A recipe needs the names below and little else.

They are imported on first use, so that the `lockstep` command starts without loading torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from common import _moved

if TYPE_CHECKING:
    from common.audio.folder import load_sound_folder
    from common.commands.recipe import Recipe
    from common.core.batches import Examples
    from common.core.config import Config, Schedule
    from common.core.errors import UserError
    from common.core.evaluation import Evaluator, Report
    from common.data.text_examples import load_texts
    from common.data.torch_datasets import DatasetLoader
    from common.inference import load_model, load_predictor
    from common.methods.retrieval.index import load_index
    from common.run.export import Exported
    from common.training.dataset_task import dataset_task
    from common.training.fit import fit
    from common.training.task import (
        Evaluation,
        Export,
        Objective,
        Task,
        TrainingData,
        Turn,
        Weights,
    )
    from common.vision.folder import load_image_folder

__all__ = [
    "Config",
    "DatasetLoader",
    "Evaluation",
    "Evaluator",
    "Examples",
    "Export",
    "Exported",
    "Objective",
    "Recipe",
    "Report",
    "Schedule",
    "Task",
    "TrainingData",
    "Turn",
    "UserError",
    "Weights",
    "dataset_task",
    "fit",
    "load_image_folder",
    "load_index",
    "load_model",
    "load_predictor",
    "load_sound_folder",
    "load_texts",
]

_HOMES = {
    "Config": "core.config",
    "Evaluator": "core.evaluation",
    "Examples": "core.batches",
    "Exported": "run.export",
    "Recipe": "commands.recipe",
    "Report": "core.evaluation",
    "Task": "training.task",
    "TrainingData": "training.task",
    "Evaluation": "training.task",
    "Export": "training.task",
    "Objective": "training.task",
    "Weights": "training.task",
    "UserError": "core.errors",
    "fit": "training.fit",
    "load_model": "inference",
    "load_predictor": "inference",
    "load_index": "methods.retrieval.index",
    "Schedule": "core.config",
    "Turn": "training.task",
    "DatasetLoader": "data.torch_datasets",
    "dataset_task": "training.dataset_task",
    "load_image_folder": "vision.folder",
    "load_sound_folder": "audio.folder",
    "load_texts": "data.text_examples",
}

# `datasets` reads this when it is imported. Without it, loading a local file calls the Hub.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# On CUDA, transformers would fetch kernels from the Hub, and swap them in at the first `.eval()`.
os.environ.setdefault("USE_HUB_KERNELS", "0")

_moved.install()


def __getattr__(name: str) -> Any:
    if _moved.is_earlier_path(f"common.{name}"):
        return import_module(f"common.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'common' has no attribute {name!r}")
    return getattr(import_module(f"common.{_HOMES[name]}"), name)
