"""Generated speech for the demo: nonsense words in several voices, by a source-filter model."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from common.core.randomness import generator
from common.core.samples import Sound
from common.data.files.listing import File
from common.data.rows import Row

VERSION = 1
RATE = 16_000
WORD_HOP = 160

# The first three formants in hertz, near men's averages in Peterson and Barney (1952).
VOWELS = {
    "a": (730, 1090, 2440),
    "e": (530, 1840, 2480),
    "i": (270, 2290, 3010),
    "o": (570, 840, 2410),
    "u": (300, 870, 2240),
}
HISSES = {"s": (4200, 5200, 6000), "x": (1900, 2700, 3600)}
WORDS = ("sai", "xou", "uia", "esa", "oxi", "aus", "iox", "eue")


@dataclass(frozen=True)
class Voice:
    pitch_hertz: float
    formant_scale: float
    """A shorter vocal tract raises all formants."""
    tilt: float
    """From 0, bright, towards 1, dark."""
    breath: float


VOICES = {
    "bass": Voice(90, 0.88, 0.96, 0.02),
    "baritone": Voice(115, 0.97, 0.80, 0.02),
    "tenor": Voice(145, 1.02, 0.93, 0.12),
    "alto": Voice(185, 1.10, 0.85, 0.05),
    "soprano": Voice(235, 1.18, 0.95, 0.03),
    "child": Voice(290, 1.27, 0.75, 0.08),
}


def generated_rows(takes: int = 8) -> list[Row]:
    """Have every voice say every word `takes` times. A sound is made when its file is read."""
    rows = []
    for voice in VOICES:
        for word in WORDS:
            for take in range(takes):
                name = f"{voice}/{word}_{take}.wav"
                file = File(
                    name, name, f"generated:{VERSION}:{name}", partial(_wav, voice, word, take)
                )
                rows.append(Row(file, {"speaker": voice, "word": word}, voice))
    return rows


def _wav(voice: str, word: str, take: int) -> bytes:
    return Sound(speak(VOICES[voice], word, generator(take, f"{voice} {word}")), RATE).render()


def speak(voice: Voice, word: str, rng: np.random.Generator) -> np.ndarray:
    """Synthesise a word: pulses or noise, through three resonators that glide between sounds."""
    from scipy.signal import lfilter  # slow to import, and only the demo needs it

    hops = rng.integers(14, 22, len(word))
    samples = int(hops.sum()) * WORD_HOP

    def glide(values: list[float]) -> np.ndarray:
        steps = np.pad(np.repeat(values, hops), 3, mode="edge")
        return np.convolve(steps, np.hanning(7) / np.hanning(7).sum(), "valid")

    targets = [(VOWELS | HISSES)[sound] for sound in word]
    formants = [glide([target[n] * voice.formant_scale for target in targets]) for n in range(3)]
    voiced = np.repeat(glide([float(sound in VOWELS) for sound in word]), WORD_HOP)

    pitch = voice.pitch_hertz * np.linspace(rng.uniform(1, 1.08), rng.uniform(0.92, 1), samples)
    cycle = (np.cumsum(pitch) / RATE + 0.5) % 1 - 0.5
    pulses = lfilter([1], [1, -voice.tilt], np.sinc(cycle * RATE / pitch) - pitch / RATE)
    noise = rng.standard_normal(samples)
    source = voiced * (pulses / pulses.std() + voice.breath * noise) + (1 - voiced) * 0.3 * noise

    wave = np.zeros(samples)
    for track, bandwidth, gain in zip(formants, (90, 120, 170), (1.0, -0.9, 0.6), strict=True):
        radius, state = np.exp(-np.pi * bandwidth / RATE), np.zeros(2)
        for hop, hertz in enumerate(track):
            span = slice(hop * WORD_HOP, (hop + 1) * WORD_HOP)
            poles = [1, -2 * radius * np.cos(2 * np.pi * hertz / RATE), radius**2]
            part, state = lfilter([gain, 0, -gain], poles, source[span], zi=state)
            wave[span] += part
    fade = np.minimum(1, np.minimum(np.arange(samples), np.arange(samples)[::-1]) / (4 * WORD_HOP))
    wave = np.pad(wave * fade * rng.uniform(0.04, 0.06) / wave.std(), 3 * WORD_HOP)
    return (wave + 3e-4 * rng.standard_normal(len(wave))).astype(np.float32)
