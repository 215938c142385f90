"""What a predictor hands to `lockstep export`: graphs, and what `predict.py` needs beside them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn


@dataclass(frozen=True)
class Graph:
    """A module that becomes NAME.onnx."""

    name: str
    module: nn.Module
    free_axes: Mapping[str, Mapping[int, str]]
    """Each input's name -> the axes that may have any size, with their names."""
    output: str
    samples: Sequence[Sequence[Tensor]]
    """Inputs of several sizes. The first is traced, and all are checked."""
    expected: Callable[..., np.ndarray] | None = None
    """What the predictor makes of a sample, where it does not simply call `module`."""
    is_traced: bool = False
    """Record one run, where torch.export would reason about the sizes for many minutes."""
    further_outputs: Sequence[str] = ()
    """Their names, where the module returns a tuple. Only the first output is checked."""


@dataclass(frozen=True)
class Portable:
    graphs: Sequence[Graph]
    reader: str
    describer: str
    """The functions of `templates/predict.py` that read a file, and that put a result in words."""
    about: Mapping[str, Any]
    """JSON values for those two."""
    score: Callable[[ModuleType, str], Mapping[str, float]]
    """(the written script, labelled data) -> the model's own metrics."""
    precise: Sequence[Tensor] = ()
    """Weights that are too sensitive to be quantised."""
