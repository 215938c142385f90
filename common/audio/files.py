"""Audio files of any rate and channel count, as mono float32 at one rate."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from common.data.files.listing import Unreadable, diagnose
from common.data.rows import Kind

OF_LIBSNDFILE = (
    ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au", ".caf",
    ".w64", ".sph",
)  # fmt: skip
OF_PHONES = (".m4a", ".aac", ".wma", ".webm", ".amr")
AUDIO = Kind("audio", OF_LIBSNDFILE + OF_PHONES)
CONTAINERS = {
    rb"....ftyp": "mp4",
    rb"OggS": "ogg",
    rb"\x1a\x45\xdf\xa3": "matroska",
    rb"\x30\x26\xb2\x75": "asf",
    rb"#!AMR": "amr",
    rb"\xff[\xf1\xf9]": "aac",
}
"""How a file starts -> its format. Left to guess, FFmpeg would also follow playlists."""

BLOCK_FRAMES = 1 << 16
FRAME_BATCH_SIZE = 30_000
MARGIN_FRAMES = 16
LONGEST_HOURS = 6
MAX_PADDING = 1 << 15
"""Some recorders fill a WAV up to a whole block of their card."""
OPPOSITE = -0.5
"""Channels that correlate below this are wired against each other, and would cancel."""
LOWEST_RATE = 100
LOUDEST = 1e10
"""Samples usually stay within 1, and some tools write floats on the scale of 32-bit integers."""
UNKNOWN_LENGTH = 2**62
"""libsndfile announces more frames than this for a stream that does not give its length."""


def decode_audio(source: bytes | Path, sample_rate: int) -> np.ndarray:
    """Decode a whole recording as mono float32 at this rate."""
    return np.concatenate(list(stream_audio(source, sample_rate, LONGEST_HOURS)))


def cut_stream(blocks: Iterator[np.ndarray], wanted: Iterable[range]) -> Iterator[np.ndarray]:
    """Yield these samples, which start in order, and hold little more than one of them."""
    held = np.zeros(0, np.float32)
    first = 0
    for places in wanted:
        while first + len(held) < places.stop and (block := next(blocks, None)) is not None:
            spent = int(np.clip(places.start - first, 0, len(held)))
            held = np.concatenate([held[spent:], block])
            first = first + spent
        yield held[max(0, places.start - first) : places.stop - first]


def stream_audio(
    source: bytes | Path, sample_rate: int, max_hours: float = math.inf
) -> Iterator[np.ndarray]:
    """Yield a recording in blocks that together last as long as it does."""
    read = 0
    made = 0
    resampler = None
    for block, rate in own_blocks(source, max_hours):
        resampler = resampler or soxr.ResampleStream(rate, sample_rate, 1)
        read += len(block)
        made += len(wave := resampler.resample_chunk(block))
        yield wave
    if not (read and resampler):
        raise Unreadable("holds no samples")
    made += len(wave := resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    yield wave if made else np.zeros(1, np.float32)


def own_blocks(source: bytes | Path, max_hours: float) -> Iterator[tuple[np.ndarray, int]]:
    """Yield mono blocks at the file's own rate, each with that rate."""
    read = 0
    products = np.zeros((1, 1))
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as raw:
            for block, rate, frames in _blocks(raw):
                if rate < LOWEST_RATE:
                    raise Unreadable(f"has only {rate} samples a second")
                if max(frames, read := read + len(block)) > max_hours * 3600 * rate:
                    raise Unreadable(f"is longer than {max_hours:g} hours (cut it into parts)")
                if not np.isfinite(block).all():
                    raise Unreadable("holds samples that are not numbers")
                if (peak := np.abs(block).max()) > LOUDEST:
                    raise Unreadable(f"holds the sample {peak:.3g}, which is no sound")
                if block.shape[1] > 1:
                    products = products + np.einsum("ti,tj->ij", block, block, dtype=np.float64)
                    block = block * _polarities(products)
                yield block.mean(axis=1), rate
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from None
    except soundfile.LibsndfileError as error:
        raise Unreadable(f"is damaged ({error.error_string.rstrip('.')})") from None


def _polarities(products: np.ndarray) -> np.ndarray:
    """Return -1 for each channel that has so far been the first one's opposite, and else 1."""
    scales = np.sqrt(products[0, 0] * products.diagonal())
    return np.where(products[0] < OPPOSITE * scales, -1, 1).astype(np.float32)


def in_pieces(
    blocks: Iterable[np.ndarray], transform: Callable[[np.ndarray], np.ndarray], hop: int
) -> np.ndarray:
    """Return the frames that `transform` would make of the whole wave, one for each `hop`."""
    frames = []
    held = []
    count = 0
    skipped = 0
    for block in blocks:
        held.append(block)
        if (count := count + len(block)) > (FRAME_BATCH_SIZE + 2 * MARGIN_FRAMES) * hop:
            wave = np.concatenate(held)
            end = count // hop - 2 * MARGIN_FRAMES
            frames.append(transform(wave)[skipped:end])
            held = [wave[(end - MARGIN_FRAMES) * hop :]]
            skipped = MARGIN_FRAMES
            count = len(held[0])
    return np.concatenate([*frames, transform(np.concatenate(held))[skipped:]])


def _blocks(raw: io.BufferedIOBase) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yield (frames, channels) blocks, with the rate and any length that the file announces."""
    start = raw.read(512)
    unclosed_size = _unclosed_size(raw) if start[:4] + start[8:12] == b"RIFFWAVE" else None
    raw.seek(0)
    try:
        file = _Stream(_Nameless(raw, unclosed_size))
    except soundfile.LibsndfileError:
        raw.seek(0)
        yield from _blocks_by_ffmpeg(raw, start)
        return
    with file:
        frames = file.frames if file.frames < UNKNOWN_LENGTH else 0
        # An MP3 may announce more frames than it holds, so read until nothing comes.
        while len(block := file.read(BLOCK_FRAMES, "float32", always_2d=True)):
            yield block, file.samplerate, frames


def _blocks_by_ffmpeg(
    raw: io.BufferedIOBase, start: bytes
) -> Iterator[tuple[np.ndarray, int, int]]:
    container = next(
        (n for sign, n in CONTAINERS.items() if re.match(sign, start, re.DOTALL)), None
    )
    if not container:
        is_damaged = start.startswith((b"RIFF", b"fLaC", b"FORM", b"ID3"))
        raise Unreadable("is damaged or cut short" if is_damaged else diagnose(start, "audio"))
    try:
        import av
    except ImportError:
        raise Unreadable('needs PyAV (`pip install av`, or the extra "m4a")') from None
    try:
        with av.open(raw, "r", container) as file:
            to_floats = av.AudioResampler("fltp", frame_size=BLOCK_FRAMES)
            for frame in chain(file.decode(audio=0), [None]):
                for resampled in to_floats.resample(frame):
                    yield resampled.to_ndarray().T, resampled.sample_rate, 0
    except (av.FFmpegError, IndexError, ValueError):
        raise Unreadable("is damaged, cut short, or without sound") from None


class _Stream(soundfile.SoundFile):
    """Reads without seeking, which would lose an MP3's bit reservoir after every block."""

    def seekable(self) -> bool:
        return False


class _Nameless:
    """Hides a file's name, so that its content decides the format and not its suffix.

    A WAV's size at the place `unclosed_size` reads as the largest, so its samples go to the end.
    """

    def __init__(self, raw: io.BufferedIOBase, unclosed_size: int | None) -> None:
        self._raw = raw
        self._unclosed_size = unclosed_size
        self.seek = raw.seek
        self.tell = raw.tell

    def readinto(self, buffer: Any) -> int:
        first = self.tell()
        count = self._raw.readinto(buffer)
        if place := self._unclosed_size:
            for index in range(max(first, place), min(first + count, place + 4)):
                buffer[index - first] = b"\xff"
        return count


def _unclosed_size(raw: io.BufferedIOBase) -> int | None:
    """Return where a WAV has its samples' size, if the recorder died before it could write that."""
    length = raw.seek(0, io.SEEK_END)
    place = 12
    while place + 8 <= length:
        raw.seek(place)
        name, size = struct.unpack("<4sI", raw.read(8))
        if name == b"data":
            raw.seek(end := place + 8 + size + size % 2)
            after = raw.read(8)
            fits = int.from_bytes(after[4:], "little") <= length - end
            follows_chunk = re.match(rb"[\w ]{4}|ID3|TAG" if fits else rb"ID3|TAG", after)
            is_padding = size > 0 and length - end <= MAX_PADDING
            return None if end >= length or follows_chunk or is_padding else place + 4
        place += 8 + size + size % 2
    return None
