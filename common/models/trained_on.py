"""The digests of what a run has learned from, by which `evaluate` leaves those examples out."""

import io
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np

from common.core.console import notice
from common.core.storage import write_file

FILE, HELD_OUT = "trained_on.npy", "held_out.npy"
"""They lie in the run, and not in `model/`, which people publish."""


def _numbers(digests: Sequence[str]) -> np.ndarray:
    short = (blake2b(digest.encode(errors="replace"), digest_size=8).digest() for digest in digests)
    return np.frombuffer(b"".join(short), "<u8")


def write_digests(file: Path, digests: Sequence[str]) -> None:
    content = io.BytesIO()
    np.save(content, np.unique(_numbers(digests)))
    write_file(file, content.getvalue())


def _are_in(model_folder: Path, name: str, digests: Sequence[str]) -> np.ndarray:
    file = model_folder.resolve().parent / name
    return np.isin(_numbers(digests), np.load(file) if file.is_file() else [])


def are_seen(model_folder: Path, digests: Sequence[str]) -> np.ndarray:
    """Return which examples the run was trained, validated or tested on."""
    return _are_in(model_folder, FILE, digests) | _are_in(model_folder, HELD_OUT, digests)


def not_trained_on(model_folder: Path, digests: Sequence[str]) -> list[int]:
    """Return the examples to score. The training data itself is scored whole, and named so."""
    is_known = _are_in(model_folder, FILE, digests)
    if is_known.all():
        notice("The model was trained on all of these, so the figures say nothing of new data.")
        return list(range(len(digests)))
    if is_known.any():
        notice(f"Left out {is_known.sum():,} of {len(digests):,} examples, which were trained on.")
    return np.flatnonzero(~is_known).tolist()
