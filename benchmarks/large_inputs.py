"""Generated inputs whose cost could grow too fast. Each writes its files, and gives the command."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile
from PIL import Image
from pyarrow import parquet
from running import ROOT

DRAW_HISTORY = """
import time
from pathlib import Path
from common.run.history import History
history = History(Path(), 10**9)
history.draw()
started = time.monotonic()
history.draw()
print(f"Opened for a resume; each drawing then takes {time.monotonic() - started:.1f} s")
"""


def training(recipe: str, data: str, *flags: str) -> list[str]:
    script = str(ROOT / "recipes" / f"{recipe}.py")
    return [script, "--data", data, "--output", "run", "--steps", "20", *flags]


def many_classes(folder: Path) -> list[str]:
    values = np.random.default_rng(0).standard_normal((600_000, 16), np.float32)
    np.savez(folder / "data.npz", x=values, y=np.arange(len(values)) // 3)
    return training("classifier", "data.npz", "--val-fraction", "0.01")


def soft_labels(folder: Path) -> list[str]:
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.ones(10_000), 1000).astype(np.float32)
    np.savez(folder / "data.npz", x=rng.standard_normal((1000, 32), np.float32), y=shares)
    return training("classifier", "data.npz")


def long_caption(folder: Path) -> list[str]:
    (folder / "data").mkdir()
    for number in range(20):
        wave = np.random.default_rng(number).uniform(-0.1, 0.1, 16_000)
        soundfile.write(folder / "data" / f"{number}.wav", wave, 16_000)
    rows = [f"{n}.wav,{'rain ' * (3 if n else 30_000)}\n" for n in range(20)]
    (folder / "data/metadata.csv").write_text("".join(["file_name,caption\n", *rows]))
    return training("captioning", "data", "--preset", "small")


def series_table(folder: Path) -> list[str]:
    rng = np.random.default_rng(0)
    numbers = np.array([f"{value:.4f}" for value in rng.standard_normal(10_000)], object)
    with (folder / "data.csv").open("w") as file:
        file.write("label," + ",".join(f"t{n}" for n in range(500)) + "\n")
        for row in range(82_500):
            file.write(f"{'abc'[row % 3]},{','.join(rng.choice(numbers, 500))}\n")
    return training("classifier", "data.csv", "--preset", "small")


def long_history(folder: Path) -> list[str]:
    with (folder / "metrics.jsonl").open("w") as file:
        for step, noise in enumerate(np.random.default_rng(0).random(2_000_000).tolist(), 1):
            row = {f"train/{name}": noise / step for name in ("loss", "lr", "grad_norm")}
            file.write(json.dumps({"step": step, **row}) + "\n")
    return ["-c", DRAW_HISTORY]


def dense_parquet(folder: Path) -> list[str]:
    files = pa.DictionaryArray.from_arrays(np.zeros(200_000, np.int32), [bytes(100_000)])
    table = pa.table({"image": pa.StructArray.from_arrays([files], ["bytes"])})
    parquet.write_table(table, folder / "data.parquet", store_schema=False)
    return training("moco", "data.parquet")


def retrieval_classes(folder: Path) -> list[str]:
    rng = np.random.default_rng(0)
    for label in range(20_000):
        (own := folder / "data" / str(label)).mkdir(parents=True)
        for number in range(3):
            Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                own / f"{number}.bmp"
            )
    return training("retrieval", "data")


def logger_file(folder: Path, rows: int) -> list[str]:
    values = np.random.default_rng(0).standard_normal((rows, 3))
    with (folder / "data.csv").open("w") as file:
        file.write("time,ax,ay,az,label\n")
        for row, (x, y, z) in enumerate(values.tolist()):
            file.write(
                f"{row / 50:.2f},{x:.3f},{y:.3f},{z:.3f},{('sit', 'run')[row // 3000 % 2]}\n"
            )
    return [str(ROOT / "recipes/classifier.py"), "inspect", "--data", "data.csv", "--window", "128"]


def long_recording(folder: Path, *flags: str) -> list[str]:
    """Two hours among clips of a second, which are all the test data too."""
    rng = np.random.default_rng(0)
    for number in range(21):
        (own := folder / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        with soundfile.SoundFile(own / f"{number}.wav", "w", 16_000, 1) as file:
            for _ in range(1 if number else 7200):
                file.write(rng.uniform(-0.1, 0.1, 16_000))
    return training("classifier", "data", "--test-data", "data", "--no-group-related", *flags)


LONG_FILES: dict[str, Callable[[Path], list[str]]] = {
    "`inspect` of a logger's 1,000,000 rows": partial(logger_file, rows=1_000_000),
    "Of 2,000,000 rows": partial(logger_file, rows=2_000_000),
    "A WAV of 2 hours among clips, `small`": lambda folder: long_recording(
        folder, "--preset=small"
    ),
    "The same, `auto`": long_recording,
}
CASES: dict[str, Callable[[Path], list[str]]] = {
    "200,000 classes of three short series": many_classes,
    "Soft labels over 10,000 classes, 1,000 examples": soft_labels,
    "One caption of 30,000 words": long_caption,
    "A CSV of 82,500 series": series_table,
    "A history of 2,000,000 rows": long_history,
    "Parquet that unpacks to 20 GB": dense_parquet,
    "Retrieval with 20,000 classes of three": retrieval_classes,
}
