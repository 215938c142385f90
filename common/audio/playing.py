"""An uploaded sound in a form that every browser plays."""

import numpy as np

from common.audio.files import stream_audio
from common.core.samples import Sound
from common.data.files.listing import File
from common.data.service import Medium, decoded

RATE, MOST_SECONDS = 22_050, 180


def playable(file: File, title: str = "") -> Medium:
    """Return the first minutes as a WAV."""

    def start(content: bytes) -> np.ndarray:
        blocks, count = [], 0
        for block in stream_audio(content, RATE):
            blocks.append(block)
            if (count := count + len(block)) > MOST_SECONDS * RATE:
                break
        return np.concatenate(blocks)

    wave = decoded(file, start)
    if len(wave) > MOST_SECONDS * RATE:
        title = f"{title} (its first {MOST_SECONDS} seconds)".strip()
    return Medium("audio/wav", Sound(wave[: MOST_SECONDS * RATE], RATE).render(), title)
