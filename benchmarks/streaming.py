"""Training from S3 on the loopback, with a cache of a tenth of the data. It needs rclone.

python benchmarks/streaming.py speed     # against the decoded local cache
python benchmarks/streaming.py weights   # processes, a kill, and one request in twenty failing
python benchmarks/streaming.py mixing    # CIFAR-10 sorted by class, against a full shuffle

The first two train ResNet-18 at 224 pixels, on generated JPEGs. The server shares the cores.
"""

import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from running import ROOT, choose, data, print_row
from s3_server import Relay, serving
from safetensors.numpy import load_file

from common.core.storage import read_json
from common.run.history import read_history

IMAGES, TURNS = 3000, 3
RESNET = ["--backbone=resnet18", "--image-size=224", "--val-fraction=0", "--log-every=1"]


def size_of(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


@contextmanager
def store() -> Iterator[tuple[Path, Relay, list[str]]]:
    """Yield a folder with images/, a server with their shards, and the flags that stream those."""
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        for number in range(IMAGES):
            (own := folder / "images" / str(number % 10)).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(256, size=(60, 80, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((500, 375)).save(own / f"{number}.jpg", quality=90)
        shards = folder / "store/bucket/shards"
        packing = ["pack", "--data", str(folder / "images"), "--output", str(shards)]
        subprocess.run([sys.executable, "-m", "common.tools.main", *packing], check=True)
        flags = ["--data=s3://bucket/shards", "--stream", f"--cache-gb={size_of(shards) / 1e10}"]
        print(f"{IMAGES:,} images in {size_of(shards) / 1e6:.0f} MB.")
        with serving(folder / "store") as relay:
            yield folder, relay, flags


def start(run: Path, flags: list[str], processes: int = 1, **more: str) -> subprocess.Popen[bytes]:
    config = ROOT / "accelerate_configs" / ("multi_cpu.yaml" if processes > 1 else "cpu.yaml")
    command = ["accelerate", "launch", f"--config_file={config}", f"--num_processes={processes}"]
    command += [str(ROOT / "recipes/classifier.py"), f"--output={run}", *flags]
    environment = {"LOCKSTEP_CACHE": f"{run}-cache", "WANDB_MODE": "disabled"} | more
    return subprocess.Popen(command, env=os.environ | environment, start_new_session=True)


def timed(run: Path, flags: list[str], **environment: str) -> tuple[float, float, int]:
    """Return the seconds to the end of the first step, the examples a second, and the most disk."""
    started, first, most = time.monotonic(), 0.0, 0
    process = start(run, [*RESNET, "--steps=20", *flags], 1, **environment)
    while process.poll() is None:
        if not first and read_history(run / "metrics.jsonl"):
            first = time.monotonic() - started
        most = max(most, size_of(Path(f"{run}-cache")))
        time.sleep(0.25)
    assert process.returncode == 0
    paces = [row["train/examples_per_second"] for row in read_history(run / "metrics.jsonl")[2:]]
    return first, len(paces) / sum(1 / pace for pace in paces), most


def speed() -> None:
    with store() as (folder, relay, flags):
        local = [f"--data={folder / 'images'}"]
        turns = [
            (
                timed(folder / f"stream-{turn}", flags, **relay.environment),
                timed(folder / f"local-{turn}", local, LOCKSTEP_CACHE=str(folder / "cache")),
            )
            for turn in range(TURNS)
        ]
    ratios = sorted(ours[1] / theirs[1] for ours, theirs in turns)
    print_row("First step (s)", "Most disk (MB)", "Bound (MB)", "Speed", "From", "To")
    first, most = (max(ours[at] for ours, _ in turns) for at in (0, 2))
    bound = 1e3 * float(flags[-1].partition("=")[2])
    print_row(first, most / 1e6, bound, median(ratios), ratios[0], ratios[-1])


def weights() -> None:
    with store() as (folder, relay, flags):
        flags += [*RESNET, "--exact", "--steps=8", "--save-every=2"]
        flags += ["--batch-size=12", "--micro-batch-size=4"]
        environment = relay.environment | {"OMP_NUM_THREADS": "1"}
        print_row("Run", "Processes", "Failed requests", "Largest difference of a weight")
        for name, count in (("one", 1), ("two", 2), ("three", 3), ("killed", 2), ("failing", 1)):
            run, relay.fails_every = folder / name, 20 if name == "failing" else 0
            if name == "killed":
                process = start(run, flags, 1, **environment)
                while not list(run.glob("checkpoints/step-*")) and process.poll() is None:
                    time.sleep(0.05)
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            assert start(run, flags, count, **environment).wait() == 0
            ours, first = (
                load_file(own / "model/model.safetensors") for own in (run, folder / "one")
            )
            difference = max(np.abs(ours[key] - first[key]).max() for key in first)
            counts = [
                own["hardware"]["processes"] for own in read_json(run / "run.json")["launches"]
            ]
            print_row(name, counts, relay.counts["faults"], f"{difference:g}")


def mixing() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        zipfile.ZipFile(data("cifar10", "train.zip")) as zipped,
    ):
        folder, names = Path(name), sorted(n for n in zipped.namelist() if n.endswith(".jpg"))
        (folder / "sorted").mkdir()
        for number, some in enumerate(np.array_split(names, 20)):
            with tarfile.open(folder / "sorted" / f"train-{number:04d}.tar", "w") as archive:
                for own in map(str, some):
                    member = tarfile.TarInfo(own)
                    member.size = len(content := zipped.read(own))
                    archive.addfile(member, BytesIO(content))
        flags = [
            "--preset=small",
            "--steps=1000",
            "--val-fraction=0",
            f"--data={folder / 'sorted'}",
        ]
        flags.append(f"--test-data={data('cifar10', 'test.zip')}")
        orders = {
            "A full shuffle": [],
            "Streamed": ["--stream"],
            "One block at a time": ["--stream", "--shuffle-blocks=1"],
        }
        print_row("Order", "Test accuracy of each seed")
        for title, more in orders.items():
            runs = [folder / f"{title}-{seed}" for seed in range(2)]
            jobs = [
                start(run, [*flags, *more, f"--seed={seed}"], OMP_NUM_THREADS="1")
                for seed, run in enumerate(runs)
            ]
            assert not any([job.wait() for job in jobs])
            print_row(title, *(read_json(run / "results.json")["test/accuracy"] for run in runs))


if __name__ == "__main__":
    choose(speed, weights, mixing)
