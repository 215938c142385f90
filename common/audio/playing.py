"""Sounds to listen to: an upload as every browser plays it, examples in a row, and excerpts."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import soundfile

from common.audio.files import cut_stream, decode_audio, stream_audio
from common.core.samples import Sound
from common.data.examples import Example
from common.data.files.listing import File
from common.data.service import Medium, decoded

RATE = 22_050
MAX_SECONDS = 180
EXCERPT_RATE = 16_000
EXCERPT_SECONDS = 10
EXCERPT_COMPRESSION = 1.0
"""Of libsndfile's scale. It gives about 2.3 kB a second."""


def playable(file: File, title: str = "") -> Medium:
    """Return the first minutes as a WAV."""

    def start(content: bytes) -> np.ndarray:
        blocks = []
        count = 0
        for block in stream_audio(content, RATE):
            blocks.append(block)
            if (count := count + len(block)) > MAX_SECONDS * RATE:
                break
        return np.concatenate(blocks)

    wave = decoded(file, start)
    if len(wave) > MAX_SECONDS * RATE:
        title = f"{title} (its first {MAX_SECONDS} seconds)".strip()
    return Medium("audio/wav", Sound(wave[: MAX_SECONDS * RATE], RATE).render(), title)


def in_a_row(examples: Sequence[Example]) -> Sound:
    """Join the starts of the first few examples, which have kept their files, with pauses."""
    rate = 16_000
    parts = []
    for example in examples[:16]:
        assert example.file
        wave = decode_audio(example.file.content(), rate)
        if window := example.window:
            wave = wave[round(float(window.start) * rate) : round(float(window.end) * rate)]
        parts += [wave[: 10 * rate], np.zeros(rate, np.float32)]
    return Sound(np.concatenate(parts), rate)


def compressed_excerpts(examples: Sequence[Example], slow_down: int) -> Iterator[bytes]:
    """Yield the start of each example, which has kept its file, as Ogg and as it is heard."""
    rate = EXCERPT_RATE * slow_down
    longest = EXCERPT_SECONDS * EXCERPT_RATE

    def samples_of(example: Example) -> range:
        if not (window := example.window):
            return range(longest)
        return range(round(float(window.start) * rate), round(float(window.end) * rate))[:longest]

    for _, of_one_file in groupby(examples, lambda example: id(example.file)):
        parts = list(of_one_file)
        assert parts[0].file
        spans = list(map(samples_of, parts))
        in_order = sorted(set(spans), key=lambda span: span.start)
        waves = cut_stream(stream_audio(parts[0].file.content(), rate), in_order)
        excerpts = dict(zip(in_order, map(_as_ogg, waves), strict=True))
        yield from (excerpts[span] for span in spans)


def _as_ogg(wave: np.ndarray) -> bytes:
    """Encode as Vorbis, since Opus takes twenty times as long for about the same size."""
    file = io.BytesIO()
    options = {"format": "OGG", "compression_level": EXCERPT_COMPRESSION}
    soundfile.write(file, wave.clip(-1, 1), EXCERPT_RATE, "VORBIS", **options)
    return file.getvalue()
