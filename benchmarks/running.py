"""Running a recipe as a user would, for the benchmarks beside this file."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent


def data(*parts: str) -> Path:
    if "LOCKSTEP_TEST_DATA" not in os.environ:
        raise SystemExit("Set LOCKSTEP_TEST_DATA to the folder with the data sets.")
    return Path(os.environ["LOCKSTEP_TEST_DATA"], *parts)


def zips(name: str) -> list[object]:
    return ["--data", data(name, "train.zip"), "--test-data", data(name, "test.zip")]


def choose(*parts: Callable[[], None]) -> None:
    """Run the parts that the command line names, or all."""
    named = {part.__name__: part for part in parts}
    if not set(sys.argv[1:]) <= set(named):
        raise SystemExit(f"Choose from {', '.join(named)}.")
    for name in sys.argv[1:] or named:
        named[name]()


def train(recipe: str, name: str, *flags: object) -> tuple[Path, dict[str, Any]]:
    """A new run's folder, and its results with the launch's `seconds`."""
    run, started = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"), time.monotonic()
    script = ROOT / "recipes" / f"{recipe}.py"
    words = ["accelerate", "launch", script, "--output", run, *flags]
    subprocess.run([str(word) for word in words], check=True)
    seconds = round(time.monotonic() - started)
    return run, json.loads((run / "results.json").read_text()) | {"seconds": seconds}


def new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="benchmark-", dir="runs"))


def unpacked(archive: Path) -> Path:
    zipfile.ZipFile(archive).extractall(folder := new_folder())
    return folder


def call_here(recipe: Any, *words: object) -> None:
    """Run a command in this process, which saves its start."""
    try:
        recipe.main(list(map(str, words)))
    except SystemExit as end:
        assert not end.code


def train_here(recipe: Any, *flags: object) -> tuple[Path, dict[str, Any]]:
    """Train in this process. Return the run's folder and its results."""
    call_here(recipe, *flags, "--output", run := new_folder())
    return run, json.loads((run / "results.json").read_text())


def command(recipe: str, *words: object) -> str:
    """What one of the recipe's commands prints."""
    line = [sys.executable, ROOT / "recipes" / f"{recipe}.py", *words]
    return subprocess.run(
        list(map(str, line)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@contextmanager
def serve(run: Path | str) -> Iterator[tuple[Any, psutil.Popen]]:
    """Yield an HTTP client of `lockstep serve` on loopback, and its process of one thread."""
    import httpx

    line = [sys.executable, "-m", "common.tools.main", "serve", str(run), "--port", "0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    server = psutil.Popen(line, stderr=subprocess.PIPE, text=True, env=environment)
    try:
        addresses = (re.search(r"http://\S+", printed) for printed in server.stderr)
        address = next(filter(None, addresses))[0]
        yield httpx.Client(base_url=address, timeout=600, trust_env=False), server
    finally:
        server.terminate()


def peak_megabytes(*line: object) -> int:
    """Run a command of one process, and return its largest resident memory."""
    process, peak = psutil.Popen(list(map(str, line)), stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    assert process.returncode == 0
    return round(peak / 1e6)


def print_row(*cells: object) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
