"""Starting a script under the user's accelerate config, as the `lockstep` command does."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import torch

from common.core.accelerate_config import load_config
from common.core.console import notice
from common.core.errors import LockstepError, UserError, unsupported

UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "A TPU"}


def read_config(file: Path | None = None) -> Any:
    """Read that accelerate config, else the user's own, if any. An unsupported one is refused."""
    config = load_config(file)
    if config is None:
        return None
    if config.compute_environment != "LOCAL_MACHINE":
        raise unsupported("SageMaker")
    if name := UNSUPPORTED.get(config.distributed_type.value):
        raise unsupported(name)
    return config


def can_start_several() -> bool:
    """Whether the launcher can start several processes."""
    return sys.platform != "win32"  # where torch lacks the libuv that its store needs


def processes_here(config: Any) -> int:
    """Return how many processes a config, or None, starts on each of its machines."""
    gpus = torch.accelerator.device_count()
    if config is None:
        return max(1, gpus) if can_start_several() else 1
    if config.distributed_type.value in ("NO", "MULTI_CPU"):  # the latter needs MPI
        return 1
    if isinstance(config.num_processes, str):  # `gpu`, which torchrun counts
        return gpus if config.gpu_ids in (None, "all") else len(config.gpu_ids.split(","))
    return config.num_processes // config.num_machines


def check_processes(config: Any) -> None:
    """Refuse a config whose processes cannot start here."""
    if config and not processes_here(config):
        raise UserError(
            "The accelerate config starts a process for each GPU, and there is none. For several "
            "processes on a CPU, take multi_cpu.yaml of `lockstep configs`."
        )
    if processes_here(config) > 1 and not can_start_several():
        raise UserError(
            "Torch cannot start several processes on Windows. Choose one process in `accelerate "
            "config`, or work under WSL."
        )


def needs_launcher() -> bool:
    """Whether an accelerate config, or several GPUs, call for `accelerate launch`."""
    config = read_config()
    check_processes(config)
    return config is not None or processes_here(None) > 1


def on_this_machine(config: Any) -> list[str]:
    """Return the launcher's flags that leave a config's other machines out."""
    if config is None or config.num_machines == 1:
        return []
    return [
        *("--num_machines=1", "--machine_rank=0", f"--num_processes={processes_here(config)}"),
        *("--main_process_ip=127.0.0.1", "--main_process_port=0"),
    ]


def flags_for_a_command() -> list[str] | None:
    """Return the launcher's flags for using a model, or None where one process does that."""
    config = load_config()
    is_ours = config is None or (
        config.compute_environment == "LOCAL_MACHINE"
        and config.distributed_type.value not in UNSUPPORTED
    )
    if not (is_ours and can_start_several() and processes_here(config) > 1):
        return None
    return on_this_machine(config) or ["--main_process_port=0"]


def launch(file: Path, arguments: Sequence[str], flags: Sequence[str] = ()) -> None:
    """Run `accelerate launch`, but end with the recipe's own status and without a traceback."""
    notice("Launching as the accelerate config says.")
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        launch_command(launch_command_parser().parse_args([*flags, str(file), *arguments]))
    except ValueError as error:
        raise UserError(f"The accelerate config cannot be used: {error}") from None
    except CalledProcessError as error:
        _exit_like(0, error.returncode)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        _exit_like(rank, failure.exitcode)


def _exit_like(rank: int, status: int) -> None:
    if status < 0:
        raise LockstepError(
            f"Process {rank} was killed by {signal.Signals(-status).name}. The same command with "
            "the run's --output resumes from the last checkpoint."
        ) from None
    sys.exit(status)
