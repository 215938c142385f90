"""Reads files in a process of its own: under a cap on memory, or into a shared cache."""

import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from common import Config, UserError
from common.audio.files import decode_audio
from common.data.examples import decode_usable
from common.data.files.listing import Unreadable, list_files
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.methods.vae.data.adain_features import contents
from common.run.migrations import stored_config
from common.series.inputs import read_series
from common.vision.files import open_image

READERS = {
    ".png": lambda path: open_image(path.read_bytes()),
    ".flac": lambda path: decode_audio(path, 16_000),
    ".wav": lambda path: list_files(path, Reading())[0].read(),
    ".zip": lambda path: list_files(path, Reading()),
    ".npz": lambda path: read_series(str(path), ReaderOptions(Reading())),
    ".yaml": lambda path: stored_config(Config, path),
    ".pkl": lambda path: contents(str(path)),
}


def limits(*paths):
    cap = psutil.Process().memory_info().vms + 200 * 10**6
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for path in paths:
        try:
            READERS[path.suffix](path)
            print("accepted")
        except (UserError, Unreadable) as error:
            print(error)


def cache(folder):
    decoded = []

    def decode(raw):
        if raw.decode() == os.environ.get("HANG_AT"):
            print("hanging", flush=True)
            time.sleep(600)
        decoded.append(raw)
        return np.array([int(raw)])

    print("started", flush=True)
    arrays = decode_usable(
        list_files(folder, Reading()), lambda file: file, decode, "numbers", Reading()
    )[1]
    print(
        f"decoded {len(decoded)}, sum {sum(arrays[at][0] for at in range(len(arrays)))}", flush=True
    )
    if "STAY" in os.environ:
        time.sleep(600)


globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
