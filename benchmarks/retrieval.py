"""Train the retrieval recipe on public sets, and print the test figures.

python benchmarks/retrieval.py default|pretrained|memory|gallery|market_250|market

The last two need Market-1501 (Zheng et al. 2015), in the folder that MARKET_1501 names.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from running import ROOT, choose, command, data, peak_megabytes, print_row, train, zips

SCRIPT = sys.executable, ROOT / "recipes/retrieval.py"
REFINEMENTS = (["--dba", 10], ["--qe", 5], ["--dba", 10, "--qe", 5])


def default() -> None:
    _, results = train("retrieval", "omniglot", *zips("omniglot"))
    print_row("Recall@1", "MAP@R", "Seconds")
    print_row(results["test/recall_at_1"], results["test/map_at_r"], results["seconds"])


def pretrained() -> None:
    flags = *zips("cifar10"), "--backbone", "microsoft/resnet-50", "--image-size", 64
    flags = *flags, "--val-fraction", 0, "--steps", 150, "--preset", "small"
    print_row("Backbone", "Recall@1", "Untrained", "MAP@R", "Untrained", "Seconds")
    for title, switch in (("frozen", "--freeze-backbone"), ("tuned", "--no-freeze-backbone")):
        _, results = train("retrieval", f"cifar10-{title}", *flags, switch)
        names = [f"{w}test/{n}" for n in ("recall_at_1", "map_at_r") for w in ("", "untrained/")]
        print_row(title, *map(results.get, names), results["seconds"])


def memory() -> None:
    print_row("Batch", "Micro-batch", "Peak MB", "Ratio")
    flags = "--data", data("cifar10", "test.zip"), "--backbone", "resnet18", "--image-size", 32
    peaks = []
    for batch, micro in ((32, 32), (1024, 32), (1024, 1024)):
        sizes = "--batch-size", batch, "--micro-batch-size", micro
        peaks.append(peak_megabytes(*SCRIPT, *flags, *sizes, "--steps", 2, "--val-fraction", 0))
        print_row(batch, micro, peaks[-1], peaks[-1] / peaks[0])


def gallery() -> None:
    """Generated vectors stand in for embedded images."""
    run, _ = train("retrieval", "gallery", "--steps", 1)
    print_row("Gallery and queries", "Peak MB", "Seconds")
    for count in (1000, 100_000):
        file, started = Path(run, "gallery.npz"), time.monotonic()
        vectors = np.random.default_rng(0).standard_normal((count, 128), np.float32)
        np.savez(file, names=np.arange(count).astype(str), embeddings=vectors)
        files = "--gallery", file, "--query", file, "--output", run / "hits.csv"
        print_row(
            count, peak_megabytes(*SCRIPT, "search", run, *files), round(time.monotonic() - started)
        )


def find_people(people: int | None, *efforts: str) -> None:
    """Train on the first so many people, and search for as many others by the set's protocol."""
    source, folder = Path(os.environ["MARKET_1501"]), Path(f"runs/market-{people or 'all'}")
    for part in ("bounding_box_train", "bounding_box_test", "query"):
        files = sorted((source / part).glob("[0-9]*.jpg"))  # without -1, which is junk
        kept = sorted({file.name[:4] for file in files} - {"0000"})[:people]
        (folder / part).mkdir(parents=True, exist_ok=True)
        for file in files:
            if file.name[:4] in kept or not people:
                shutil.copy(file, folder / part)
    pattern = "--pattern", "{label}_c{group}s*"
    print_row("`--effort`", "Rank-1", "mAP", "Rank-1, re-ranked", "mAP, re-ranked", "Seconds")
    for effort in efforts:
        flags = "--data", folder / "bounding_box_train", *pattern, "--effort", effort
        run, results = train("retrieval", f"market-{effort}", *flags)
        gallery = run / "gallery"
        command(
            "retrieval", "index", run, "--data", folder / "bounding_box_test", "--output", gallery
        )
        evaluate = "retrieval", "evaluate", run, "--data", folder / "query", "--gallery", gallery
        found = (json.loads(command(*evaluate, *how)) for how in ([], ["--rerank"]))
        scores = [own[name] for own in found for name in ("recall_at_1", "mean_average_precision")]
        print_row(f"`{effort}`", *scores, results["seconds"])


def market_250() -> None:
    find_people(250, "quick", "standard")


def market() -> None:
    find_people(None, "standard")


if __name__ == "__main__":
    choose(default, pretrained, memory, gallery, market_250, market)
