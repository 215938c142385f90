"""Where a recording has its energy: in which frames, and whether above a model's band."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice, pairwise

import numpy as np
import scipy

from common.audio.files import own_blocks
from common.audio.inputs import decode_sound
from common.data.files.listing import File, Unreadable

# Telling sound from silence and faint noise.

FAINT_DB, LOUD_DB, INAUDIBLE_DB = -50, -35, -85
"""Below full scale. A steady sound always counts from `LOUD_DB`."""
LEAST_RISE_DB, MAX_RISE_DB = 8, 16
"""How far a sound stands out from the noise. It takes more where the noise itself wavers."""
BELOW_QUIETEST_DB = 12
FRAME = 1024
BAND_EDGES = (2, 16, 32, 64, 128, 256, 513)
"""In bins of a frame's spectrum: octaves."""
SMOOTHED_FRAMES = 2


def silent_level(spectrogram: Callable[[bytes], np.ndarray]) -> float:
    """Return the highest value that this spectrogram has for faint hiss."""
    hiss = np.random.default_rng(0).normal(0, 10 ** (FAINT_DB / 20), 48_000)
    return float(decode_sound((hiss, 16_000), 0, spectrogram).max())


def band_powers(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Return (frames, bands) mean squares of a wave, which take 1/170 of its memory."""
    powers = []
    rest = np.zeros(0, np.float32)
    window = np.hanning(FRAME)
    for block in blocks:
        wave = np.concatenate([rest, block])
        frames, rest = np.split(wave, [len(wave) // FRAME * FRAME])
        frames = frames.reshape(-1, FRAME)
        frames = frames - frames.mean(1, keepdims=True)
        spectrum = np.abs(np.fft.rfft(frames * window)) ** 2 * 2 / (FRAME * (window**2).sum())
        bands = [spectrum[:, low:high].sum(1) for low, high in pairwise(BAND_EDGES)]
        powers.append(np.stack(bands, axis=1).astype(np.float32))
    return np.concatenate(powers)


def is_above_silence(
    powers: np.ndarray, silence_db: float | None = None, quietest_db: float | None = None
) -> np.ndarray:
    """Return which frames are above `silence_db`, or else are no part of the recording's own noise.

    A steady sound is none if it is loud, or about as loud as the quietest class in training.
    """
    smoothed = scipy.ndimage.uniform_filter1d(powers, SMOOTHED_FRAMES, axis=0)
    bands, whole = (10 * np.log10(power.clip(min=1e-14)) for power in (smoothed, smoothed.sum(1)))
    if silence_db is not None or not len(powers):
        return whole > (silence_db or 0)
    lowest, noise, typical = np.percentile(bands, (5, 10, 30), axis=0).clip(min=INAUDIBLE_DB)
    rise = (5 * (typical - lowest)).clip(LEAST_RISE_DB, MAX_RISE_DB)
    steady_db = LOUD_DB if quietest_db is None else quietest_db - BELOW_QUIETEST_DB
    return (bands > noise + rise).any(1) | (whole > np.clip(steady_db, INAUDIBLE_DB, LOUD_DB))


# Finding out whether recordings have their sound above a model's band, as bats' calls do.

BAND_HERTZ = 8000
LOWEST_HERTZ = 100
"""Below this lies wind and handling."""
FFT_SIZE = 1024
BLOCKS_HEARD = 64
ABOVE_THE_FLOOR = 10
MIN_ABOVE = 0.4
"""The fraction of the files whose sound must lie mostly above the band."""


def needed_slow_down(files: Sequence[File]) -> int:
    """Return by how much to slow recordings, so that their sound lies within the band."""
    tops = []
    for file in files:
        with suppress(Unreadable):  # training reports it
            tops.append(_top_above_band(file.read()))
    above = list(filter(None, tops))
    return math.ceil(max(above) / BAND_HERTZ) if len(above) > MIN_ABOVE * len(tops) else 1


def _top_above_band(content: bytes) -> float:
    """Return the highest frequency of a file's sound, if most is above the band, or else 0."""
    blocks = []
    for block, rate in islice(own_blocks(content, math.inf), BLOCKS_HEARD):
        if rate <= 2 * BAND_HERTZ:
            return 0
        blocks.append(block)
    if (count := sum(map(len, blocks)) // FFT_SIZE) == 0:
        return 0
    frames = np.concatenate(blocks)[: count * FFT_SIZE].reshape(count, FFT_SIZE)
    power = np.abs(np.fft.rfft(frames * np.hanning(FFT_SIZE))) ** 2
    hertz = np.fft.rfftfreq(FFT_SIZE, 1 / rate)
    sound = (power - ABOVE_THE_FLOOR * np.median(power)).clip(min=0).sum(0) * (hertz > LOWEST_HERTZ)
    is_noise = sound.sum() < 0.05 * power[:, hertz > LOWEST_HERTZ].sum()
    if is_noise or 2 * sound[hertz > BAND_HERTZ].sum() <= sound.sum():
        return 0
    return float(hertz[np.searchsorted(sound.cumsum(), 0.99 * sound.sum())])
