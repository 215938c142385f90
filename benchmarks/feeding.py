"""What the host can feed to a device, and what each path asks of the device. It needs no GPU.

    python benchmarks/feeding.py views|jpegs|launches|predict|start

`views` and `jpegs` replace the model by one that costs nothing. `launches` counts on the emulated
CUDA device of the tests, with random weights. The others are wall-clock times, so run them alone.
`scale.py first_step` times the start on two processes.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from contests import auto
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from running import ROOT, choose, data, new_folder, print_row, unpacked
from torch import Tensor, nn

from common.core.evaluation import Evaluator
from common.core.randomness import generator
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading, ReadingFlags
from common.distributed.accelerator import keep_freed_memory
from common.embedding.examples import embed_examples
from common.methods.classifier.evaluation import predict_logits
from common.vision.modality import ImageModality
from common.vision.settings import ImageSettings

CPU = torch.device("cpu")
VIEWS = {"min_crop": 0.3, "flip": 0.5, "jitter": 0.15}


class Free(nn.Module):
    """A model that costs nothing."""

    def forward(self, values: Tensor) -> Tensor:
        return values[:, 0, 0].float()


def photographs(count: int, size: tuple[int, int] | None = None) -> Path:
    """Return a folder of grocery photographs. Enlarged ones get a camera's grain."""
    folder = unpacked(data("groceries", "train.zip"))
    files = sorted(folder.rglob("*.jpg"))
    kept = set(files[:: max(1, len(files) // count)][:count])
    for number, file in enumerate(files):
        if file not in kept:
            file.unlink()
        elif size:
            pixels = np.asarray(Image.open(file).convert("RGB").resize(size))
            grain = generator(0, "grain", number).normal(0, 3, (*pixels.shape[:2], 1))
            Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(file, quality=90)
    return folder


def read(folder: Path, cache_gb: float = 20, **settings: Any) -> tuple[ImageModality, ExampleSet]:
    os.environ["LOCKSTEP_CACHE"] = str(new_folder().absolute())
    keep_freed_memory()  # as the command line does
    modality = ImageModality(ImageSettings(image_size=224, width=1, **VIEWS, **settings))
    options = ReaderOptions(Reading(ReadingFlags(cache_gb=cache_gb)))
    return modality, modality.read_all(str(folder), options)


def print_rate(title: str, count: int, work: Callable[[], object]) -> None:
    """Print the pictures for each second of a core, and for each second on the clock."""
    cpu, wall = time.process_time(), time.monotonic()
    work()
    seconds = time.process_time() - cpu, time.monotonic() - wall
    print_row(title, *(f"{count / second:,.0f}" for second in seconds))


def encode(modality: ImageModality, examples: ExampleSet, views: int = 0) -> None:
    encoder = modality.frozen_encoder(model := Free(), model, "free")
    FrozenFeatures(encoder, examples, views).fill(Evaluator(CPU, 0))


def views() -> None:
    modality, examples = read(photographs(1000))
    encode(modality, examples)
    print_row("Views of 224 pixels for a probe", "A second for each core", "A second")
    print_rate("Made on the CPU", 4 * len(examples), lambda: encode(modality, examples, 4))

    def load_for_a_gpu() -> None:
        for start in range(0, len(examples), 250):
            some = examples.take(range(start, min(start + 250, len(examples))))
            modality.batch(some, [generator(0, "view", i) for i in range(len(some))], defer=True)

    print_rate("The host's part, where a GPU makes them", len(examples), load_for_a_gpu)


def jpegs() -> None:
    folder = photographs(300, (1632, 1224))
    kilobytes = median(file.stat().st_size for file in folder.rglob("*.jpg")) / 1e3
    title = f"JPEGs of 2 megapixels and {kilobytes:.0f} kB, beyond the cache"
    print_row(title, "A second for each core", "A second")
    modality, examples = read(folder, cache_gb=1e-6)
    evaluator = Evaluator(CPU, 0)
    generators = [generator(0, "view", index) for index in range(len(examples))]
    passes: dict[str, Callable[[], object]] = {
        "Encoding and summing": lambda: encode(modality, examples),
        "Validation and `predict`": lambda: predict_logits(modality, Free(), evaluator, examples),
        "`embed` and `index`": lambda: embed_examples(Free(), modality, examples, evaluator),
        "Training's loader, for a GPU": lambda: modality.batch(examples, generators, defer=True),
    }
    for name, work in passes.items():
        print_rate(name, len(examples), work)
    modality, examples = read(folder, cache_gb=1e-6, fast_jpeg=False)
    print_rate("Encoding, with `--no-fast-jpeg`", len(examples), passes["Encoding and summing"])


def emulated(commands: list[list[object]]) -> list[dict[str, Any]]:
    Path("plan.json").write_text(json.dumps([shlex.join(map(str, words)) for words in commands]))
    program = ROOT.absolute() / "tests/emulator/commands.py"
    environment = os.environ | {"ACCELERATE_MIXED_PRECISION": "bf16", "LOCKSTEP_CACHE": "cache"}
    subprocess.run(
        [sys.executable, program, "plan.json", "costs.json"], check=True, env=environment
    )
    return json.loads(Path("costs.json").read_text())


def launches() -> None:
    """DINOv2-small's twelve layers, narrow and on tiny pictures, which changes no count."""
    with chdir(new_folder()):
        flags = auto.photographs(1000, is_toy=True, toy_layers=12)
        fine_tuning = [*flags, "--no-freeze-backbone", "--views=0", "--steps=3"]
        large = [*fine_tuning, "--layer-groups=4"]
        probe, small, large_step = emulated(
            [
                ["classifier", *flags, "--freeze-backbone", "--views=4", "--steps=3"],
                ["classifier", *fine_tuning],
                ["classifier", *large, "--batch-size=64"],
            ]
        )
    print_row("Work", "Launches", "Syncs", "Launches for each picture")
    solved = probe["probes"][0]
    title = "Encoding 1,000 photographs and 4 views, and solving the probe"
    print_row(title, solved["launches"], solved["syncs"], f"{solved['launches'] / 5000:.1f}")
    for title, cost, pictures in (
        ("A step of fine-tuning a small set: 32 pictures", small, 32),
        ("A step of a large set, 64 pictures for each process", large_step, 64),
    ):
        step = cost["steps"][-1]
        print_row(title, step["launches"], step["syncs"], f"{step['launches'] / pictures:.1f}")


def seconds_of(*words: object, processes: int = 1) -> float:
    """Time a command, under a config of so many processes with a thread each, on an empty cache."""
    config = ROOT / "accelerate_configs" / ("multi_cpu.yaml" if processes > 1 else "cpu.yaml")
    home = new_folder().absolute()
    (home / "accelerate").mkdir()
    shutil.copy(config, home / "accelerate/default_config.yaml")
    environment = {"HF_HOME": home, "HF_HUB_CACHE": HF_HUB_CACHE, "OMP_NUM_THREADS": 1}
    environment["LOCKSTEP_CACHE"] = home / "cache"
    started = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "common.tools.main", *map(str, words)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        check=True,
    )
    return time.monotonic() - started


def predict() -> None:
    run, pictures = new_folder(), unpacked(data("eurosat", "test.zip"))
    quick = "--effort=quick", "--views=0", "--image-size=112"
    seconds_of("classifier", "--data", photographs(250), *quick, "--output", run)
    tables = {count: new_folder() / "predictions.csv" for count in (1, 2)}

    def seconds(processes: int) -> float:
        flags = "--data", pictures, "--output", tables[processes]
        return seconds_of("classifier", "predict", run, *flags, processes=processes)

    one, two = seconds(1), seconds(2)
    print_row("Work", "One process, s", "Two, s", "Gain")
    title = "`predict` of 2,000 photographs, at 112 pixels"
    print_row(title, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}")
    assert tables[1].read_bytes() == tables[2].read_bytes()


def start() -> None:
    def wait(*words: str, for_a_line: bool = False) -> float:
        started = time.monotonic()
        with subprocess.Popen(
            [sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            assert process.stderr
            process.stderr.readline() if for_a_line else process.communicate()
            return time.monotonic() - started

    lockstep = "-m", "common.tools.main"
    sides: dict[str, Callable[[], float]] = {
        "Importing torch": lambda: wait("-c", "import torch"),
        "`classifier --help`": lambda: wait(*lockstep, "classifier", "--help"),
        "`vae --help`": lambda: wait(*lockstep, "vae", "--help"),
        "Training's first line": lambda: wait(
            *lockstep,
            "classifier",
            "--data=absent.npz",
            f"--output={new_folder()}",
            for_a_line=True,
        ),
    }
    turns = [{title: side() for title, side in sides.items()} for _ in range(7)]
    seconds = {title: median(turn[title] for turn in turns) for title in sides}
    print_row("Work", "Seconds", "Against importing torch")
    for title, value in seconds.items():
        print_row(title, f"{value:.2f}", f"{value / seconds['Importing torch']:.2f}")


if __name__ == "__main__":
    choose(views, jpegs, launches, predict, start)
