"""Audio files of any rate and channel count, as mono float32 at one rate."""

import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from common.data.files.listing import Unreadable, diagnose
from common.data.rows import Kind

READABLE = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".oga",
    ".opus",
    ".aif",
    ".aiff",
    ".aifc",
    ".au",
    ".caf",
    ".w64",
    ".sph",
)
# These count as audio too, so that they are reported and not silently left out.
NEEDS_CONVERTING = (".m4a", ".aac", ".wma", ".webm", ".amr")
AUDIO = Kind("audio", READABLE + NEEDS_CONVERTING)

BLOCK_FRAMES = 1 << 16
LONGEST_HOURS = 6
LOWEST_RATE = 100
LOUDEST = 1e10
"""Samples usually stay within 1, and some tools write floats on the scale of 32-bit integers."""
UNKNOWN_LENGTH = 2**62
"""libsndfile announces more frames than this for a stream that does not give its length."""


def decode_audio(source: bytes | Path, sample_rate: int) -> np.ndarray:
    return np.concatenate(list(stream_audio(source, sample_rate, LONGEST_HOURS)))


def stream_audio(
    source: bytes | Path, sample_rate: int, most_hours: float = math.inf
) -> Iterator[np.ndarray]:
    """Yield a recording in blocks that together last as long as it does."""
    read = made = 0
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as raw,
            _open(raw) as file,
        ):
            if file.samplerate < LOWEST_RATE:
                raise Unreadable(f"has only {file.samplerate} samples a second")
            most = most_hours * 3600 * file.samplerate
            too_long = Unreadable(f"is longer than {most_hours:g} hours (cut it into parts)")
            if most < file.frames < UNKNOWN_LENGTH:
                raise too_long
            resampler = soxr.ResampleStream(file.samplerate, sample_rate, 1)
            # An MP3 may announce more frames than it holds, so read until nothing comes.
            while len(block := file.read(BLOCK_FRAMES, "float32", always_2d=True)):
                if not np.isfinite(block).all():
                    raise Unreadable("holds samples that are not numbers")
                if (peak := np.abs(block).max()) > LOUDEST:
                    raise Unreadable(f"holds the sample {peak:.3g}, which is no sound")
                if (read := read + len(block)) > most:
                    raise too_long
                made += len(wave := resampler.resample_chunk(block.mean(axis=1)))
                yield wave
            made += len(wave := resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from None
    except soundfile.LibsndfileError as error:
        raise Unreadable(f"is damaged ({error.error_string.rstrip('.')})") from None
    if not read:
        raise Unreadable("holds no samples")
    yield wave if made else np.zeros(1, np.float32)


def _open(raw: io.BufferedIOBase) -> soundfile.SoundFile:
    start = raw.read(64)
    raw.seek(0)
    try:
        return _Stream(_Nameless(raw))
    except soundfile.LibsndfileError:
        raise Unreadable(_diagnose(start)) from None


class _Stream(soundfile.SoundFile):
    """Reads without seeking where the length is unknown, as in a FLAC that came from a pipe."""

    def seekable(self) -> bool:
        return self.frames < UNKNOWN_LENGTH and super().seekable()


class _Nameless:
    """Hides a file's name, so that its content decides the format and not its suffix."""

    def __init__(self, raw: io.BufferedIOBase) -> None:
        self.readinto, self.seek, self.tell = raw.readinto, raw.seek, raw.tell


def _diagnose(start: bytes) -> str:
    containers = (
        b"OggS",
        b"\x1a\x45\xdf\xa3",
        b"\x30\x26\xb2\x75",
        b"#!AMR",
        b"\xff\xf1",
        b"\xff\xf9",
    )
    if start[4:8] == b"ftyp" or start.startswith(containers):
        return "is in a format that libsndfile cannot read (`ffmpeg -i FILE NEW.flac` converts it)"
    if start.startswith((b"RIFF", b"fLaC", b"FORM", b"ID3")):
        return "is damaged or cut short"
    return diagnose(start, "audio")
