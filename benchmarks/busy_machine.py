"""Training beside one other busy process: the default threads against one thread.

    python benchmarks/busy_machine.py [RECIPE ...]

Each figure is the median over interleaved runs of the recipe's demo, in examples a second.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from running import ROOT, print_row

TURNS = 3
FLAGS = "--steps 90 --log-every 30 --val-fraction 0"


def speed(recipe: str, **variables: str) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, ROOT / f"recipes/{recipe}.py", *FLAGS.split(), "--output", run]
        environment |= {"WANDB_MODE": "disabled", **variables}
        subprocess.run(list(map(str, command)), env=environment, check=True, capture_output=True)
        rows = Path(run, "metrics.jsonl").read_text().splitlines()[1:]
    return median(json.loads(row)["train/examples_per_second"] for row in rows)


def main(recipes: list[str]) -> None:
    print_row(
        "Recipe", "Busy: one thread", "Busy: default", "Times slower", "Idle: share of spinning"
    )
    for recipe in recipes or ["vae", "classifier"]:
        turns = []
        for _ in range(TURNS):
            # Naming OpenMP's own default turns Lockstep's handling off.
            idle = speed(recipe) / speed(recipe, GOMP_SPINCOUNT="300000")
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                try:
                    one, default = speed(recipe, OMP_NUM_THREADS="1"), speed(recipe)
                finally:
                    other.kill()
            turns.append((one, default, one / default, idle))
        print_row(recipe, *(median(column) for column in zip(*turns, strict=True)))


if __name__ == "__main__":
    main(sys.argv[1:])
