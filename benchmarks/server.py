"""`lockstep serve` on loopback, beside the predictor's own batches.

python benchmarks/server.py RUN FOLDER_OR_ZIP_OF_IMAGES [REQUESTS]

The model has one thread on both sides, and the clients have the other core.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
from running import print_row, serve

from common import load_predictor
from common.data.reading import Reading
from common.data.sources.rows_by_split import all_rows, read_source
from common.vision.files import IMAGES

CLIENTS, TURNS, IMAGES_IN_A_TURN = 8, 3, 160


def main(run: str, source: str, requests: str = "5000") -> None:
    torch.set_num_threads(1)
    rows = all_rows(read_source(source, IMAGES, Reading()))[:IMAGES_IN_A_TURN]
    contents, predictor = [row.file.content() for row in rows], load_predictor(run)

    def ask(number: int) -> None:
        file = ("image", contents[number % len(contents)])
        client.post("predict", files={"file": file}).raise_for_status()

    def served(count: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, range(count)))
        return count / (time.perf_counter() - started)

    def direct() -> float:
        started = time.perf_counter()
        predictor.predict_proba(contents)
        return len(contents) / (time.perf_counter() - started)

    with serve(run) as (client, server):
        served(4 * CLIENTS)
        turns = [(served(len(contents)), direct()) for _ in range(TURNS)]
        before = server.memory_info().rss
        served(int(requests))
        after = server.memory_info().rss
    print_row("Served, a second", "The predictor", "Ratio", "MB before", f"After {int(requests):,}")
    rates = (f"{median(own):.1f}" for own in zip(*turns, strict=True))
    print_row(*rates, median(a / b for a, b in turns), round(before / 1e6), round(after / 1e6))


if __name__ == "__main__":
    main(*sys.argv[1:])
