"""A prepared target as a file: numpy's .npz of a `Voice`'s arrays, which runs no code."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, get_type_hints
from zipfile import BadZipFile

import numpy as np

from common.core.errors import WrongInput
from common.methods.vae.conversion.converter import Voice
from common.methods.vae.conversion.high_band import Levels
from common.methods.vae.conversion.mels import MelVoice
from common.methods.vae.conversion.source_filter import AdaptedVoice

SUFFIX = ".voice"
FORMAT = 1
KINDS = {kind.__name__: kind for kind in (AdaptedVoice, MelVoice)}


def encode_voice(voice: Voice, model: str) -> bytes:
    """`model` is the digest of the weights, with which alone a voice has a meaning."""
    file, kind = io.BytesIO(), type(voice.in_band).__name__
    np.savez(file, format=FORMAT, model=model, kind=kind, **dict(_flat(voice, "")))
    return file.getvalue()


def is_voice(content: bytes) -> bool:
    """Tell one by the name of its archive's first member."""
    return content.startswith(b"PK") and content[30:40] == b"format.npy"


def decode_voice(content: bytes, name: str, model: str) -> Voice:
    try:
        arrays = dict(np.load(io.BytesIO(content)))
        is_newer, is_of_model = arrays["format"] > FORMAT, str(arrays["model"]) == model
        if is_of_model and not is_newer:
            in_band = _nested(KINDS[str(arrays["kind"])], arrays, "in_band.")
            return Voice(in_band, _nested(Levels, arrays, "high_band."))
    except (BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError):
        raise WrongInput(f"{name} is no prepared voice, or is damaged. Prepare it again.") from None
    cause = "by a newer Lockstep" if is_newer else "for another model"
    raise WrongInput(f"{name} was prepared {cause}. Prepare it again from the recordings.")


def _flat(record: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in record._asdict().items():
        if isinstance(value, tuple):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _nested(kind: Any, arrays: Mapping[str, np.ndarray], prefix: str) -> Any:
    def field(name: str, own: type) -> Any:
        if issubclass(own, tuple):
            return _nested(own, arrays, f"{prefix}{name}.")
        return float(arrays[prefix + name]) if own is float else arrays[prefix + name]

    return kind(*(field(name, own) for name, own in get_type_hints(kind).items()))
