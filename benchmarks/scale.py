"""What large data costs, on generated data.

python benchmarks/scale.py images audio   # the start, at two sizes and with 100 more files
python benchmarks/scale.py limits         # inputs whose cost could grow too fast, under a cap
python benchmarks/scale.py long_files     # a logger's million rows, and two hours of sound
python benchmarks/scale.py first_step     # the start on two processes, against one

`Own memory` is the anonymous resident memory: without the mapped cache, which the system shares and
reclaims. The first two parts give its median while training, and the others its peak.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import large_inputs
import numpy as np
import psutil
import soundfile
from PIL import Image
from running import ROOT, choose, data, print_row

TURNS = 3
CAP_BYTES = 4 * 10**9


def launch(recipe: str, folder: Path, name: str) -> tuple[float, float]:
    """The seconds until training begins, and the megabytes that it then holds."""
    run, started = folder / name, time.monotonic()
    line = [sys.executable, ROOT / "recipes" / f"{recipe}.py", "--data", folder / "data"]
    line += ["--output", run, "--steps", "100", "--val-fraction", "0", "--preset", "small"]
    environment = os.environ | {"LOCKSTEP_CACHE": str(folder / "cache"), "WANDB_MODE": "disabled"}
    process = subprocess.Popen(list(map(str, line)), env=environment)
    while not (run / "run.json").exists() and process.poll() is None:
        time.sleep(0.02)
    seconds, held = time.monotonic() - started, []
    while not (run / "checkpoints").exists() and process.poll() is None:
        with suppress(psutil.Error):
            memory = psutil.Process(process.pid).memory_info()
            held.append((memory.rss - memory.shared) / 1e6)
        time.sleep(0.1)
    assert process.wait() == 0
    return seconds, median(held)


def compare(recipe: str, sizes: dict[str, int], write: Callable[[Path, int], None]) -> None:
    titles = "First start (s)", "Warm (s)", "With 100 more (s)", "Ratio", "Own memory (MB)"
    print_row("Data", *titles, "Cache (MB)")
    for title, count in sizes.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)

            def add(numbers: range, folder: Path = folder) -> None:
                for number in numbers:
                    group = folder / "data" / str(number % 100)
                    group.mkdir(parents=True, exist_ok=True)
                    write(group, number)

            add(range(count))
            first, warm, added = launch(recipe, folder, "first"), [], []
            for turn in range(TURNS):
                warm.append(launch(recipe, folder, f"warm-{turn}")[0])
                add(range(count + 100 * turn, count + 100 * (turn + 1)))
                added.append(launch(recipe, folder, f"added-{turn}")[0])
            size = sum(path.stat().st_size for path in (folder / "cache").glob("*.*"))
            seconds = (f"{own:.1f}" for own in (first[0], median(warm), median(added)))
            ratio = median(added) / median(warm)
            print_row(title, *seconds, ratio, round(first[1]), round(size / 1e6))


def images() -> None:
    def write(folder: Path, number: int) -> None:
        pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((64, 64)).save(folder / f"{number}.jpg")

    compare("retrieval", {"10,000 images": 10_000, "100,000 images": 100_000}, write)


def audio() -> None:
    def write(folder: Path, number: int) -> None:
        wave = np.random.default_rng(number).integers(-3000, 3000, 160_000, dtype=np.int16)
        soundfile.write(folder / f"{number}.wav", wave, 16_000)

    compare("vae", {"1 hour": 360, "10 hours": 3600}, write)


def limits() -> None:
    measure(large_inputs.CASES)


def long_files() -> None:
    measure(large_inputs.LONG_FILES)


def first_step() -> None:
    """Seconds from a cold cache to the first step, on one and two processes with a core each."""
    print_row("Data", "One process", "Two", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        series, y = Path(scratch, "series.npz"), np.arange(5000) % 4
        np.savez(series, x=np.random.default_rng(0).normal(y[:, None], 3, (5000, 128)), y=y)
        sources = {"2,000 photographs": data("eurosat", "test.zip"), "5,000 series": series}
        for title, source in sources.items():
            one, two = (until_training(source, count) for count in (1, 2))
            print_row(title, round(one), round(two), f"{one / two:.2f}")


def until_training(source: Path, processes: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        run, started = Path(scratch, "run"), time.monotonic()
        config = ROOT / "accelerate_configs" / ("cpu.yaml", "multi_cpu.yaml")[processes - 1]
        line = ["accelerate", "launch", "--config_file", config, ROOT / "recipes/classifier.py"]
        line += ["--data", source, "--output", run]
        environment = os.environ | {"LOCKSTEP_CACHE": f"{scratch}/cache"}
        launcher = psutil.Popen(list(map(str, line)), env=environment)
        launcher.cpu_affinity(launcher.cpu_affinity()[:processes])  # which its children inherit
        while not (run / "run.json").exists():
            assert launcher.poll() is None
            time.sleep(0.05)
        seconds = time.monotonic() - started
        assert json.loads((run / "run.json").read_text())["hardware"]["processes"] == processes
        started_processes = [*launcher.children(recursive=True), launcher]
        for process in started_processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(started_processes, 10)
        return seconds


def measure(cases: dict[str, Callable[[Path], list[str]]]) -> None:
    print_row("Input", "Size (MB)", "Seconds", "Own memory (MB)", "Outcome")
    for title, prepare in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            arguments = prepare(folder)
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            seconds, peak, outcome = under_cap(arguments, folder)
            print_row(title, f"{size / 1e6:.1f}", round(seconds), round(peak / 1e6), outcome)


def under_cap(arguments: list[str], folder: Path) -> tuple[float, int, str]:
    """Run Python, and kill it if its own memory passes the cap."""
    environment = os.environ | {"LOCKSTEP_CACHE": str(folder / "cache"), "WANDB_MODE": "disabled"}
    started, peak, log = time.monotonic(), 0, folder / "log"
    with log.open("w") as file:
        command = [sys.executable, *arguments]
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                if (peak := max(peak, memory.rss - memory.shared)) > CAP_BYTES:
                    process.kill()
            time.sleep(0.05)
    last = log.read_text().splitlines()[-1]
    outcome = last if process.returncode or arguments[0] == "-c" else "Done"
    return time.monotonic() - started, peak, "Over the cap" if peak > CAP_BYTES else outcome


if __name__ == "__main__":
    choose(images, audio, limits, long_files, first_step)
