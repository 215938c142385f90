"""The command that takes up a paused run."""

import shutil
from pathlib import Path

from common.core.console import shell_command, shell_word
from common.core.environment import TYPED_COMMAND


def resume_command(output: Path) -> str:
    """Return the command that the user typed, without its pause and with its run folder."""
    words = list(TYPED_COMMAND)
    if len(words) > 1 and Path(words[1]).name in ("accelerate", "lockstep", "torchrun"):
        words = words[1:]
    is_python = Path(words[0]).name.startswith("python")  # which must be this very environment's
    kept, dropping = [words[0] if is_python else Path(words[0]).name], False
    for word in words[1:]:
        if word.startswith("--"):
            dropping = word.partition("=")[0].replace("_", "-") in ("--stop-at", "--output")
        if not dropping:
            kept.append(word)
    command = shell_command([*kept, "--output", output])
    if shutil.which(kept[0]) is None:
        return f"{command}\n  (with {shell_word(Path(words[0]).absolute().parent)} on your PATH)"
    return command
