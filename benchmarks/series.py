"""The classifier on series: its accuracy, its time beside aeon's, and where a network pays.

python benchmarks/series.py accuracy|speed
"""

import csv
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from running import choose, data, print_row

from common import fit
from common.core.console import quietly
from common.core.evaluation import Evaluator, evaluating
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading, with_reading
from common.methods.classifier import load
from common.methods.classifier.evaluation import predict_probabilities
from common.series.inputs import read_series
from recipes import classifier

SEEDS = (0, 1, 2)
EARLIER = ("GunPoint", "ItalyPowerDemand", "ArrowHead", "OSULeaf", "ECG200", "JapaneseVowels")


def published() -> dict[str, dict[str, str]]:
    with data("ucr", "published.csv").open() as file:
        return {row["set"]: row for row in csv.DictReader(file)}


def run(source: Path, *flags: object) -> dict[str, Any]:
    """Train and test as the command does, in this process. Return the results and the seconds."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        started = time.perf_counter()
        words = ["--data", source, "--output", Path(folder, "run"), *flags]
        config = classifier.recipe.parse(list(map(str, words)))
        output = fit(config, classifier.build, owns_process=True)
        seconds = time.perf_counter() - started
        return json.loads((output / "results.json").read_text()) | {"seconds": seconds}


def accuracy() -> None:
    theirs = published()
    archives = [{name: data("ucr", f"{name}.zip") for name in theirs}]
    archives.append({name: data("timeseries", name) for name in EARLIER})
    for sources in archives:
        print_row("Set", *(f"Seed {s}" for s in SEEDS), "Mean", "Calibration error", "Published")
        rows = []
        for name, source in sources.items():
            runs = [run(source, "--seed", seed) for seed in SEEDS]
            scores = [results["test/accuracy"] for results in runs]
            error = mean(results["test/calibration_error"] for results in runs)
            rows.append([*scores, mean(scores), error])
            print_row(name, *rows[-1], theirs.get(name, {}).get("MultiRocket-Hydra", ""))
        print_row("Mean", *(f"{value:.4f}" for value in np.mean(rows, axis=0)), "")


def run_peer(make: Callable[[], Any], source: Path) -> dict[str, Any]:
    """Fit and test one of aeon's classifiers. Reading the files is not counted."""
    parts = read_series(str(source), ReaderOptions(Reading()))
    x, y = {}, {}
    for name, items in parts.items():
        x[name] = np.stack([item.values.T for item in items])
        y[name] = np.array([next(iter(item.label)) for item in items])
    started = time.perf_counter()
    score = make().fit(x["train"], y["train"]).score(x["test"], y["test"])
    return {"test/accuracy": score, "seconds": time.perf_counter() - started}


def run_method(source: Path, *flags: object) -> dict[str, Any]:
    """Do only what aeon does: from series in memory to test labels, with no run folder."""
    config = classifier.recipe.parse(list(map(str, ["--data", source, *flags])))
    config = with_reading(config)
    with quietly():
        data = load(config)  # which `build` then finds read
        modality, scheme, splits = data.parts.modality, data.parts.scheme, data.splits
        started = time.perf_counter()
        task = classifier.build(config)
        assert splits.test and task.weights.start
        evaluator = Evaluator(torch.device("cpu"), config.seed)
        task.weights.start(evaluator)
        with evaluating(task.model):
            found = predict_probabilities(modality, scheme, task.model, evaluator, splits.test)
    score = np.mean(found.argmax(1) == scheme.truth(splits.test).argmax(1))
    return {"test/accuracy": float(score), "seconds": time.perf_counter() - started}


def speed() -> None:
    from aeon.classification import convolution_based as aeon

    torch.set_num_threads(1)
    contenders: dict[str, Callable[[Path], dict[str, Any]]] = {
        "MiniRocket": partial(run_peer, partial(aeon.MiniRocketClassifier, random_state=0)),
        "rocket, in memory": lambda source: run_method(source, "--network", "rocket"),
        "rocket, a whole run": lambda source: run(source, "--network", "rocket"),
        "MultiRocket-Hydra": partial(
            run_peer, partial(aeon.MultiRocketHydraClassifier, random_state=0)
        ),
        "auto, in memory": lambda source: run_method(source, "--network", "fixed"),
        "auto, a whole run": run,
    }
    for contender in contenders.values():  # which imports, and lets numba compile
        contender(data("timeseries", "GunPoint"))
    found: dict[str, list[dict[str, Any]]] = {title: [] for title in contenders}
    for name in published():
        for title, contender in contenders.items():
            found[title].append(contender(data("ucr", f"{name}.zip")))
    print_row("Method", "Mean accuracy", "Seconds for all sets")
    for title, runs in found.items():
        score = mean(results["test/accuracy"] for results in runs)
        print_row(title, f"{score:.4f}", f"{sum(results['seconds'] for results in runs):.1f}")


if __name__ == "__main__":
    choose(accuracy, speed)
