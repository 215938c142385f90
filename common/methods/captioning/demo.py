"""Generated recordings for the demo: a few sounds in a row, with a caption that names them."""

from functools import partial

import numpy as np

from common.core.randomness import generator
from common.core.samples import Sound
from common.data.files.listing import File
from common.methods.captioning.data import Captioned

VERSION = 1
RATE = 16_000
SOUNDS = ("a beep", "a hum", "a hiss", "a siren", "a rising whistle", "some clicks")


def generated_sounds(count: int = 600) -> list[Captioned]:
    """Generate clips with captions. A sound is made only when its file is read."""
    clips = []
    for index in range(count):
        rng = generator(0, "sound order", index)
        name = f"sounds-{index}.wav"
        sounds = rng.choice(SOUNDS, rng.choice((1, 2, 2, 3, 3, 3)), replace=False).tolist()
        file = File(name, name, f"generated:{VERSION}:{name}", partial(_wav, sounds, index))
        clips.append(Captioned(file, name, [" and then ".join(sounds)]))
    return clips


def _wav(sounds: list[str], index: int) -> bytes:
    rng = generator(0, "sounds", index)
    parts = []
    for sound in sounds:
        time = np.arange(int(RATE * rng.uniform(0.45, 0.8))) / RATE
        fade = np.minimum(1, 50 * np.minimum(time, time[::-1]))
        parts += [np.zeros(int(RATE * rng.uniform(0.05, 0.25))), fade * _make(sound, time, rng)]
    wave = np.concatenate(parts) * rng.uniform(0.1, 0.4)
    return Sound(wave + 0.002 * rng.standard_normal(len(wave)), RATE).render()


def _make(sound: str, time: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pitch = rng.uniform(0.8, 1.25)
    noise = rng.standard_normal(len(time))

    def tone(hertz: np.ndarray | float) -> np.ndarray:
        return np.sin(2 * np.pi * np.cumsum(pitch * hertz * np.ones_like(time)) / RATE)

    match sound:
        case "a beep":
            return tone(1500)
        case "a hum":
            return np.sum([tone(110 * n) / (n + 1) for n in range(1, 5)], axis=0)
        case "a hiss":
            return 0.2 * np.diff(noise, prepend=0)
        case "a siren":
            return tone(800 + 200 * np.sin(2 * np.pi * 5 * time))
        case "a rising whistle":
            return tone(1200 + 2500 * time / time[-1])
    return 0.6 * noise * np.exp(-300 * (time % (0.1 * pitch)))
