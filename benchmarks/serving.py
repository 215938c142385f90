"""The time that a trained classifier takes: as a bare network, a predictor, ONNX and int8.

python benchmarks/serving.py RUN FOLDER_OR_ZIP_OF_IMAGES

Everything has one thread. The predictor's time is without what decoding the same files takes.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch
from running import print_row

from common import load_predictor
from common.data.reading import Reading
from common.data.sources.rows_by_split import all_rows, read_source
from common.vision.files import IMAGES

MANY, TURNS = 16, 7


def exported(run: str, folder: Path, *flags: str) -> Callable[[np.ndarray], Any]:
    command = [sys.executable, "-m", "common.tools.main", "export", run, "--output", str(folder)]
    subprocess.run([*command, *flags], check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda pixels: session.run(None, {"pixels": pixels})


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main(run: str, source: str) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    predictor = load_predictor(run)
    inputs = predictor.modality.inputs
    contents = [
        row.file.content() for row in all_rows(read_source(source, IMAGES, Reading()))[:MANY]
    ]
    pixels = inputs.framing.middle(np.stack([inputs.decode(own, 0) for own in contents]))
    with tempfile.TemporaryDirectory() as folder:
        whole, small = exported(run, Path(folder, "a")), exported(run, Path(folder, "b"), "--int8")
    ways: dict[str, Callable[[int], object]] = {
        "Decoding": lambda count: [inputs.decode(own, 0) for own in contents[:count]],
        "The bare network": lambda count: predictor.model(torch.from_numpy(pixels[:count])),
        "The predictor": lambda count: predictor.predict_proba(contents[:count]),
        "ONNX": lambda count: whole(pixels[:count]),
        "ONNX in int8": lambda count: small(pixels[:count]),
    }
    times: dict[tuple[str, int], list[float]] = {(w, n): [] for w in ways for n in (1, MANY)}
    for _ in range(TURNS):
        for (way, count), found in times.items():
            found.append(seconds_of(partial(ways[way], count)))
    medians = {key: median(found) for key, found in times.items()}
    for count in (1, MANY):
        medians["The predictor", count] -= medians["Decoding", count]
    print_row("Way", "Milliseconds for one", "Images a second for many")
    for way in ways:
        print_row(way, f"{1000 * medians[way, 1]:.2f}", f"{MANY / medians[way, MANY]:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
