"""`Exported`: a trained model, opened for use."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Generic, TypeVar

import safetensors.torch
from torch import Tensor, nn

from common.core.devices import default_device
from common.core.errors import UserError, first_few
from common.core.evaluation import Evaluator
from common.core.storage import read_json
from common.settings.config import Config

# The format of the run folders and models that this release writes.

FORMAT = 3


def read_known_format(file: Path, run: Path | str) -> dict[str, Any]:
    """Return a run.json or model.json of this format or an earlier one. Messages name `run`."""
    record = read_json(file)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{run} holds something other than a Lockstep run. Choose another folder.")
    if record["format"] > FORMAT:
        raise UserError(
            f"{run} has format {record['format']}, newer than this Lockstep reads. Upgrade it."
        )
    return record


# `Exported`: a trained model, opened for use.

C = TypeVar("C", bound=Config, covariant=True)
M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Exported(Generic[C]):
    """A `model/` folder, opened: the run's settings, its assets, and where its weights lie."""

    config: C
    assets: Mapping[str, Any]
    folder: Path
    restore: Callable[["Exported[Any]"], nn.Module]
    newer: Mapping[str, Tensor] = field(default_factory=dict)
    """A checkpoint's weights, which take the place of those in the folder."""
    about: Mapping[str, Any] = field(default_factory=dict)
    """The content of model.json, with the step of these weights."""
    remark: str = ""
    """What a user should know of these weights, such as that their run is unfinished."""
    _parts: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def model(self) -> Any:
        """The trained network, as the recipe's `restore` makes it."""
        return self.restore(self)

    def once(self, make: Callable[["Exported[Any]"], T]) -> T:
        """Return `make(self)`, for a part that both the network and its predictor need."""
        if make not in self._parts:
            self._parts[make] = make(self)
        return self._parts[make]

    @property
    def weights(self) -> dict[str, Tensor]:
        return read_weights(self.folder / WEIGHTS) | dict(self.newer)

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(default_device(), self.config.seed)

    @cached_property
    def digest(self) -> str:
        """Tells these weights from any others."""
        if self.newer:
            return sha256(safetensors.torch.save(self.weights)).hexdigest()[:16]
        with (self.folder / WEIGHTS).open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:16]

    def load_into(self, model: M, prefix: str = "") -> M:
        """Load the weights into `model`, and return it in eval mode on the best device.

        `prefix` is what their names began with, where `model` was a part of a larger one.
        """
        weights = self.weights
        refuse_nan(weights, self.folder / WEIGHTS)
        try:
            renamed = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
            model.load_state_dict(with_todays_names(renamed, model))
        except RuntimeError as error:
            raise UserError(
                f"{self.folder / WEIGHTS} does not fit the config.yaml beside it, or the script's "
                f"network has changed since. Restore them. ({first_misfit(error)})"
            ) from None
        return model.requires_grad_(False).eval().to(default_device())


def read_weights(file: Path) -> dict[str, Tensor]:
    """Read a safetensors file, or raise an error that names it."""
    try:
        return safetensors.torch.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} is not a whole safetensors file: {error}.") from None


def refuse_nan(weights: Mapping[str, Tensor], file: Path) -> None:
    """Refuse weights that hold NaN."""
    if broken := [name for name, tensor in weights.items() if tensor.isnan().any()]:
        raise UserError(
            f"{file} holds values that are not numbers, in {first_few(broken, 2)}. Delete model/, "
            "and the run's own command exports it again."
        )


def with_todays_names(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Follow transformers, which renamed the attention weights of DINOv2 and its kin in 5.18."""
    wanted = model.state_dict().keys()

    def renamed(name: str) -> str:
        new = re.sub(r"attention\.attention\.([qkv])[a-z]+\.", r"attention.\1_proj.", name)
        new = new.replace("attention.output.dense.", "attention.o_proj.")
        return new if new in wanted and name not in wanted else name

    return {renamed(name): tensor for name, tensor in weights.items()}


def first_misfit(error: RuntimeError) -> str:
    """Return the first tensor that `load_state_dict` complains of."""
    return "".join(str(error).splitlines()[1:2]).strip()[:200]
