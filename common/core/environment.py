"""What a process can learn about the launcher that started it."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import psutil

PARENT_PID = os.getppid()


def is_set(variable: str, default: bool = False) -> bool:
    """Whether a switch of the accelerate config is on, as the launcher hands it over."""
    return os.environ.get(variable, str(default)).lower() in ("1", "true", "yes")


def is_compiled() -> bool:
    return os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def is_first_on_its_machine() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def machine_count() -> int:
    return int(os.environ.get("GROUP_WORLD_SIZE", 1))


def is_launched() -> bool:
    """Whether `accelerate launch` or torchrun started this process, by what each always sets."""
    names = ("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", "TORCHELASTIC_RUN_ID")
    return any(name in os.environ for name in names)


def launcher_command() -> list[str]:
    with suppress(psutil.Error):
        return psutil.Process(PARENT_PID).cmdline()
    return []


def launcher_is_gone() -> bool:
    """Whether the launcher was killed and left this process behind."""
    if not is_launched():
        return False
    if os.getppid() != PARENT_PID:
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


def resume_command(output: Path) -> str:
    """Return the command that the user typed, without its pause and with its run folder."""
    words = list(TYPED_COMMAND)
    if len(words) > 1 and Path(words[1]).name in ("accelerate", "lockstep", "torchrun"):
        words = words[1:]
    kept, dropping = [Path(words[0]).name], False
    for word in words[1:]:
        if word.startswith("--"):
            dropping = word.partition("=")[0].replace("_", "-") in ("--stop-at", "--output")
        if not dropping:
            kept.append(word)
    return shlex.join([*kept, "--output", str(output)])


# Read at once: by the time it is needed, the launcher may be dead.
TYPED_COMMAND = (is_launched() and launcher_command()) or list(sys.orig_argv)
