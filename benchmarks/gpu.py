"""All that has to be seen on a GPU, within ten minutes and without data or downloads.

    python benchmarks/gpu.py [--output gpu.json]

It runs the tests marked `gpu`, and times each `paper` preset beside a plain loop, eager and
compiled. The plain loop has the same model, one batch that stays on the device, a fused optimizer,
and no check or log. It also times each path of `auto`, and how busy that keeps the device.

The file is written after every result. What does not fit the time says so.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer
from running import ROOT

RECIPES = ("vae", "moco", "retrieval", "classifier", "captioning")
AUTO_PATHS = {"classifier": ["photographs", "series", "sounds"], "moco": []}
SECONDS, SECONDS_FOR_TESTS, SECONDS_FOR_A_RACE = 555, 200, 60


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


def main(
    output: Annotated[Path, typer.Option(help="Where the results go.")] = Path("gpu.json"),
    recipes: Annotated[list[str] | None, typer.Option("--recipe", help="Only these.")] = None,
    rehearse: Annotated[bool, typer.Option(help="Try this script on a CPU, at toy sizes.")] = False,
) -> None:
    deadline = time.monotonic() + SECONDS
    import torch

    if not (torch.cuda.is_available() or rehearse):
        raise SystemExit("There is no CUDA device here. --rehearse tries the script itself.")
    device = "a CPU, at toy sizes" if rehearse else torch.cuda.get_device_name()
    precision = "bf16" if not rehearse and torch.cuda.is_bf16_supported() else "no"
    report: dict[str, Any] = {"device": device, "torch": torch.__version__, "precision": precision}

    def note(name: str, value: dict[str, Any]) -> None:
        report[name] = value
        output.write_text(json.dumps(report, indent=2) + "\n")
        print(
            name, json.dumps({key: own for key, own in value.items() if key != "log"}), flush=True
        )

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ.update(WANDB_MODE="disabled", HF_HUB_OFFLINE="1", LOCKSTEP_CACHE=name)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")

        def contest(backend: str, *words: object) -> Job:
            return Job(
                scratch,
                *("-m", *words, int(rehearse)),
                PYTHONPATH=os.pathsep.join([str(ROOT / "benchmarks"), *sys.path]),
                ACCELERATE_MIXED_PRECISION=precision,
                ACCELERATE_DYNAMO_BACKEND=backend,
                ACCELERATE_USE_CPU=str(rehearse),
            )

        def race(recipe: str, backend: str, steps: int) -> Job:
            return contest(backend, "contests.paper", recipe, steps, scratch)

        def time_all(title: str, backend: str) -> None:
            for recipe in recipes or RECIPES:
                job = race(recipe, backend, 2 if rehearse else 30)
                limit = min(deadline, time.monotonic() + SECONDS_FOR_A_RACE)
                note(f"{recipe}, {title}", job.outcome(limit))

        time_all("eager", "no")
        for recipe in recipes or RECIPES:
            for path in AUTO_PATHS.get(recipe, [recipe]):
                limit = min(deadline, time.monotonic() + SECONDS_FOR_A_RACE)
                note(f"{path}, auto", contest("no", "contests.auto", path).outcome(limit))
        # The tests are not timed, so the compiler fills its cache beside them.
        backend = "eager" if rehearse else "inductor"
        limit = min(deadline, time.monotonic() + SECONDS_FOR_TESTS)
        warming = [] if rehearse else [race(recipe, backend, 1) for recipe in recipes or RECIPES]
        tests = ROOT / "tests/distributed/test_gpu.py"
        note("tests", Job(scratch, "-m", "pytest", "-v", "-m", "gpu", "-n0", tests).outcome(limit))
        for job in warming:
            job.outcome(limit)
        time_all("compiled", backend)
    statuses = [value["status"] for value in report.values() if isinstance(value, dict)]
    raise typer.Exit(int(set(statuses) != {"done"}))


if __name__ == "__main__":
    typer.run(main)
