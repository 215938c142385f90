"""Generated speech for the demo: nonsense words in several voices, and English sentences."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from common.audio.speech.f0 import HOP
from common.audio.speech.source_filter import NOISE_HERTZ, Frames, band_hertz, log_level, synthesise
from common.core.randomness import generator
from common.core.samples import Sound
from common.data.files.listing import File
from common.data.rows import Row

# Generated speech for the demo: nonsense words in several voices, by a source-filter model.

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
    """A generated speaker."""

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
        radius = np.exp(-np.pi * bandwidth / RATE)
        state = np.zeros(2)
        for hop, hertz in enumerate(track):
            span = slice(hop * WORD_HOP, (hop + 1) * WORD_HOP)
            poles = [1, -2 * radius * np.cos(2 * np.pi * hertz / RATE), radius**2]
            part, state = lfilter([gain, 0, -gain], poles, source[span], zi=state)
            wave[span] += part
    fade = np.minimum(1, np.minimum(np.arange(samples), np.arange(samples)[::-1]) / (4 * WORD_HOP))
    wave = np.pad(wave * fade * rng.uniform(0.04, 0.06) / wave.std(), 3 * WORD_HOP)
    return (wave + 3e-4 * rng.standard_normal(len(wave))).astype(np.float32)


# Generated English sentences for the demo's sample, by formant synthesis (Klatt 1980).
#
# Formants are near men's averages in Peterson and Barney (1952), and scaled for each voice.


class Phone(NamedTuple):
    """A sound of generated speech."""

    formants: tuple[int, int, int]
    frames: int
    """Of 10 ms."""
    level: float = 0.0
    """The natural logarithm of its amplitude, beside a vowel's."""
    is_voiced: bool = True
    hiss_hertz: int = 0
    """Where its noise is strongest, if that does not pass through the formants."""
    is_nasal: bool = False


PHONES = {
    "i": Phone((280, 2250, 2950), 11, -0.3),
    "I": Phone((400, 1950, 2570), 8),
    "e": Phone((480, 1950, 2550), 11),
    "E": Phone((540, 1750, 2480), 10),
    "A": Phone((670, 1680, 2430), 13),
    "a": Phone((720, 1180, 2500), 13),
    "O": Phone((590, 880, 2500), 14),
    "o": Phone((510, 950, 2350), 11),
    "U": Phone((400, 850, 2300), 8, -0.2),
    "u": Phone((310, 1000, 2250), 14, -0.3),
    "@": Phone((520, 1350, 2500), 6, -0.2),
    "R": Phone((460, 1270, 1600), 13),
    "w": Phone((290, 620, 2150), 8, -0.8),
    "y": Phone((260, 2150, 3050), 8, -0.7),
    "r": Phone((330, 1060, 1400), 8, -0.6),
    "l": Phone((330, 1000, 2850), 7, -0.7),
    "m": Phone((260, 950, 2200), 8, -0.9, is_nasal=True),
    "n": Phone((260, 1600, 2650), 7, -0.9, is_nasal=True),
    "h": Phone((600, 1500, 2500), 7, -2.0, False),
    "s": Phone((320, 1500, 2600), 11, -1.7, False, 6000),
    "S": Phone((300, 1850, 2700), 11, -1.3, False, 3000),
    "v": Phone((230, 1050, 2150), 6, -2.2, is_nasal=True),
    "g": Phone((200, 1700, 2100), 6, -3.0, is_nasal=True),
    ",": Phone((500, 1500, 2500), 30, -7.0, False),
}
# A word is a row of the phones above, and ' raises the pitch of the next.
SOURCE = "h E l 'o U , h 'a U a r y u , w i w R @ w 'e i @ y 'I R @ g 'o U"
"""Hello, how are you? We were away a year ago."""
REFERENCE = (
    "S i s 'O @ y 'E l o U l 'a I @ n , m 'e i w i O l l 'R n y O r n 'e i m , "
    "a I n 'o U h 'u y u 'a r"
)
"""She saw a yellow lion. May we all learn your name? I know who you are."""


def say(voice: Voice, sentence: str) -> np.ndarray:
    """Synthesise a sentence of phonetic symbols in this voice."""
    symbols = [",", *sentence.split(), ","]
    phones = [PHONES[symbol[-1]] for symbol in symbols]
    is_stressed = [len(symbol) > 1 for symbol in symbols]
    ends_phrase = [following == "," for following in (*symbols[1:], "")]
    counts = [
        round(phone.frames * (1 + 0.3 * stressed + 0.6 * last))
        for phone, stressed, last in zip(phones, is_stressed, ends_phrase, strict=True)
    ]

    def track(values: object, smoothing: float) -> np.ndarray:
        return scipy.ndimage.gaussian_filter1d(
            np.repeat(np.array(values, float), counts, 0), smoothing, axis=0
        )

    hertz = band_hertz() / voice.formant_scale
    formants = track([(*phone.formants, 3400, 4300, 5500, 6500) for phone in _settled(phones)], 2.2)
    nasal = track([phone.is_nasal for phone in phones], 0.5)[:, None]
    envelope = -0.5 * np.log1p((hertz / (2000 * (1.08 - voice.tilt))) ** 2) - nasal * (hertz > 500)
    for number, centre in enumerate(formants.T[..., None]):
        width = (70 + 35 * number**1.5) * (1 + nasal)
        envelope = envelope + np.log(centre**2 / np.hypot(centre**2 - hertz**2, width * hertz))
    hisses = np.repeat([phone.hiss_hertz for phone in phones], counts)[:, None]
    hiss = -4 * np.log((hertz + 100) / hisses.clip(min=1)).clip(-1.2, 0.5) ** 2
    envelope = np.where(hisses > 0, hiss, envelope)
    envelope += (track([phone.level for phone in phones], 0.9) - log_level(envelope))[:, None]

    melody = 0.3 * track(is_stressed, 6) - 0.25 * track(ends_phrase, 7)
    octaves = np.log2(voice.pitch_hertz) + melody + np.linspace(0.05, -0.1, len(melody))
    voiced = np.repeat([phone.is_voiced for phone in phones], counts)
    noise = np.log(np.interp(NOISE_HERTZ, (0, 3000, 8000), (0.002, 2 * voice.breath, 0.8)))
    frames = Frames(envelope - 3, octaves, voiced, np.tile(noise, (len(voiced), 1)))
    wave = synthesise(frames, (len(voiced) - 1) * HOP)
    return 0.06 * wave / wave.std()


def _settled(phones: list[Phone]) -> list[Phone]:
    """Give a pause the formants of the sound before it, and an h those of the sound after it."""
    pairs = zip([phones[1], *phones], phones, [*phones[1:], phones[-1]], strict=False)
    return [
        before if phone is PHONES[","] else after if phone is PHONES["h"] else phone
        for before, phone, after in pairs
    ]
