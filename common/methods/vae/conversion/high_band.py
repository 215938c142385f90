"""Giving a conversion its sound above the model's band.

Up there speech is mostly noise, whose strength follows from the spectrum below. Each converted
frame takes the high levels of the target's nearest frames. Where the target's recordings have no
sound that high, it keeps those of the source.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from common.audio.spectrogram import hann, hertz_between, istft, stft
from common.audio.speech.source_filter import interpolation

LOW_BANDS = 16
HIGH_BANDS = 12
HIGHEST_HERTZ = 24_000
PASSBAND = 0.91
"""The fraction of its band that the resampler leaves untouched."""
WINDOW_SECONDS = 0.016
NEIGHBOURS = 8
MAX_FRAMES = 3000
LEAST_RANGE_DB, EMPTY_DB = 10, -50
"""A band has speech if its level moves this much, and it is not this far below the top band."""
MAX_BRIGHTER_DB = 6
"""How far the high band follows a top band that is louder than in the target's like frames."""
MAX_RISE_DB = 20
"""Above the top band. More is no speech, but a recording with a hole in its spectrum."""


class Levels(NamedTuple):
    """Each frame's spectrum in decibels."""

    low: np.ndarray
    """(frames, LOW_BANDS), relative to the recording's loud frames. The last is the top band."""
    high: np.ndarray
    """(frames, HIGH_BANDS), relative to the top band. Not a number where there is no speech."""

    @classmethod
    def of_voice(cls, recordings: Iterable["Levels"]) -> "Levels":
        """Keep some frames, from the recordings that have sound above the model's band."""
        useful = [recording for recording in recordings if np.isfinite(recording.high[:, 1:]).any()]
        if not useful:
            return cls(np.zeros((0, LOW_BANDS), np.float32), np.zeros((0, HIGH_BANDS), np.float32))
        low, high = map(np.concatenate, zip(*useful, strict=True))
        step = -(-len(low) // MAX_FRAMES)
        return cls(low[::step], high[::step])

    def nearest(self, low: np.ndarray) -> np.ndarray:
        """Return the high levels of the frames whose low ones are most like these."""
        if not (count := min(NEIGHBOURS, len(self.low))):
            return np.full((len(low), HIGH_BANDS), np.nan)
        scale = np.linspace(0.5, 1.5, LOW_BANDS, dtype=np.float32)  # the upper bands tell more
        known = self.low * scale
        distances = np.square(known).sum(1) - 2 * (low * scale) @ known.T
        nearest = distances.argpartition(count - 1)[:, :count]
        excess = (low[:, -1:] - self.low[nearest, -1] - MAX_BRIGHTER_DB).clip(min=0)
        powers = 10 ** ((self.high[nearest] - excess[..., None]) / 10)
        with np.errstate(divide="ignore", invalid="ignore"):
            return 10 * np.log10(np.nansum(powers, 1) / np.isfinite(powers).sum(1))


@dataclass(frozen=True)
class HighBand:
    """Measures and fills the band above that of `model_rate`, in waves of a higher `rate`."""

    model_rate: int
    rate: int

    def levels(self, wave: np.ndarray) -> Levels:
        """Measure a wave's levels below and above the model's band."""
        low, high = self._decibels(self._power(wave))
        quiet, loud = np.quantile(high, (0.05, 0.99), axis=0)
        has_speech = (loud - quiet > LEAST_RANGE_DB) & (self._high_hertz < self.rate / 2)
        has_speech &= loud - np.quantile(low[:, -1], 0.99) > EMPTY_DB
        relative = (high - low[:, -1:]).clip(max=MAX_RISE_DB)
        return Levels(_below_loud(low), np.where(has_speech, relative, np.nan))

    def filled(self, wave: np.ndarray, source: np.ndarray, target: Levels) -> np.ndarray:
        """Add to a converted wave the noise that it lacks."""
        power = self._power(wave)
        low, _ = self._decibels(power)
        high = target.nearest(_below_loud(low))
        if np.isnan(high[:, self._high_hertz < self.rate / 2]).any():
            high = np.where(np.isnan(high), self.levels(source).high, high)
        high = (
            scipy.ndimage.gaussian_filter1d(np.nan_to_num(high, nan=2 * EMPTY_DB), 0.7, axis=0)
            + low[:, -1:]
        )
        wanted = 10 ** (high @ self._spread / 10).astype(np.float32)
        is_above = np.interp(self._hertz, self._edge * np.array([PASSBAND, 1]), (0, 1))
        is_above *= np.interp(self._hertz, HIGHEST_HERTZ * np.array([PASSBAND, 1]), (1, 0))
        gains = np.sqrt((wanted - power).clip(min=0) * is_above.astype(np.float32))
        spectra = self._spectra(self._noise(wave)) * gains
        return wave + istft(spectra, self._window, len(self._window) // 2, len(wave))

    def _noise(self, wave: np.ndarray) -> np.ndarray:
        """Return noise of unit power that pulses with the wave, as breath does with the voice."""
        power = np.square(np.diff(wave, 2, prepend=0, append=0), dtype=np.float64)
        quick, slow = (
            scipy.ndimage.uniform_filter1d(power, round(s * self.rate)) for s in (0.002, 0.016)
        )
        pulses = np.sqrt(quick.clip(min=0) / slow.clip(min=1e-14)).astype(np.float32)
        return pulses * np.random.default_rng(0).standard_normal(len(wave), np.float32)

    def _spectra(self, wave: np.ndarray) -> np.ndarray:
        hop = len(self._window) // 2
        return stft(np.pad(wave, (hop, 2 * hop)), self._window, hop)

    def _power(self, wave: np.ndarray) -> np.ndarray:
        """Return (frames, bins), which is 1 for white noise of unit power."""
        return np.abs(self._spectra(wave)) ** 2 / np.square(self._window).sum()

    def _decibels(self, power: np.ndarray) -> list[np.ndarray]:
        return np.split(10 * np.log10(power @ self._bands + 1e-16), [LOW_BANDS], axis=1)

    @property
    def _edge(self) -> float:
        return self.model_rate / 2

    @cached_property
    def _window(self) -> np.ndarray:
        size = 2 * scipy.fft.next_fast_len(round(WINDOW_SECONDS * self.rate / 2), real=True)
        return hann(size, size)

    @cached_property
    def _hertz(self) -> np.ndarray:
        return scipy.fft.rfftfreq(len(self._window), 1 / self.rate)

    @cached_property
    def _high_hertz(self) -> np.ndarray:
        return np.geomspace(0.96 * self._edge, max(HIGHEST_HERTZ, self.model_rate), HIGH_BANDS)

    @cached_property
    def _spread(self) -> np.ndarray:
        return interpolation(self._high_hertz, self._hertz).astype(np.float32)

    @cached_property
    def _bands(self) -> np.ndarray:
        """Return the (bins, bands) weights of the low and the high bands."""
        top = PASSBAND * self._edge
        centres = hertz_between(100, 0.9 * top, np.linspace(0, 1, LOW_BANDS))
        low = interpolation(centres, self._hertz) * (self._hertz < top)
        weights = np.r_[low, self._spread * (self._hertz >= top)].T
        return (weights / weights.sum(0).clip(min=1e-9)).astype(np.float32)


def _below_loud(low: np.ndarray) -> np.ndarray:
    return (low - np.quantile(low.max(1), 0.95)).clip(min=-90).astype(np.float32)


# A target that was recorded in a narrower band than the model's, as by a telephone.

NARROWEST_HERTZ = 3000
CLIFF_DB, CLIFF_HERTZ = 25, 600
"""A recording's band ends where its spectrum falls so far within so many hertz, for good."""


def band_edge(wave: np.ndarray, rate: int) -> float:
    """Return the frequency at which a recording's sound is cut off, or half its rate."""
    window = hann(512, 512)
    power = np.square(np.abs(stft(np.pad(wave, 512), window, 256))).mean(0)
    decibels = scipy.ndimage.uniform_filter1d(10 * np.log10(power + 1e-20), 3)
    hertz = scipy.fft.rfftfreq(len(window), 1 / rate)
    loudest_above = np.maximum.accumulate(decibels[::-1])[::-1]
    step = hertz.searchsorted(CLIFF_HERTZ)
    is_cliff = (decibels[:-step] - loudest_above[step:] > CLIFF_DB) & (
        hertz[:-step] >= NARROWEST_HERTZ
    )
    edge = hertz[is_cliff.argmax()]
    return float(edge) if is_cliff.any() and edge < 0.4 * rate else rate / 2


def with_source_above(output: np.ndarray, source: np.ndarray, rate: int, edge: float) -> np.ndarray:
    """Give a conversion the source's own sound above `edge`, where the target shows nothing."""
    size = scipy.fft.next_fast_len(len(output) + 512, real=True)
    is_above = np.interp(scipy.fft.rfftfreq(size, 1 / rate), (edge, edge + CLIFF_HERTZ / 2), (0, 1))
    change = scipy.fft.irfft(scipy.fft.rfft(source - output, size) * is_above, size)[: len(output)]
    return output + change.astype(output.dtype)
