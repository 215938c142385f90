"""What images without labels are good for.

python benchmarks/moco.py scratch|unlabelled|adapted|cifar10|groceries|student|states
"""

import shutil
import time
import zipfile
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
from running import choose, command, data, print_row, train, zips
from serving import exported, seconds_of
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

from common import load_model, load_predictor
from common.methods.moco.evaluation import explained
from common.methods.moco.simulator import Simulator
from common.vision.auto import DINOV2

POOL = data("eurosat", "unlabelled.zip")
POSITIONS = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1], "Acrobot-v1": [2, 3]}
"""Acrobot's are the cosine and sine of the angle between its two links, which no pixel shows."""


def scratch() -> None:
    """The vote is scikit-learn's, and shares no code with the recipe."""
    run, results = train("moco", "moco-cifar10", *zips("cifar10")[:2], "--preset", "small")
    sets = []
    for split in ("train", "test"):
        file = run / f"{split}.npz"
        command("moco", "embed", run, "--data", data("cifar10", f"{split}.zip"), "--output", file)
        with np.load(file) as arrays:
            sets.append((arrays["embeddings"], [name.split("/")[-2] for name in arrays["names"]]))
    accuracy = KNeighborsClassifier(20, metric="cosine").fit(*sets[0]).score(*sets[1])
    print_row("Accuracy", "Seconds")
    print_row(float(accuracy), results["seconds"])


@cache
def classified(*flags: object) -> tuple[Path, float]:
    run, results = train("classifier", "probe", *flags)
    return run, results["test/accuracy"]


def copied(archive: Path, names: list[str] | None = None) -> Path:
    folder = Path("runs", f"part-{time.time_ns()}")
    zipfile.ZipFile(archive).extractall(folder, names)
    return folder


def unlabelled() -> None:
    rows = [line.split(",") for line in data("eurosat", "withheld_labels.csv").read_text().split()]
    classes, rng = sorted({label for _, label in rows[1:]}), np.random.default_rng(0)
    skewed = [name for name, label in rows[1:] if rng.random() < 0.6 ** classes.index(label)]
    mixed = copied(POOL, [name for name, _ in rows[1:1001]])
    shutil.copytree(copied(data("cifar10", "test.zip")), mixed / "others")
    pools = {
        "All 8,000": POOL,
        "Skewed, 100 to 1": copied(POOL, skewed),
        "1,000, among 2,000 of CIFAR-10": mixed,
    }
    print_row("Unlabelled images", "Accuracy")
    print_row("None", classified(*zips("eurosat"))[1])
    for title, pool in pools.items():
        print_row(title, classified(*zips("eurosat"), "--unlabelled-data", pool)[1])


def compare(name: str, pool: Path, *labelled: object) -> None:
    run, results = train("moco", f"moco-{name}", "--data", pool)
    scores = classified(*labelled)[1], classified(*labelled, "--backbone", run)[1]
    print_row("Data", "The frozen default", "`--backbone RUN`", "Exported step")
    print_row(name, *scores, results["model_step"])


def adapted() -> None:
    compare("EuroSAT", POOL, *zips("eurosat"))


def cifar10() -> None:
    """All 10,000 images are the pool, and ten of each class have their label."""
    pool = data("cifar10", "train.zip")
    names = [name for name in zipfile.ZipFile(pool).namelist() if name.endswith(".jpg")]
    compare("CIFAR-10", pool, "--data", copied(pool, sorted(names)[::100]), *zips("cifar10")[2:])


def groceries() -> None:
    compare("Groceries", data("groceries", "train.zip"), *zips("groceries"), "--views", 0)


def milliseconds(run: Path) -> float:
    """For one image, in ONNX on one thread."""
    model, shape = exported(str(run), run / "onnx"), load_predictor(run).modality.framing.shape
    pixels = np.random.default_rng(0).integers(256, size=(1, *shape), dtype=np.uint8)
    return round(1000 * median(seconds_of(partial(model, pixels)) for _ in range(30)), 1)


def distil(pool: Path, *labelled: object) -> None:
    run, results = train("moco", "student", "--data", pool, "--teacher", DINOV2[0])
    size = load_model(run).framing.size
    ways: dict[str, list[object]] = {
        "The teacher": [],
        "The student": ["--backbone", run],
        "The student before it learned": ["--backbone", "mobilenet", "--image-size", size],
    }
    print_row("Backbone", "Accuracy", "Milliseconds")
    for title, flags in ways.items():
        classifier, accuracy = classified(*labelled, *flags)
        print_row(title, accuracy, f"{milliseconds(classifier):g}")
    print(f"Distilling took {results['seconds']} s.")


def student() -> None:
    distil(POOL, *zips("eurosat"))


def states() -> None:
    """The mean R² of the positions on new walks, by a linear map from so many known frames."""
    print_row(
        "Environment", "Exported step", "Known frames", "Exported", "Untrained", "PCA of the pixels"
    )
    for name, positions in POSITIONS.items():
        run, results = train("moco", name, "--env", name)
        start, _ = train(
            "moco", name, "--env", name, "--steps", 1, "--lr", 1e-12, "--round-size", 128
        )
        simulator = Simulator(name, "{}", 4, load_model(run).framing, seed=1)
        walks = np.concatenate([own for at in range(16) for own in simulator.walk(128, "new", at)])
        frames, truth = walks["frames"][:, 0], walks["state"][:, positions]
        features = [load_predictor(own).embed(frames).astype(float) for own in (run, start)]
        pixels = frames.reshape(len(frames), -1) / 255
        features.append(
            PCA(features[0].shape[1], random_state=0).fit(pixels[:1024]).transform(pixels)
        )
        for count in (16, 1024):
            draws = [np.arange(at, 1024, 1024 // count) for at in range(min(16, 1024 // count))]
            scores = [
                np.mean([explained(x[at], truth[at], x[1024:], truth[1024:]) for at in draws])
                for x in features
            ]
            print_row(name, results["model_step"], count, *(f"{score:.4f}" for score in scores))


if __name__ == "__main__":
    choose(scratch, unlabelled, adapted, cifar10, groceries, student, states)
