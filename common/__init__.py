"""What Lockstep's recipes share. A recipe needs the names below and little else.

They are imported on first use, so that the `lockstep` command starts without loading torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from common.api import load_model, load_predictor
    from common.cli.recipe import Recipe
    from common.core.batches import Examples, TensorDict
    from common.core.console import notice
    from common.core.errors import UserError
    from common.core.evaluation import Evaluator, Report
    from common.core.headline import Headline
    from common.core.outputs import Outputs
    from common.core.samples import Picture, Sound, Table
    from common.data.numbers import load_table, table_fingerprint
    from common.data.reading import Reading
    from common.data.splits import hold_out
    from common.data.texts import load_texts
    from common.data.torch_datasets import DatasetLoader
    from common.embedding.index import load_index
    from common.folders import load_image_folder, load_sound_folder, read_image
    from common.models.exported import Exported
    from common.models.own_network import file_predictor
    from common.settings.config import Choice, Config
    from common.settings.defaults import ByEffort, FromData, GrowingBatch, Length
    from common.settings.sections import ADJUSTABLE, IN_STEPS, INHERITED, Schedule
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
        is_matrix,
    )

__all__ = [
    "ADJUSTABLE",
    "INHERITED",
    "IN_STEPS",
    "ByEffort",
    "Choice",
    "Config",
    "DatasetLoader",
    "Evaluation",
    "Evaluator",
    "Examples",
    "Export",
    "Exported",
    "FromData",
    "GrowingBatch",
    "Headline",
    "Length",
    "Objective",
    "Outputs",
    "Picture",
    "Reading",
    "Recipe",
    "Report",
    "Schedule",
    "Sound",
    "Table",
    "Task",
    "TensorDict",
    "TrainingData",
    "Turn",
    "UserError",
    "Weights",
    "dataset_task",
    "file_predictor",
    "fit",
    "hold_out",
    "is_matrix",
    "load_image_folder",
    "load_index",
    "load_model",
    "load_predictor",
    "load_sound_folder",
    "load_table",
    "load_texts",
    "notice",
    "read_image",
    "table_fingerprint",
]

_HOMES = {
    "load_model": "api",
    "load_predictor": "api",
    "load_sound_folder": "folders",
    "Recipe": "cli.recipe",
    "Examples": "core.batches",
    "TensorDict": "core.batches",
    "Picture": "core.samples",
    "Sound": "core.samples",
    "Table": "core.samples",
    "Headline": "core.headline",
    "file_predictor": "models.own_network",
    "read_image": "folders",
    "notice": "core.console",
    "UserError": "core.errors",
    "Evaluator": "core.evaluation",
    "Report": "core.evaluation",
    "Outputs": "core.outputs",
    "load_texts": "data.texts",
    "DatasetLoader": "data.torch_datasets",
    "load_table": "data.numbers",
    "table_fingerprint": "data.numbers",
    "Reading": "data.reading",
    "hold_out": "data.splits",
    "load_index": "embedding.index",
    "Exported": "models.exported",
    "Config": "settings.config",
    "Choice": "settings.config",
    "ByEffort": "settings.defaults",
    "FromData": "settings.defaults",
    "GrowingBatch": "settings.defaults",
    "Length": "settings.defaults",
    "Schedule": "settings.sections",
    "ADJUSTABLE": "settings.sections",
    "INHERITED": "settings.sections",
    "IN_STEPS": "settings.sections",
    "dataset_task": "training.dataset_task",
    "fit": "training.fit",
    "is_matrix": "training.task",
    "Task": "training.task",
    "TrainingData": "training.task",
    "Evaluation": "training.task",
    "Export": "training.task",
    "Objective": "training.task",
    "Weights": "training.task",
    "Turn": "training.task",
    "load_image_folder": "folders",
}

# `datasets` reads this when it is imported. Without it, loading a local file calls the Hub.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# On CUDA, transformers would fetch kernels from the Hub, and swap them in at the first `.eval()`.
os.environ.setdefault("USE_HUB_KERNELS", "0")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'common' has no attribute {name!r}")
    return getattr(import_module(f"common.{_HOMES[name]}"), name)
