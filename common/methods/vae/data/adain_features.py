"""Spectrograms that AdaIN-VC's own preprocessing has made, with their index of segments."""

import io
import json
import math
import pickle
import pickletools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from common.audio.spectrogram import SILENCE, LogMel
from common.core.cache_folder import CACHE_REMEDY, cache_folder, digest_of, locked
from common.core.console import notice
from common.core.errors import UserError, first_few, first_line
from common.core.storage import expand_home, replacing
from common.data.files.listing import File, Unreadable, local_file
from common.data.rows import Row
from common.data.sources.opening import missing_path_message

# Reading a pickle of plain containers and arrays of numbers, without running anything in it.
#
# NumPy's own unpickling trusts what a file says of a dtype and its memory. So its classes are never
# called: stand-ins note what the file says, and an array is made from that after it is checked.


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.order = "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, content = state[-4:]
        self.value = _array(content, dtype, shape, "F" if is_fortran else "C")


def _array(content: Any, dtype: _Dtype, shape: Any = (), order: str = "C") -> np.ndarray:
    if not re.fullmatch(r"[<>|=][fiub][1248]", code := dtype.order + dtype.code):
        raise ValueError(f"it has an array of {dtype.code}, not of numbers")
    values = np.frombuffer(_bytes(content) if isinstance(content, str) else content, code)
    if values.size != math.prod(shape):
        raise ValueError("an array's shape does not fit its values")
    return values.reshape(shape[::-1]).T if order == "F" else values.reshape(shape)


def _bytes(text: str = "", _: str = "") -> bytes:
    """Return the bytes that protocol 2 stores as Latin-1 text."""
    return text.encode("latin-1")


ALLOWED = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, content: _array(content, dtype),
    ("numpy.core.numeric", "_frombuffer"): _array,
    ("collections", "OrderedDict"): dict,
    ("_codecs", "encode"): _bytes,
    ("__builtin__", "bytes"): _bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not (found := ALLOWED.get((module.replace("._core.", ".core."), name))):
            raise ValueError(f"it would call {module}.{name}")
        return found


def load_arrays(content: bytes, where: str) -> dict[str, np.ndarray]:
    """Read a pickled dict of name -> array."""
    try:
        # This pass refuses lengths and numbers that would make the next one reserve memory.
        for count, (code, argument, _) in enumerate(pickletools.genops(content)):
            if "PUT" in code.name and int(argument or 0) > count:
                raise ValueError("it is damaged")
        loaded = _Unpickler(io.BytesIO(content), encoding="latin-1").load()
        if not isinstance(loaded, dict):
            raise ValueError("it holds no dict")
        arrays: dict[str, Any] = {
            name: a.value if isinstance(a, _Array) else a for name, a in loaded.items()
        }
        if not all(isinstance(n, str) and isinstance(a, np.ndarray) for n, a in arrays.items()):
            raise ValueError("it holds other things")
    except Exception as error:  # a damaged pickle raises errors of every kind
        raise UserError(
            f"{where} is not a pickle of names and NumPy arrays: {first_line(error)}. Nothing in "
            f"it was run. Save it again as a plain dict."
        ) from None
    return arrays


# Spectrograms that AdaIN-VC's own preprocessing has made, with their index of segments.

# The constants of preprocess/tacotron/ in the code of Chou, Yeh and Lee (2019).
THEIR_FEATURES = dict(
    sample_rate=24_000, fft_size=2048, hop_size=300, window_size=1200, min_hertz=0, max_hertz=12_000
)  # fmt: skip
FEATURES_STAMP = "features:"
"""How the stamp of a file begins whose bytes are for `decode_features`."""
RANGE_DB = 100
TOP_DB = 20
PRE_EMPHASIS = 0.97


def is_features(source: object) -> bool:
    """Whether a source is a pickle of AdaIN-VC's features, and no recordings."""
    return str(source).lower().endswith((".pkl", ".pickle"))


def _file(source: str) -> File:
    path = expand_home(source)
    if not path.is_file():
        raise UserError(missing_path_message(source))
    return local_file(path, path.name)


def _load(file: File) -> dict[str, np.ndarray]:
    return load_arrays(file.content(), file.where)


def contents(source: str) -> tuple[list[str], int]:
    """Return the utterances' names and the number of mels, cached since a pickle is read whole."""
    file = _file(source)
    path = cache_folder() / f"{digest_of('features 1', file.stamp)}.json"
    with locked(path):
        with suppress(OSError, ValueError):
            names, mels = json.loads(path.read_bytes())
            return names, mels
        arrays = _load(file)
        widths = [array.shape[1] for array in arrays.values() if array.ndim == 2]
        if not widths:
            raise UserError(
                f"{source} holds no array of (frames, mels). Give AdaIN-VC's train.pkl."
            )
        found = sorted(arrays), int(np.median(widths))
        with replacing(path, remedy=CACHE_REMEDY) as partial_path:
            partial_path.write_text(json.dumps(found))
        return found


def feature_rows(source: str, features: LogMel) -> list[Row]:
    """Present each utterance as a file of log-mels. Its name starts with its speaker."""
    file = _file(source)
    (names, mels) = contents(source)
    if mels != features.mels:
        raise UserError(f"{source} has {mels} mels, and the run has --mels {features.mels}.")
    statistics = Path(file.where).with_name("attr.pkl")
    restore, stamp = _restoring(statistics, features)
    stamp = f"{FEATURES_STAMP}{digest_of(file.stamp, stamp)}:"
    arrays = cache(partial(_load, file))
    lock = Lock()

    if not statistics.is_file() and _are_standardised(list(arrays().values())[:50], mels):
        raise UserError(
            f"{source} holds standardised values, from which no sound can be made without their "
            f"mean and std. Put AdaIN-VC's {statistics.name} beside it."
        )

    def read(name: str) -> bytes:
        with lock:
            array = arrays()[name]
        if array.shape[1:] != (mels,) or not len(array) or not np.isfinite(array).all():
            raise Unreadable(f"is not (frames, {mels}) finite numbers, but {array.shape}")
        content = io.BytesIO()
        np.save(content, restore(array).clip(SILENCE, 1e4).astype(np.float16, order="C"))
        return content.getvalue()

    return [
        Row(
            File(name, f"{source}, {name},", stamp + name, partial(read, name)),
            {},
            speaker[0] if (speaker := re.match(r"[^/_-]+(?=[/_-])", name)) else "",
        )
        for name in names
    ]


def _are_standardised(arrays: list[np.ndarray], mels: int) -> bool:
    """Log-mels of speech have a mean far below 0."""
    frames = [array for array in arrays if array.shape[1:] == (mels,)]
    return bool(frames) and abs(float(np.concatenate(frames).mean())) < 0.3


def decode_features(content: bytes) -> np.ndarray:
    """Read one recording's stored features."""
    return np.load(io.BytesIO(content))


def _restoring(path: Path, features: LogMel) -> tuple[Callable[[np.ndarray], np.ndarray], str]:
    """Return the function that turns their decibels into our log-mels, and a stamp of it."""
    if not path.is_file():
        notice(f"There is no {path}, so the values are taken for log10 mels as they are.")
        return np.asarray, "as they are"
    file = local_file(path, path.name)
    statistics = _load(file)
    if {statistics.get(name, np.empty(0)).shape for name in ("mean", "std")} != {(features.mels,)}:
        raise UserError(f"{path} must hold a mean and a std of {features.mels} mels. Replace it.")
    filters = features.filters
    response = np.abs(1 - PRE_EMPHASIS * np.exp(-1j * np.linspace(0, np.pi, filters.shape[1])))
    emphasis = np.log10((filters @ response + 1e-12) / (filters.sum(1) + 1e-12))

    def restore(array: np.ndarray) -> np.ndarray:
        scaled = array * statistics["std"] + statistics["mean"]
        levels = ((scaled - 1) * RANGE_DB + TOP_DB) / 20 - emphasis
        return np.where(scaled > 1e-4, levels, SILENCE)  # at 0 they cut off whatever was softer

    return restore, file.stamp


def read_index(source: str, lengths: dict[str, int], taught: Sequence[str]) -> np.ndarray:
    """Read the segments as (segments, 2): a place in the training recordings, and a start frame."""
    try:
        pairs = json.loads(_file(source).read())
        if not all(type(name) is str and type(start) is int for name, start in pairs):
            raise ValueError("it holds other things")
    except (Unreadable, ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"--index {source} is not a JSON list of [name, start frame] pairs: "
            f"{first_line(error)}."
        ) from None
    for name, start in pairs:
        if not 0 <= start < lengths.get(name, np.inf):
            raise UserError(
                f"--index {source} starts a segment at frame {start}, outside {name}. Give the "
                "index that was made for this data."
            )
    if lost := sorted({name for name, _ in pairs} - lengths.keys()):
        notice(
            f"Warning: {len(lost):,} utterances of {source} are not in the data: {first_few(lost)}."
        )
    places = {name: place for place, name in enumerate(taught)}
    if not (kept := [(places[name], start) for name, start in pairs if name in places]):
        raise UserError(f"--index {source} names no training utterance. Give the index of --data.")
    return np.array(kept)
