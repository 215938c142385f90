"""A real server on loopback, and small runs of every recipe for it to serve."""

import socket
import threading
from contextlib import contextmanager

import httpx
import numpy as np
import soundfile
from generated import RATE, STEPS, beep, wave
from harness import write_table

from common import load_predictor
from common.tools.serving.app import make_server
from common.tools.serving.guard import Limits
from common.tools.serving.serve import service_of

MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def serving(
    run, gallery=None, token=None, max_bytes=10**7, max_waiting=32, change=None, patience=30
):
    predictor = load_predictor(run)
    service = service_of(predictor, gallery)
    if change:
        change(service)
    limits = Limits("127.0.0.1", token, max_bytes, max_waiting, patience)
    server = make_server(service, predictor.exported, limits)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def post(client, *paths, **options):
    files = [("file", (path.name, path.read_bytes())) for path in paths]
    return client.post("/predict", files=files, **options)


def long_beeps(path):
    """Eight seconds of hiss, with a low tone in the second one and a high tone in the sixth."""
    rng = np.random.default_rng(3)
    sound = rng.normal(0, 0.002, 8 * RATE)
    sound[RATE : 2 * RATE], sound[5 * RATE : 6 * RATE] = beep("low", rng), beep("high", rng)
    soundfile.write(path, sound, RATE)
    return path


def waves_with(path, **rows):
    """A table of twelve series, in which `row_N` replaces the cells of a spreadsheet's row N."""
    rng = np.random.default_rng(1)
    cells = [list(wave(rng, (0.3, 0.9)[number % 2])) for number in range(12)]
    for name, row in rows.items():
        cells[int(name.removeprefix("row_")) - 2] = row
    return write_table(path, STEPS, *cells)
