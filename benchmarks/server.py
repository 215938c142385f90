"""`lockstep serve` on loopback, beside the predictor's own batches.

python benchmarks/server.py RUN FOLDER_OR_ZIP_OF_IMAGES [REQUESTS]

The model has one thread on both sides, and the clients have the other core.
"""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
import psutil
import torch
from running import print_row

from common import load_predictor
from common.data.reading import Reading
from common.data.sources.rows_by_split import all_rows, read_source
from common.vision.files import IMAGES

CLIENTS, TURNS, IMAGES_IN_A_TURN = 8, 3, 160


def main(run: str, source: str, requests: str = "5000") -> None:
    torch.set_num_threads(1)
    rows = all_rows(read_source(source, IMAGES, Reading()))[:IMAGES_IN_A_TURN]
    contents, predictor = [row.file.content() for row in rows], load_predictor(run)
    command = [sys.executable, "-m", "common.tools.main", "serve", run, "--port", "0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    server = psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
    address = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
    client = httpx.Client(base_url=address, timeout=60, trust_env=False)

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

    try:
        served(4 * CLIENTS)
        turns = [(served(len(contents)), direct()) for _ in range(TURNS)]
        before = server.memory_info().rss
        served(int(requests))
        after = server.memory_info().rss
    finally:
        server.terminate()
    print_row("Served, a second", "The predictor", "Ratio", "MB before", f"After {int(requests):,}")
    rates = (f"{median(own):.1f}" for own in zip(*turns, strict=True))
    print_row(*rates, median(a / b for a, b in turns), round(before / 1e6), round(after / 1e6))


if __name__ == "__main__":
    main(*sys.argv[1:])
