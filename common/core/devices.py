"""Working on a device: getting a micro-batch there without waiting, within its memory."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from common.core.accelerate_config import asked_gpu, asked_precision, asks_for_cpu

# Getting a micro-batch to its device, and working there, without making the host wait.


def default_device() -> torch.device:
    """Return the accelerator, or the CPU if there is none or Accelerate's config asks for it."""
    found = torch.accelerator.current_accelerator(check_available=True)
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if found is None or asks_for_cpu() or (several and found.type == "mps"):
        return torch.device("cpu")
    number = asked_gpu()
    return found if number is None else torch.device(found.type, number)


def device_of(model: nn.Module) -> torch.device:
    """Return the device that a model's weights are on."""
    return next(iter(model.state_dict().values())).device


def solving_device(device: torch.device) -> torch.device:
    """Return where to solve a closed form, which needs float64: on CUDA, or else on the CPU."""
    return device if device.type == "cuda" else torch.device("cpu")


def batch_factor(device: torch.device) -> int:
    """Return how many times a CPU's batch to evaluate at once. What does not fit is halved."""
    return {"cpu": 1, "cuda": 32}.get(device.type, 4)


def mixed_precision(device: torch.device) -> torch.dtype | None:
    """Return the type that the accelerate config has autocast compute in on this device, if any."""
    asked = asked_precision()
    if asked == "fp16" and device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if asked == "bf16" else None


def use_mixed_precision(model: nn.Module, method: str = "forward") -> None:
    """Have a trained model's method compute in the config's precision, as in its validation."""
    from accelerate.utils import convert_outputs_to_fp32

    device = device_of(model)
    if (dtype := mixed_precision(device)) and method not in vars(model):
        unwrapped = getattr(model, method)

        def call(*arguments: Any, **options: Any) -> Any:
            with torch.autocast(device.type, dtype):
                return unwrapped(*arguments, **options)

        setattr(model, method, convert_outputs_to_fp32(call))


def has_fast_bf16() -> bool:
    """Whether the CPU has instructions for bf16, in which it encodes about twice as fast."""
    described: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(described.get(name) for name in ("avx512_bf16", "amx_bf16"))


def bf16_advice(device: torch.device) -> str:
    """Name the setting that would make this device faster, if it is not in use."""
    if device.type != "cpu" or mixed_precision(device) or not has_fast_bf16():
        return ""
    return "This CPU is about twice as fast with `mixed_precision: bf16` in the accelerate config."


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and TF32, which has no more digits than fp16 and ignores autocast."""
    before = "highest"
    if device.type == "cuda" and not is_captured():
        before = torch.get_float32_matmul_precision()
    if before != "highest":
        torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if before != "highest":
            torch.set_float32_matmul_precision(before)


def rounding(device: torch.device) -> list[object]:
    """Name the choices of kernel that change a result's last bits, for a cache's key."""
    choices: list[object] = [device.type, mixed_precision(device), torch.get_default_dtype()]
    if torch.are_deterministic_algorithms_enabled():
        choices.append(torch.get_num_threads())
    if device.type == "cuda":
        cuda = torch.backends.cuda
        choices += [torch.get_float32_matmul_precision(), os.environ.get("NVIDIA_TF32_OVERRIDE")]
        choices += [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()]
        choices += [cuda.cudnn_sdp_enabled(), torch.backends.cudnn.deterministic]
    return choices


class InterpolatingOnCpu(TorchFunctionMode):
    """Has the CPU do any `F.interpolate`, whose backward pass sums in any order on CUDA."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is not F.interpolate:
            return function(*arguments, **options or {})
        values, *rest = arguments
        return function(values.cpu(), *rest, **options or {}).to(values.device)


def is_captured() -> bool:
    """Whether the code is being made into a graph, which must then hold for any input."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether code may branch on its values. That stalls a GPU, and splits a compiled graph."""
    return tensor.device.type == "cpu" and not is_captured()


def convolves_faster_than_it_multiplies() -> bool:
    """Whether the CPU is AMD's, where torch's matrix products (MKL) run at half speed."""
    described: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in described.get("cpu_name", "")


@dataclass(frozen=True)
class Deferred:
    """Stands in a micro-batch for `function(*tensors)`, which is computed on the device."""

    function: Callable[..., Tensor]
    tensors: Sequence[Tensor]

    def pin_memory(self) -> "Deferred":
        return Deferred(self.function, [tensor.pin_memory() for tensor in self.tensors])

    def to(self, device: torch.device, non_blocking: bool = False) -> Tensor:
        """Move the ingredients to the device, and make the tensor there."""
        return self.function(*(t.to(device, non_blocking=non_blocking) for t in self.tensors))


class DeviceTransfer:
    """Moves micro-batches to the device: on CUDA from pinned memory, on a stream of its own.

    The host runs ahead of the GPU, so a copy overlaps the last micro-batch or the last update.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, data: Any) -> Any:
        if self._stream is None:
            return data if self.device.type == "cpu" else moved(data, self.device)
        from accelerate.utils import recursively_apply

        data = pinned(data)
        with torch.cuda.stream(self._stream):
            data = moved(data, self.device, non_blocking=True)
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._stream)
        recursively_apply(lambda tensor: tensor.record_stream(computing), data)
        return data


def pinned(data: Any) -> Any:
    """Return nested tensors in pinned memory, from which CUDA copies without the host."""
    from accelerate.utils import recursively_apply

    return recursively_apply(
        lambda part: part.pin_memory(), data, test_type=lambda part: hasattr(part, "pin_memory")
    )


def moved(data: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """Return nested tensors on a device."""
    from accelerate.utils import send_to_device

    return send_to_device(data, device, non_blocking)


def on_device(batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Move named tensors to a device."""
    return {name: tensor.to(device) for name, tensor in batch.items()}


# Noticing that memory ran out, and doing the work in smaller batches.

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that a device or the host ran out of memory."""
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(phrase in str(error) for phrase in phrases)


class Halving:
    """Applies a function to batches, in smaller parts once one has not fitted in memory."""

    def __init__(self) -> None:
        self.largest: int | None = None
        """The size that batches are cut to, or None while all have fitted."""

    def apply(self, function: Callable[[Any], Result], batch: Any) -> list[Result]:
        """Return the result of each part, in order. `batch` is anything that can be sliced."""
        results: list[Result] = []
        start = 0
        while start < len(batch):
            part = batch[start : start + (self.largest or len(batch))]
            try:
                results.append(function(part))
                start += len(part)
            except (RuntimeError, MemoryError) as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
                self.largest = math.ceil(len(part) / 2)
        return results
