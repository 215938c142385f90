"""The `Accelerator`, set up around the launcher's silent traps."""

import atexit
import ctypes
import gc
import os
import platform
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import patch_environment

from common.core.accelerate_config import asked_gpu, asked_precision
from common.core.console import notice
from common.core.devices import default_device
from common.core.environment import (
    cores_of_this_process,
    is_compiled,
    is_set,
    machine_count,
    threads_were_chosen,
)
from common.core.errors import UserError, unsupported

UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Tensor or context parallelism (parallelism_config)",
    "FSDP_OFFLOAD_PARAMS": "FSDP's fsdp_offload_params",
    "FSDP_ACTIVATION_CHECKPOINTING": "FSDP's fsdp_activation_checkpointing",
}
GROUP_TIMEOUT = timedelta(days=7)
"""The watchdog keeps the real timeout. This one must outlast one process preparing a corpus."""
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def wants_sharding() -> bool:
    """Whether the launcher has asked for FSDP on several processes."""
    return is_set("ACCELERATE_USE_FSDP") and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _refuse_unsupported() -> None:
    for variable, name in UNSUPPORTED.items():
        if is_set(variable):
            raise unsupported(name)
    precision = asked_precision().lower()
    if precision == "fp8":
        raise unsupported("fp8")
    if is_set("ACCELERATE_USE_FSDP"):
        if os.environ.get("FSDP_VERSION") != "2":
            raise unsupported("FSDP before fsdp_version 2")
        if precision == "fp16":
            raise unsupported("FSDP in fp16")
        if is_compiled():
            raise unsupported("FSDP with torch.compile")


def make_accelerator() -> Accelerator:
    """Make the `Accelerator`, and check that all processes joined."""
    _refuse_unsupported()
    # With this, transformers may load real weights in one process only.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)

    on_cpu = default_device().type == "cpu"
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not on_cpu and here > (devices := torch.accelerator.device_count()):
        raise UserError(
            f"The launcher started {here} processes on a machine with {devices} "
            f"{'GPU' if devices == 1 else 'GPUs'}. Lower its --num_processes."
        )
    lacks_nccl = default_device().type == "cuda" and not torch.distributed.is_nccl_available()
    group = InitProcessGroupKwargs("gloo" if on_cpu or lacks_nccl else None, timeout=GROUP_TIMEOUT)
    several = "LOCAL_RANK" in os.environ
    # Accelerate's FSDP wraps the whole model, and on a CPU does nothing. See `sharding`.
    environment = {"accelerate_use_fsdp": "false", "accelerate_mixed_precision": asked_precision()}
    if asked_gpu() is not None and not on_cpu:
        torch.accelerator.set_device_index(default_device())
        environment["accelerate_torch_device"] = str(default_device())
    if several:
        # Imported later, it would keep the process group in its functions' defaults. The group's
        # threads would then outlive the interpreter, and now and then abort a run that has ended.
        import_module("torch.distributed.nn")
    with patch_environment(**environment):
        accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=[group] if several else [])
    if several:
        atexit.register(gc.collect)  # which runs after the next, since a cycle may hold the group
    atexit.register(accelerator.state.destroy_process_group)

    if accelerator.distributed_type == DistributedType.XLA:
        raise unsupported("A TPU")
    if accelerator.num_processes != (started := int(os.environ.get("WORLD_SIZE", 1))):
        raise UserError(
            f"The launcher started {started} processes, but {accelerator.num_processes} joined. "
            "Start from a file of `lockstep configs`."
        )
    if accelerator.mixed_precision == "fp16" and on_cpu:
        notice("A CPU has no fp16 mode, so this run is in fp32. bf16 works on a CPU.")
    return accelerator


def choose_kernels(device: torch.device, exact: bool, deterministic: bool) -> None:
    """Set the thread count, and trade the kernels' speed against repeating their bits."""
    if exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    if not threads_were_chosen():
        # Rounding depends on the thread count, so --exact must not derive it from the processes.
        torch.set_num_threads(1 if exact else cores_of_this_process())
    if device.type == "cuda":
        torch.backends.cudnn.deterministic = deterministic  # or a resume parts from its run
        torch.backends.cudnn.benchmark = not deterministic
        # The fused attention kernels sum their gradients in any order, and only warn of that.
        torch.backends.cuda.enable_flash_sdp(not exact)
        torch.backends.cuda.enable_mem_efficient_sdp(not exact)
        torch.backends.cuda.enable_cudnn_sdp(not deterministic)  # which also plans for each shape
        torch.set_float32_matmul_precision("highest" if exact else "high")  # the latter is TF32


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory, which every step would have to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)


def describe(accelerator: Accelerator) -> dict[str, Any]:
    """Return the facts about the hardware that run.json records."""
    device = accelerator.device
    return {
        "processes": accelerator.num_processes,
        "machines": machine_count(),
        "sharded": wants_sharding(),
        "device": device.type,
        "device_name": torch.cuda.get_device_name()
        if device.type == "cuda"
        else platform.machine(),
        "precision": accelerator.mixed_precision if accelerator.native_amp else "fp32",
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
    }
