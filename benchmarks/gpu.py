"""All that has to be seen on a GPU, in parts of under ten minutes, without data or downloads.

    python benchmarks/gpu.py [PART...] [--output gpu.json]

`tests` runs the tests marked `gpu`. `auto` times each path of `auto`, and how busy it keeps the
device. `paper` times each `paper` preset beside a plain loop, which has the same model, one batch
that stays on the device, a fused optimizer, and no check or log. `auto_compiled` and
`paper_compiled` do the same under inductor, and `auto_graphs` with CUDA graphs too.

It needs no install, and neither wandb nor datasets. The file gains a result at a time, also over
several calls. What does not fit the time says so.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

ROOT = Path(__file__).resolve().parent.parent

RECIPES = ("classifier", "retrieval", "vae", "moco", "captioning")
AUTO_PATHS = {"classifier": ["photographs", "fine_tuning", "series", "sounds"]}
PARTS = ("tests", "auto", "auto_compiled", "auto_graphs", "paper", "paper_compiled")
SECONDS_FOR_A_PART = 555


class Job:
    """A command in a folder of its own, which is ended with its children at a deadline."""

    def __init__(self, scratch: Path, *words: object, **environment: str) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                cwd=self.folder,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )

    def outcome(self, deadline: float) -> dict[str, Any]:
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            own, status = psutil.Process(self.process.pid), None
            for process in (*own.children(recursive=True), own):
                with suppress(psutil.Error):
                    process.kill()
        result = self.folder / "result.json"
        found = json.loads(result.read_text()) if result.exists() else {}
        if status != 0 or not found:
            found["log"] = (self.folder / "log").read_text(errors="replace").splitlines()[-25:]
        return found | {"status": {0: "done", None: "out of time"}.get(status, "failed")}


def jobs_of(
    part: str, recipes: Sequence[str], scratch: Path, rehearse: bool
) -> dict[str, list[object]]:
    """Return each of a part's jobs by its name, as arguments of Python."""
    if part == "tests":
        marks = "not gpu" if rehearse else "gpu"
        tests = ROOT / "tests/distributed/test_gpu.py"
        return {"tests": ["-m", "pytest", "-v", "-o", "addopts=", "-m", marks, tests]}
    if part.startswith("paper"):
        steps = 2 if rehearse else 30
        return {
            f"{recipe}, {part}": ["-m", "contests.paper", recipe, steps, scratch, int(rehearse)]
            for recipe in recipes
        }
    paths = [path for recipe in recipes for path in AUTO_PATHS.get(recipe, [recipe])]
    return {f"{path}, {part}": ["-m", "contests.auto", path, int(rehearse)] for path in paths}


def environment_of(part: str, scratch: Path, precision: str, rehearse: bool) -> dict[str, str]:
    environment = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "WANDB_MODE": "disabled",
        "HF_HUB_OFFLINE": "1",
        "LOCKSTEP_CACHE": str(scratch / part),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "ACCELERATE_MIXED_PRECISION": precision,
        "ACCELERATE_USE_CPU": str(rehearse),
    }
    if part.endswith(("compiled", "graphs")):
        environment["ACCELERATE_DYNAMO_BACKEND"] = "eager" if rehearse else "inductor"
    if part.endswith("graphs") and not rehearse:
        environment["ACCELERATE_DYNAMO_MODE"] = "reduce-overhead"
    return environment


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(PARTS)}.")] = None,
    output: Annotated[Path, typer.Option(help="Where the results go.")] = Path("gpu.json"),
    recipes: Annotated[list[str] | None, typer.Option("--recipe", help="Only these.")] = None,
    rehearse: Annotated[bool, typer.Option(help="Try this script on a CPU, at toy sizes.")] = False,
) -> None:
    import torch

    if not set(parts or ()) <= set(PARTS):
        raise SystemExit(f"Choose from {', '.join(PARTS)}.")
    if not (torch.cuda.is_available() or rehearse):
        raise SystemExit("There is no CUDA device here. --rehearse tries the script itself.")
    device = "a CPU, at toy sizes" if rehearse else torch.cuda.get_device_name()
    precision = "bf16" if not rehearse and torch.cuda.is_bf16_supported() else "no"
    report: dict[str, Any] = json.loads(output.read_text()) if output.exists() else {}
    report |= {"device": device, "torch": torch.__version__, "precision": precision}
    statuses = set()
    with tempfile.TemporaryDirectory() as folder:
        for part in parts or PARTS:
            deadline = time.monotonic() + SECONDS_FOR_A_PART
            jobs = jobs_of(part, recipes or RECIPES, Path(folder), rehearse)
            environment = environment_of(part, Path(folder), precision, rehearse)
            for done, (name, words) in enumerate(jobs.items()):
                fair_share = (deadline - time.monotonic()) / (len(jobs) - done)
                limit = min(deadline, time.monotonic() + 2 * fair_share)
                report[name] = found = Job(Path(folder), *words, **environment).outcome(limit)
                output.write_text(json.dumps(report, indent=2) + "\n")
                print(name, json.dumps({k: v for k, v in found.items() if k != "log"}), flush=True)
                statuses.add(found["status"])
    raise typer.Exit(int(statuses != {"done"}))


if __name__ == "__main__":
    typer.run(main)
