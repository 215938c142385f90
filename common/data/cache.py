"""Decoding files once, in parallel, into a memory-mapped `datasets` table."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Protocol, TypeVar

import datasets
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock

from common.core.batches import chunks
from common.core.console import progress
from common.core.errors import UserError
from common.core.storage import expand_home, replacing, writing
from common.data.files import File, Unreadable
from common.data.intake import or_default
from common.data.reading import Reading
from common.data.texts import Texts

Decode = Callable[[bytes], np.ndarray]

Item = TypeVar("Item")

FILES_AT_ONCE = 64


def cache_folder() -> Path:
    default = Path(datasets.config.HF_DATASETS_CACHE) / "lockstep"
    return expand_home(os.environ.get("LOCKSTEP_CACHE") or default)


def digest_of(*values: object) -> str:
    """Return a short digest of plain values, for a data fingerprint."""
    return sha256(repr(values).encode()).hexdigest()[:16]


class Fingerprinted(Protocol):
    def fingerprint(self) -> str: ...


def fingerprints(train: Fingerprinted, val: Fingerprinted | None) -> dict[str, str]:
    """Return a task's fingerprint. Test data shapes no run, so it is left out and may change."""
    return {"training": train.fingerprint(), "validation": val.fingerprint() if val else "none"}


class Arrays:
    """One decoded array for each file, as read-only views of the cache."""

    def __init__(self, path: Path) -> None:
        dataset = datasets.Dataset.from_file(str(path))
        table = dataset.data.table
        self.digests = Texts(table["digest"])
        """Of each file's content, so the same for a copy on another machine."""
        has_places = "place" in table.column_names
        self.places = table["place"].to_numpy() if has_places else np.arange(len(table))
        """Where each stands among the files that were asked for."""
        self._shapes = np.array(table["shape"].to_pylist())
        self._cells = table["values"]

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._cells[index].values.to_numpy().reshape(self._shapes[index])


Found = tuple[Arrays | None, dict[str, str]]
"""The files that could be decoded, if any, and what is wrong with each of the others."""


def decode_usable(
    items: Sequence[Item],
    file_of: Callable[[Item], File],
    decode: Decode,
    settings: str,
    reading: Reading | None = None,
) -> tuple[list[Item], Arrays]:
    """Decode the items' files, or find them in the cache. Return the usable items and the arrays.

    `settings` must name all that the result of `decode` depends on, its version included.
    """
    arrays, problems = _cached([file_of(item) for item in items], decode, settings)
    or_default(reading).set_aside(problems, has_others=arrays is not None)
    assert arrays is not None
    return [items[place] for place in arrays.places.tolist()], arrays


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a file of the cache against other commands."""
    with writing(path.parent, UserError):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _cached(files: Sequence[File], decode: Decode, settings: str) -> Found:
    identity = repr([settings, [file.stamp for file in files]])
    path = cache_folder() / f"{sha256(identity.encode()).hexdigest()[:32]}.arrow"
    if found := _open(path, files, decode):
        return found
    with locked(path):
        if found := _open(path, files, decode):  # another command made it while we waited
            return found
        problems: dict[str, str] = {}
        tables = _decode_all(files, decode, problems)
        if (first := next(tables, None)) is None:
            return None, problems
        with replacing(path) as partial, partial.open("wb") as stream:
            writer = ArrowWriter(stream=stream)
            for table in chain([first], tables):
                writer.write_table(table)
            writer.finalize(close_stream=False)
            stream.flush()
            os.fsync(stream.fileno())
        return Arrays(path), problems


def _open(path: Path, files: Sequence[File], decode: Decode) -> Found | None:
    """Open a cached table, if every file that it lacks still fails. A failure is never cached."""
    try:
        arrays = Arrays(path)
    except (OSError, pa.ArrowException):
        return None
    problems = {}
    for place in np.setdiff1d(np.arange(len(files)), arrays.places):
        if not isinstance(result := _decode(files[place], decode), str):
            return None
        problems[files[place].where] = result
    return arrays, problems


def _decode(file: File, decode: Decode) -> tuple[np.ndarray, str] | str:
    """Return the array and the content's digest, or a sentence on what is wrong."""
    try:
        content = file.read()
        return decode(content), sha256(content).hexdigest()[:16]
    except Unreadable as error:
        return f"{file.where} {error}"


def _decode_all(
    files: Sequence[File], decode: Decode, problems: dict[str, str]
) -> Iterator[pa.Table]:
    """Decode the files in threads: the decoders and the FFT release the interpreter's lock."""
    with (
        ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
        progress("Decoding", len(files)) as show,
    ):
        for run in chunks(len(files), FILES_AT_ONCE):
            results = dict(
                zip(run, pool.map(lambda at: _decode(files[at], decode), run), strict=True)
            )
            problems |= {files[at].where: r for at, r in results.items() if isinstance(r, str)}
            if decoded := [(at, *r) for at, r in results.items() if not isinstance(r, str)]:
                yield _table(decoded)
            show(run.stop, "files")


def _table(decoded: list[tuple[int, np.ndarray, str]]) -> pa.Table:
    places, arrays, digests = zip(*decoded, strict=True)
    offsets = np.cumsum([0, *(array.size for array in arrays)])
    values = pa.LargeListArray.from_arrays(offsets, np.concatenate([a.ravel() for a in arrays]))
    shapes = [array.shape for array in arrays]
    return pa.table({"values": values, "shape": shapes, "digest": digests, "place": places})
