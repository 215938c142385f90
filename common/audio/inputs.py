"""Sounds as a program has them, brought to exactly what training would make of their files."""

import io
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import soundfile
import torch
from torch import Tensor

from common.core.errors import WrongInput
from common.data.files.listing import Unreadable
from common.models.prediction import as_array, as_list, content_of, name_of

Decoded = TypeVar("Decoded")

EXPECTED = "a path, bytes, or (wave, rate) with a wave of (samples,) or (samples, channels)"
MAX_CHANNELS = 8
LOUDEST = 16
"""Floats stay near the range from -1 to 1. Far beyond, they are on an integer's scale."""


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], Real)


def each_sound(inputs: Any) -> list[Any]:
    """Return one sound or many as a list."""

    def is_one(value: Any) -> bool:
        return _is_pair(value) or isinstance(value, np.ndarray | Tensor) or hasattr(value, "read")

    return as_list(inputs, is_one)


def decode_sound(source: Any, number: int, decode: Callable[[bytes], Decoded]) -> Decoded:
    """Apply the decoder of files to a path, bytes or `(wave, rate)`."""
    name = name_of(source, number)
    content = content_of(source)
    if content is None and not _is_pair(source):
        is_wave = isinstance(source, np.ndarray | Tensor)
        problem = "a wave without its sample rate" if is_wave else f"a {type(source).__name__}"
        raise WrongInput(f"{name} is {problem}. Expected {EXPECTED}.")
    try:
        return decode(_as_wav(source[0], source[1], name) if content is None else content)
    except Unreadable as error:
        raise WrongInput(f"{name} {error}. Expected {EXPECTED}.") from None


def _as_wav(wave: Any, rate: float, name: str) -> bytes:
    wave = np.asarray(as_array(wave))
    if wave.ndim == 2 and len(wave) <= MAX_CHANNELS < wave.shape[1]:
        wave = wave.T
    if not wave.size or wave.ndim not in (1, 2) or wave[0].size > MAX_CHANNELS:
        raise WrongInput(f"{name} has the shape {wave.shape}. Expected {EXPECTED}.")
    if rate < 1000 or rate % 1:
        raise WrongInput(f"{name} has the rate {rate}. Expected samples a second, such as 16000.")
    if wave.dtype in (np.int16, np.int32):
        wave = wave / (np.iinfo(wave.dtype).max + 1.0)
    if wave.dtype.kind != "f" or np.abs(wave).max() > LOUDEST:
        raise WrongInput(
            f"{name} is {wave.dtype} from {wave.min()} to {wave.max()}. Expected floats from -1 to "
            "1, or int16 or int32 over their whole range."
        )
    file = io.BytesIO()
    soundfile.write(file, wave.astype(np.float32), int(rate), "FLOAT", format="WAV")
    return file.getvalue()


def sample_waves(rate: int) -> list[list[Tensor]]:
    """Generate batches of sweeps in noise, to trace and check an export with."""
    rng = np.random.default_rng(0)
    batches = []
    for count, seconds in ((2, 1.3), (1, 0.31), (3, 2.77), (1, 31.0)):
        time = np.arange(int(seconds * rate)) / rate
        sweeps = np.sin(rng.uniform(500, 5000, (count, 1)) * time * (1 + time))
        waves = 0.3 * sweeps * np.sin(5 * time) + rng.normal(0, 0.02, sweeps.shape)
        batches.append([torch.from_numpy(waves.astype(np.float32))])
    return batches
