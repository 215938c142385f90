"""A network of the user's own in use: on tensors as its training gave them, or on files."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.core.devices import device_of, use_mixed_precision
from common.core.errors import LockstepError, UserError, WrongInput, first_line
from common.models.exported import Exported
from common.models.portable import Graph, Portable, Script
from common.models.prediction import as_list, content_of, name_of, silently

Read = Callable[[io.BytesIO, Exported[Any]], Any]
"""(file, the trained run) -> one example's tensor, or a tuple of them, without the batch's axis."""
Describe = Callable[[Any, Any, Exported[Any]], Mapping[str, Any]]
"""(the network's output for it, that example, the trained run) -> named values and samples."""

USAGE = """It runs the network on the arrays of a file, whose first axis counts the examples, and
prints one JSON object for each. about.json has each array's name, shape and type.

```sh
pip install -r requirements.txt
python predict.py FILE.npz
```
"""


def describe_inputs(arguments: Sequence[Any], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Describe a call of a network as JSON values: its tensors' shapes, and never their values."""
    named = [(f"input_{i}" if i else "input", False, value) for i, value in enumerate(arguments)]
    named += [(name, True, value) for name, value in options.items() if name != "labels"]
    inputs = []
    for name, is_keyword, value in named:
        entry: dict[str, Any] = {"name": name, "is_keyword": is_keyword}
        if not isinstance(value, Tensor):
            entry["constant"] = json.loads(json.dumps(value))
        elif not value.ndim:
            raise TypeError(f"{name} has no row for each example")
        else:
            entry |= {"shape": list(value.shape[1:]), "dtype": str(value.dtype).partition(".")[2]}
            if not value.is_floating_point():
                entry["largest"] = int(value.max())
        inputs.append(entry)
    return inputs


class OnTensors(nn.Module):
    """Calls a network as its training did, with the tensors alone and in their order."""

    def __init__(self, saved: Exported[Any]) -> None:
        super().__init__()
        self.model = saved.model
        self.inputs = saved.about.get("inputs") or []
        self.tensor_inputs = [entry for entry in self.inputs if "shape" in entry]

    def call(self, *tensors: Tensor) -> Any:
        """Return the network's output, in whatever form it has."""
        if len(tensors) != len(self.tensor_inputs):  # as a reader of the user's may know better
            return self.model(*tensors)
        in_turn = iter(tensors)
        values = [(e, next(in_turn) if "shape" in e else e["constant"]) for e in self.inputs]
        options = {entry["name"]: value for entry, value in values if entry["is_keyword"]}
        return self.model(*(value for e, value in values if not e["is_keyword"]), **options)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(named_tensors(self.call(*tensors)).values())

    def check_is_described(self) -> None:
        """Refuse a run that has no record of its network's inputs."""
        if not self.tensor_inputs:
            raise UserError(
                "This run does not say what its network takes. A new run records that, if its "
                "`forward` calls the model with tensors that have a row for each example."
            )

    def generated(self, count: int) -> list[Tensor]:
        """Return random inputs for so many examples."""
        generator = torch.Generator().manual_seed(count)
        tensors = []
        for entry in self.tensor_inputs:
            values = torch.rand(count, *entry["shape"], generator=generator)
            if "largest" in entry:  # a mask is full, and other whole numbers are in their range
                values = (values * entry["largest"]).ceil()
            tensors.append(values.to(getattr(torch, entry["dtype"])))
        return tensors


def named_tensors(output: Any) -> dict[str, Tensor]:
    """Return the tensors of a network's output: one, a tuple, or a mapping."""
    if isinstance(output, Tensor):
        return {"output": output}
    if not isinstance(output, Mapping):
        output = {f"output_{number}": value for number, value in enumerate(output)}
    return {name: value for name, value in output.items() if isinstance(value, Tensor)}


def portable_network(saved: Exported[Any], _: object) -> Portable:
    """Describe the bare network for `lockstep export`."""
    network = OnTensors(saved)
    network.check_is_described()
    samples = [network.generated(count) for count in (2, 1, 3)]
    with torch.no_grad():
        first, *further = named_tensors(network.call(*samples[0]))
    free_axes = {entry["name"]: {0: "batch"} for entry in network.tensor_inputs}
    graph = Graph("model", network, free_axes, first, samples, further_outputs=further)

    def score(script: ModuleType, data: str) -> Mapping[str, float]:
        raise UserError("--data needs a recipe that knows its metrics. Leave it out.")

    about = {"inputs": network.tensor_inputs, "assets": dict(saved.assets)}
    return Portable([graph], Script("network.py", (), USAGE), about, score)


class FilePredictor:
    """Runs a network on files. By default they are .npy or .npz, with one example's arrays."""

    def __init__(
        self, saved: Exported[Any], read: Read | None = None, describe: Describe | None = None
    ) -> None:
        self.saved = saved
        self.network = OnTensors(saved)
        use_mixed_precision(saved.model)
        self.reads_arrays = read is None
        self._read = read or self._read_arrays
        self._describe = describe or _as_lists
        if read is None:
            self.network.check_is_described()

    def predict(self, inputs: Any) -> list[dict[str, Any]]:
        """Return the named results of each input: a path, bytes or an open file."""
        results = []
        for number, source in enumerate(as_list(inputs, lambda value: hasattr(value, "read"))):
            if (content := content_of(source)) is None:
                raise WrongInput(f"{name_of(source, number)} is no path, no bytes and no file.")
            results.append(self.answer(self.read(content, name_of(source, number))))
        return results

    def read(self, content: bytes, name: str) -> Any:
        """Return a file's example, or raise an error that names the file."""
        try:
            return self._read(io.BytesIO(content), self.saved)
        except Exception as error:  # the user's reader may raise anything
            reason = first_line(error).partition(" <_io.")[0]  # which is how Python names bytes
            raise WrongInput(f"{name} cannot be read: {reason}.") from None

    def answer(self, example: Any) -> dict[str, Any]:
        """Run the network on one example, and describe its output."""
        device = device_of(self.network)
        tensors = example if isinstance(example, tuple | list) else [example]
        with silently():
            try:
                output = self.network.call(*(torch.as_tensor(t)[None].to(device) for t in tensors))
            except (RuntimeError, ValueError, IndexError) as error:
                raise WrongInput(f"The network does not take this: {first_line(error)}.") from None
            rows = {name: tensor[0].cpu() for name, tensor in named_tensors(output).items()}
            if not all(row.isfinite().all() for row in rows.values()):
                raise LockstepError("The network's output is not finite.")
            row = rows["output"] if isinstance(output, Tensor) else rows
            return dict(self._describe(row, example, self.saved))

    @property
    def arrays_in_words(self) -> str:
        """Name the arrays of one example, with their shapes."""
        return ", ".join(f"{e['name']} {tuple(e['shape'])}" for e in self.network.tensor_inputs)

    def _read_arrays(self, file: io.BytesIO, _: object) -> list[Tensor]:
        expected = ValueError(f"expected a .npy or .npz with the arrays {self.arrays_in_words}")
        inputs = self.network.tensor_inputs
        try:
            stored = np.load(file)
            arrays = (
                [stored] if isinstance(stored, np.ndarray) else [stored[e["name"]] for e in inputs]
            )
        except (ValueError, KeyError, EOFError):
            raise expected from None
        if [array.ndim for array in arrays] != [len(entry["shape"]) for entry in inputs]:
            raise expected
        types = (getattr(torch, entry["dtype"]) for entry in inputs)
        return [torch.tensor(array).to(dtype) for array, dtype in zip(arrays, types, strict=True)]


def _as_lists(output: Any, *_: object) -> dict[str, Any]:
    return {name: tensor.tolist() for name, tensor in named_tensors(output).items()}


def file_predictor(
    read: Read, describe: Describe | None = None
) -> Callable[[Exported[Any]], FilePredictor]:
    """Return a `Recipe`'s predictor, which also gives it the page of `lockstep serve`."""
    return partial(FilePredictor, read=read, describe=describe)
