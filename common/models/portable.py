"""What a predictor hands to `lockstep export`: graphs, and what `predict.py` needs beside them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

SOUND_PACKAGES = ("soundfile>=0.13", "soxr>=0.5")
PACKAGES = {
    "read_image": ("imagecodecs>=2026.3.6", "pillow>=11.1", "pi-heif>=1.4", "tifffile>=2026.3.3"),
    "read_sound": SOUND_PACKAGES,
    "read_series": (
        "charset-normalizer>=3.4",
        "openpyxl>=3.1",
        "pandas>=2.2.2",
        "praatio>=6.2.2",
        "pyarrow>=21.0",
    ),
}
PRINTING_USAGE = """It prints one JSON object for each example.

```sh
pip install -r requirements.txt
python predict.py FILE...
```
"""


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

    @property
    def smallest_sample(self) -> Sequence[Tensor]:
        return min(self.samples, key=lambda tensors: len(tensors[0]))


@dataclass(frozen=True)
class Script:
    """What becomes predict.py."""

    template: str
    """A file in `templates/`."""
    packages: Sequence[str]
    """What it needs beside numpy and ONNX Runtime."""
    usage: str
    """For the card."""
    main_arguments: str = ""
    """The template's functions that its `main` is called with. Unused ones are left out."""


def printing_script(reader: str, describer: str, *packages: str) -> Script:
    """Choose the functions of `templates/predict.py` that read a file and describe a result."""
    needs = (*PACKAGES[reader], *packages)
    return Script("predict.py", needs, PRINTING_USAGE, f"{reader}, {describer}")


@dataclass(frozen=True)
class Portable:
    """All that `lockstep export` needs of a model."""

    graphs: Sequence[Graph]
    script: Script
    about: Mapping[str, Any]
    """JSON values for the script."""
    score: Callable[[ModuleType, str], Mapping[str, float]]
    """(the written script, labelled data) -> the model's own metrics."""
    precise: Sequence[Tensor] = ()
    """Weights that are too sensitive to be quantised."""
