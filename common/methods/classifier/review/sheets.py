"""A list of examples as something to look at or, for sounds, to hear."""

from collections.abc import Sequence

import numpy as np

from common.audio.files import decode_audio
from common.core.samples import Message, Sample, Sound
from common.methods.classifier.data.items import Item
from common.methods.classifier.modalities.interface import Modality

SHOWN = {"images": 32, "series": 16, "audio": 6}
PLAYED, RATE, MOST_SECONDS, PAUSE_SECONDS = 16, 16_000, 10, 1


def sheets_of(
    name: str, modality: Modality, items: Sequence[Item], notes: Sequence[str]
) -> dict[str, Sample]:
    """Return the first examples' picture and, if they are sounds, all of those in a row."""
    if not items:
        return {f"{name}.png": Message("None were found.")}
    kind = modality.assets["modality"]
    shown = zip(items[: SHOWN[kind]], notes, strict=False)
    titles = [f"{n}. {note} ({item.title})" for n, (item, note) in enumerate(shown, start=1)]
    sheets = {f"{name}.png": modality.show(items[: len(titles)], titles)}
    if kind == "audio":
        pause = np.zeros(PAUSE_SECONDS * RATE, np.float32)
        waves = [part for item in items[:PLAYED] for part in (_wave(item), pause)]
        sheets[f"{name}.wav"] = Sound(np.concatenate(waves), RATE)
    return sheets


def _wave(item: Item) -> np.ndarray:
    assert item.file
    wave = decode_audio(item.file.content(), RATE)
    if item.window:
        wave = wave[round(float(item.window.start) * RATE) : round(float(item.window.end) * RATE)]
    return wave[: MOST_SECONDS * RATE]
