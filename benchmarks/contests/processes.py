"""Two processes against one, through the real launcher, on the VAE."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch
from running import ROOT

from common.core.devices import default_device
from common.core.storage import read_json
from common.run.history import read_history
from contests.timing import Row, interleaved, row

SMALL = "--preset small --steps 70 --log-every 10"
PAPER = {
    "cpu": "--preset paper --steps 4 --log-every 1",
    "gpu": "--preset paper --steps 140 --log-every 20",
}


def kind_of_device() -> str:
    return "cpu" if default_device().type == "cpu" else "gpu"


def examples_a_second(processes: int, flags: str) -> float:
    """Each process has one thread."""
    kind = kind_of_device()
    name = f"multi_{kind}" if processes > 1 else {"cpu": "cpu", "gpu": "single_gpu"}[kind]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--mixed_precision", "no"]
    launcher += ["--config_file", str(ROOT / "accelerate_configs" / f"{name}.yaml")]
    command = [*launcher, str(ROOT / "recipes/vae.py"), *flags.split()]
    command += ["--workers", "0", "--val-fraction", "0", "--output", "run"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if read_json(Path("run/run.json"))["hardware"]["processes"] != processes:
        raise SystemExit(f"The launcher did not start {processes} processes.")
    rows = read_history(Path("run/metrics.jsonl"))[1:]
    return median(row["train/examples_per_second"] for row in rows)


def run(repeats: int) -> list[Row]:
    if default_device().type != "cpu" and torch.accelerator.device_count() < 2:
        print("Two processes need two devices, so that row is left out.", file=sys.stderr)
        return []
    paper, two = PAPER[kind_of_device()], partial(examples_a_second, 2)
    one, peer = partial(examples_a_second, 1), "one process"
    halves = "one process, same micro-batches"
    large = interleaved({"Lockstep": partial(two, paper), peer: partial(one, paper)}, repeats)
    sides = {"Lockstep": partial(two, SMALL), peer: partial(one, SMALL)}
    small = interleaved(sides | {halves: partial(one, f"{SMALL} --micro-batch-size 16")}, repeats)
    return [
        row("Two processes, VAE, `paper`", peer, large, "examples/s", 1.7),
        row("Two processes, VAE, `small`", peer, small, "examples/s", 1.7),
        row("Two processes, VAE, `small`", halves, small, "examples/s"),
    ]
