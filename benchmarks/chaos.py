"""Kill training at random moments, resume it each time, and compare with an unbroken run.

    python benchmarks/chaos.py

Half of the kills hit one-process runs of the VAE recipe and half two-process runs. A kill is a
SIGKILL to every process or to one training process, or a SIGHUP as from a lost terminal. Some wait
for the next save to begin, which chance alone would seldom hit. Between launches the folder is
moved now and then, and each run first finishes at 20 steps and is then extended. It exits with 1
unless every run ends bit-identical.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import typer

from common.tools.verify import TIMINGS

ROOT = Path(__file__).parent.parent
FLAGS = (
    "--channels 16 --batch-size 6 --micro-batch-size 2 --schedule constant --ema 0.9 --workers 1 "
    "--save-every 2 --log-every 5 --eval-every 20 --val-fraction 0.03 --pairs 4"
)
LENGTHS = (20, 60)
"""The constant schedule makes an extended run the same as one that was that long at once.

A run logs its last step, so the first length must be a step that the unbroken run logs too.
"""
SECONDS_A_LAUNCH = 300


def start(processes: int, run: Path, steps: int) -> psutil.Popen:
    config = ROOT / "accelerate_configs" / ("cpu.yaml" if processes == 1 else "multi_cpu.yaml")
    command = ["accelerate", "launch", "--config_file", str(config), str(ROOT / "recipes/vae.py")]
    stored = run / "config.yaml"
    flags = ["--config", str(stored)] if stored.exists() else [*FLAGS.split(), "--output", str(run)]
    with run.with_name("log").open("a") as log:
        environment = os.environ | {"WANDB_MODE": "disabled"}
        return psutil.Popen([*command, *flags, "--steps", str(steps)], stderr=log, env=environment)


def launches(run: Path) -> list[int]:
    """The process count of each launch that got as far as training."""
    with suppress(FileNotFoundError):
        record = json.loads((run / "run.json").read_text())
        return [launch["hardware"]["processes"] for launch in record["launches"]]
    return []


def finish(processes: int, run: Path, steps: int) -> None:
    if start(processes, run, steps).wait(SECONDS_A_LAUNCH) or set(launches(run)) != {processes}:
        sys.exit(f"A run failed:\n{run.with_name('log').read_text()[-3000:]}")


def kill_once(processes: int, run: Path, steps: int, rng: random.Random) -> str | None:
    """What was killed, or None if the run ended first."""
    before, launcher = len(launches(run)), start(processes, run, steps)
    deadline = time.monotonic() + SECONDS_A_LAUNCH
    if rng.random() < 0.1:
        victim = "everything, while starting"
        time.sleep(rng.uniform(1, 5))
    else:
        victim = rng.choice(["everything", "one process", "hang-up"])
        while (
            len(launches(run)) == before and launcher.poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 1.5))
    if launcher.poll() is not None:
        return None
    ranks, family = launcher.children(), launcher.children(recursive=True)
    if "starting" not in victim and rng.random() < 0.4:
        stale = set(run.glob("checkpoints/.*.partial"))
        while launcher.poll() is None and set(run.glob("checkpoints/.*.partial")) <= stale:
            time.sleep(0.0005)
        if launcher.poll() is not None:
            return None
    for process in (
        [rng.choice(ranks)] if victim == "one process" and ranks else [*family, launcher]
    ):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGHUP if victim == "hang-up" else signal.SIGKILL)
    launcher.wait(SECONDS_A_LAUNCH)
    psutil.wait_procs(family, SECONDS_A_LAUNCH)
    return victim


def outcome(run: Path) -> list[object]:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    last = max(run.glob("checkpoints/step-*"))
    files = [last / "model.safetensors", run / "model/model.safetensors", run / "results.json"]
    history = [{name: value for name, value in row.items() if name not in TIMINGS} for row in rows]
    return [history, *(file.read_bytes() for file in files)]


def main(kills: int = 50, seed: int = 0) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs would ignore hang-ups
    rng, all_identical = random.Random(seed), True
    with tempfile.TemporaryDirectory() as scratch:
        for processes, wanted in ((1, kills // 2), (2, kills - kills // 2)):
            finish(processes, unbroken := Path(scratch, f"unbroken-{processes}"), LENGTHS[-1])
            victims, inside_saves, moves, identical = Counter[str](), 0, 0, []
            for number in range(wanted):  # each run takes at least one kill, as a rule several
                run = Path(scratch, f"run-{processes}-{number}")
                for steps in LENGTHS:
                    while victims.total() < wanted:
                        if not (victim := kill_once(processes, run, steps, rng)):
                            break
                        victims[victim] += 1
                        inside_saves += any(run.glob("checkpoints/.*.partial"))
                        if run.exists() and rng.random() < 0.4:
                            moves += 1
                            run = run.rename(Path(scratch, f"moved-{processes}-{moves}"))
                    finish(processes, run, steps)
                identical.append(outcome(run) == outcome(unbroken))
                if victims.total() == wanted:
                    break
            print(
                f"{processes} process(es): {victims.total()} kills {dict(victims)}, {inside_saves} "
                f"left a save unfinished; {moves} moves; {sum(identical)} of {len(identical)} runs "
                f"bit-identical",
                flush=True,
            )
            all_identical &= all(identical) and victims.total() == wanted
    sys.exit(0 if all_identical else 1)


if __name__ == "__main__":
    typer.run(main)
