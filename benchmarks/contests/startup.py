"""How long `--help` and a mistyped flag take through `lockstep`, for the slowest recipe."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from common.core.shipped import recipe_files
from contests.timing import Row, interleaved, row

LOCKSTEP = str(Path(sys.executable).with_name("lockstep"))


def slowest(commands: list[list[str]], expected: str) -> float:
    seconds = []
    for command in commands:
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        seconds.append(time.perf_counter() - started)
        if expected not in done.stdout + done.stderr:
            raise SystemExit(f"{' '.join(command)} did not say {expected!r}:\n{done.stderr}")
    return max(seconds)


def run(repeats: int) -> list[Row]:
    def asking(flag: str, expected: str) -> partial[float]:
        return partial(slowest, [[LOCKSTEP, name, flag] for name in recipe_files()], expected)

    importing = [sys.executable, "-c", "import torch; print('imported')"]
    ours = {
        "`--help`": asking("--help", "--batch-size"),
        "A mistyped flag": asking("--stesp", "Did you mean --steps?"),
    }
    peer = "importing torch"
    turns = interleaved(ours | {peer: partial(slowest, [importing], "imported")}, repeats)
    return [row(work, peer, turns | {"Lockstep": turns[work]}, "s", 0.7) for work in ours]
