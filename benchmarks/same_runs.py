"""Whether a change leaves every path of `auto` as it was: `same_runs.py OTHER_CHECKOUT`.

Both checkouts train each path for a few `--exact` steps, on generated data with tiny random
pretrained parts. It prints how far their weights and predictions lie apart.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))

from write_stored import RUNS, SHORT, predictions, write_data  # noqa: E402

PATHS = {name: command for name, command in RUNS.items() if name not in ("own", "streamed")}
PATHS |= {
    "one_shot": "classifier --data data/catalogue --backbone models/dinov2",
    "moco": "moco --width 2 --round-size 8 --queue-size 8 --group-size 2",
    "retrieval": "retrieval --width 2 --per-class 2 --cross-entropy-weight 0.3 --attention",
    "small_captioner": "captioning --data data/sounds --encoder small --width 2 --decoder-width 32",
}


def record(folder: Path) -> None:
    """Train every path with the `common` that is on the path, and keep its predictions."""
    from common.cli.catalogue import load_recipe

    with contextlib.chdir(folder):
        write_data()
        for photo in Path("data/photos").glob("*/[01].png"):
            product = Path("data/catalogue", photo.parent.name + photo.stem)
            product.mkdir(parents=True)
            (product / photo.name).write_bytes(photo.read_bytes())
        for name, command in PATHS.items():
            recipe, *flags = shlex.split(f"{command} {SHORT} --exact --output {name}")
            load_recipe(recipe)[0].main(flags, recipe)
            found = predictions(name.removeprefix("small_"), name)
            Path(name, "predictions.json").write_text(json.dumps(found))


def weight_gap(first: Path, second: Path) -> float:
    """Return the largest difference in the last checkpoints and in the exported weights."""
    gaps = []
    for name in ("checkpoints/step-00000004/model.safetensors", "model/model.safetensors"):
        before, after = (safetensors.numpy.load_file(run / name) for run in (first, second))
        assert before.keys() == after.keys(), before.keys() ^ after.keys()
        gaps += [np.abs(before[key] - after[key]).max(initial=0) for key in before]
    return float(max(gaps))


def compare(first: Path, second: Path) -> None:
    print("| Path | Largest difference of a weight | Predictions |")
    for name in PATHS:
        before, after = ((run / name / "predictions.json").read_text() for run in (first, second))
        verdict = "identical" if before == after else "DIFFERENT"
        print(f"| {name} | {weight_gap(first / name, second / name):g} | {verdict} |")


if __name__ == "__main__":
    if sys.argv[1] == "--record":
        record(Path(sys.argv[2]))
        sys.exit()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        for checkout, folder in ((Path(sys.argv[1]).resolve(), first), (ROOT, second)):
            settings = {"PYTHONPATH": str(checkout), "LOCKSTEP_CACHE": f"{folder}/cache"}
            settings |= {"WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1"}
            command = [sys.executable, __file__, "--record", folder]
            subprocess.run(command, env=os.environ | settings, check=True)
        compare(Path(first), Path(second))
