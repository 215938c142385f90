"""The digests of what a run has learned from, by which `evaluate` leaves those examples out."""

import io
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np

from common.core.console import notice
from common.core.storage import write_file

FILE = "trained_on.npy"
"""It lies in the run, and not in `model/`, which people publish."""


def _numbers(digests: Sequence[str]) -> np.ndarray:
    short = (blake2b(digest.encode(errors="replace"), digest_size=8).digest() for digest in digests)
    return np.frombuffer(b"".join(short), "<u8")


def write_trained_on(run: Path, digests: Sequence[str]) -> None:
    content = io.BytesIO()
    np.save(content, np.unique(_numbers(digests)))
    write_file(run / FILE, content.getvalue())


def not_trained_on(model_folder: Path, digests: Sequence[str]) -> list[int]:
    """Return the examples to score. The training data itself is scored whole, and named so."""
    file = model_folder.resolve().parent / FILE
    is_known = np.isin(_numbers(digests), np.load(file) if file.is_file() else [])
    if is_known.all():
        notice("The model was trained on all of these, so the figures say nothing of new data.")
        return list(range(len(digests)))
    if is_known.any():
        notice(f"Left out {is_known.sum():,} of {len(digests):,} examples, which were trained on.")
    return np.flatnonzero(~is_known).tolist()
