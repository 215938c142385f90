"""The user's accelerate config, which also holds for a process that no launcher has started."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from common.core.environment import is_launched
from common.core.errors import UserError, first_line


def load_config(file: Path | None = None) -> Any:
    """Read that accelerate config, else the user's own. Return None if they have none."""
    from accelerate.commands.config import default_config_file, load_config_from_file

    if file is None and not Path(default_config_file).is_file():
        return None
    try:
        return load_config_from_file(str(file or default_config_file))
    except Exception as error:
        raise UserError(
            f"{file or default_config_file} is not an accelerate config: {first_line(error)}. Run "
            "`accelerate config`, or start from a file of `lockstep configs`."
        ) from None


@cache
def _users_config() -> Any:
    return load_config()


def _unlaunched(name: str) -> Any:
    return None if is_launched() else getattr(_users_config(), name, None)


def asked_precision() -> str:
    """Return no, bf16, fp16 or fp8."""
    return os.environ.get("ACCELERATE_MIXED_PRECISION") or _unlaunched("mixed_precision") or "no"


def asks_for_cpu() -> bool:
    """Whether the config keeps this process off any accelerator."""
    if (asked := os.environ.get("ACCELERATE_USE_CPU")) is not None:
        return asked.lower() in ("1", "true", "yes")
    return bool(_unlaunched("use_cpu")) or "-1" in str(_unlaunched("gpu_ids"))


def asked_gpu() -> int | None:
    """Return the config's first GPU, where no launcher has hidden the others."""
    first = str(_unlaunched("gpu_ids")).partition(",")[0]
    return int(first) if first.isdigit() and "CUDA_VISIBLE_DEVICES" not in os.environ else None
