"""Finding out whether recordings have their sound above a model's band, as bats' calls do."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from common.audio.files import own_blocks
from common.data.files.listing import File, Unreadable

BAND_HERTZ = 8000
LOWEST_HERTZ = 100
"""Below this lies wind and handling."""
FFT_SIZE, BLOCKS_HEARD = 1024, 64
ABOVE_THE_FLOOR = 10
FEWEST_ABOVE = 0.4
"""The fraction of the files whose sound must lie mostly above the band."""


def needed_slow_down(files: Sequence[File]) -> int:
    """Return by how much to slow recordings, so that their sound lies within the band."""
    tops = []
    for file in files:
        with suppress(Unreadable):  # training reports it
            tops.append(_top_above_band(file.read()))
    above = list(filter(None, tops))
    return math.ceil(max(above) / BAND_HERTZ) if len(above) > FEWEST_ABOVE * len(tops) else 1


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
