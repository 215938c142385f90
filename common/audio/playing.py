"""Sounds to listen to: an upload as every browser plays it, and examples in a row."""

from collections.abc import Sequence

import numpy as np

from common.audio.files import decode_audio, stream_audio
from common.core.samples import Sound
from common.data.examples import Example
from common.data.files.listing import File
from common.data.service import Medium, decoded

RATE = 22_050
MAX_SECONDS = 180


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
