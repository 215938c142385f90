"""What a process can learn about the launcher that started it."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")

PARENT_PID = os.getppid()
SECONDS_FOR_AGENT = 0.5


def is_set(variable: str, default: bool = False) -> bool:
    """Whether a switch of the accelerate config is on, as the launcher hands it over."""
    return os.environ.get(variable, str(default)).lower() in ("1", "true", "yes")


def is_compiled() -> bool:
    """Whether the launcher has asked for `torch.compile`."""
    return os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"


def replays_cuda_graphs() -> bool:
    """Whether compiled code writes its results to the same memory at every call."""
    mode = os.environ.get("ACCELERATE_DYNAMO_MODE")
    is_backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "").lower() == "cudagraphs"
    return is_backend or (is_compiled() and mode in ("reduce-overhead", "max-autotune"))


def is_first_on_its_machine() -> bool:
    """Whether this process has the local rank 0."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def machine_count() -> int:
    """Return how many machines the launch spans."""
    return int(os.environ.get("GROUP_WORLD_SIZE", 1))


def usable_cores() -> int:
    """Return how many physical cores this process may use."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # a container may see many cores and be allowed few
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def cores_of_this_process() -> int:
    """Return this process's share of the machine's cores."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def rank_and_count() -> tuple[int, int]:
    """Return this process's rank, and how many processes were launched."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own_share_first(jobs: Sequence[T]) -> list[T]:
    """Order jobs that all processes go through, and whose results meet in the cache.

    Each starts with its own share, and then takes from the other end what nobody has done yet.
    """
    rank, count = rank_and_count()
    others = [job for number, job in enumerate(jobs) if number % count != rank]
    return [*jobs[rank::count], *reversed(others)]


def is_launched() -> bool:
    """Whether `accelerate launch` or torchrun started this process, by what each always sets."""
    names = ("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", "TORCHELASTIC_RUN_ID")
    return any(name in os.environ for name in names)


def launcher_command() -> list[str]:
    """Return the command line of the process that started this one, where it can be read."""
    with suppress(psutil.Error):
        return psutil.Process(PARENT_PID).cmdline()
    return []


def launcher_is_gone() -> bool:
    """Whether the launcher was killed and left this process behind."""
    if not is_launched():
        return False
    if os.getppid() != PARENT_PID or not psutil.pid_exists(PARENT_PID):  # Windows adopts nobody
        return True
    # It may have died before we looked. Process 1 adopts orphans, but may be the launcher itself.
    words = ("accelerate", "torch", "lockstep")
    return PARENT_PID == 1 and not any(word in " ".join(launcher_command()) for word in words)


def threads_were_chosen() -> bool:
    """Whether OMP_NUM_THREADS is the user's choice, not the launcher's default of 1."""
    if not is_launched() or os.environ.get("OMP_NUM_THREADS") != "1":
        return "OMP_NUM_THREADS" in os.environ
    with suppress(psutil.Error):
        flags = " ".join(launcher_command()).replace("-", "_")
        exported = "OMP_NUM_THREADS" in psutil.Process(PARENT_PID).environ()
        return exported or "__num_cpu_threads_per_process" in flags
    return True


def terminal_behind_launcher() -> bool:
    """Whether standard error reaches a terminal through the one-process launcher's pipe."""
    if not is_launched() or "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    try:
        return str(Path(f"/proc/{PARENT_PID}/fd/2").readlink()).startswith(("/dev/pts", "/dev/tty"))
    except OSError:
        return sys.stdout.isatty()


def sweep_agent_is_gone() -> bool:
    """Whether the `wandb agent` that started this run has ended, as when both are preempted."""
    if _SWEEP_AGENT is None:
        return False
    with suppress(psutil.Error):
        _SWEEP_AGENT.wait(SECONDS_FOR_AGENT)
    try:
        return not _SWEEP_AGENT.is_running() or _SWEEP_AGENT.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def _find_sweep_agent() -> psutil.Process | None:
    if not os.environ.get("WANDB_SWEEP_ID"):
        return None
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            words = [Path(word).name for word in process.cmdline()]
            if ("wandb", "agent") in pairwise(words):
                return process
    return None


# Read at once: by the time it is needed, the launcher or the agent may be dead.
TYPED_COMMAND = (is_launched() and launcher_command()) or list(sys.orig_argv)
_SWEEP_AGENT = _find_sweep_agent()
