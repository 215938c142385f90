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
from accelerate.commands.config import default_config_file, load_config_from_file

from common.core.errors import LockstepError, UserError, first_line, unsupported

UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "A TPU"}


def read_config(file: Path | None = None) -> Any:
    """Read that accelerate config, else the user's own, if any. An unsupported one is refused."""
    if file is None and not Path(default_config_file).is_file():
        return None
    try:
        config = load_config_from_file(str(file or default_config_file))
    except Exception as error:
        raise UserError(
            f"{file or default_config_file} is not an accelerate config: {first_line(error)}. Run "
            "`accelerate config`, or start from a file of `lockstep configs`."
        ) from None
    if config.compute_environment != "LOCAL_MACHINE":
        raise unsupported("SageMaker")
    if name := UNSUPPORTED.get(config.distributed_type.value):
        raise unsupported(name)
    return config


def needs_launcher() -> bool:
    """Whether an accelerate config, or several GPUs, call for `accelerate launch`."""
    return read_config() is not None or torch.accelerator.device_count() > 1


def launch(file: Path, arguments: Sequence[str]) -> None:
    """Run `accelerate launch`, but end with the recipe's own status and without a traceback."""
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        launch_command(launch_command_parser().parse_args([str(file), *arguments]))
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
