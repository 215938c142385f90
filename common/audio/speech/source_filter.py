"""A source-filter vocoder: speech as a pitch, an envelope and a share of noise, every 10 ms.

It follows WORLD (Morise, Yokomori and Ozawa 2016).
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy

from common.audio.spectrogram import hann, overlap_add
from common.audio.speech.f0 import HOP, RATE, frames_of, track_f0

BANDS = 80
FFT_SIZE = 1024
FLOOR = -11.5
"""The log amplitude of 16-bit rounding noise. What lies below it is not sound."""
UNVOICED_HERTZ = 220.0
"""The envelope of an unvoiced frame is as smooth as that of a voice at this pitch."""
NOISE_HERTZ = np.array([0, 500, 1000, 2000, 3000, 4500, 6000, 8000])
"""The frequencies at which the share of noise in voiced sound is kept."""

_HERTZ = scipy.fft.rfftfreq(FFT_SIZE, 1 / RATE).astype(np.float32)


class Frames(NamedTuple):
    """Speech as the vocoder describes it, frame by frame."""

    envelope: np.ndarray
    """(frames, BANDS): the natural logarithm of the amplitude at `band_hertz()`."""
    octaves: np.ndarray
    """The base-2 logarithm of the pitch in hertz."""
    voiced: np.ndarray
    noise: np.ndarray
    """(frames, 8): the natural logarithm of the share of the power that is not periodic."""


@cache
def band_hertz() -> np.ndarray:
    """Return the frequencies at which an envelope is kept, evenly spaced in mels."""
    return 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), BANDS))


def interpolation(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the matrix (known, wanted) that interpolates rows of values linearly."""
    return np.stack([np.interp(wanted, known, row) for row in np.eye(len(known))])


def log_level(envelope: np.ndarray) -> np.ndarray:
    """Return the logarithm of each frame's root mean square."""
    widths = np.gradient(band_hertz())
    return 0.5 * np.log(np.exp(2 * envelope.astype(np.float64)) @ (widths / widths.sum()))


def analyse(wave: np.ndarray, is_song: bool = False) -> Frames:
    """Take speech at `RATE` apart into 1 + samples // HOP frames."""
    wave = wave.astype(np.float32)
    hertz, voiced = track_f0(wave, is_song)
    envelope = _cheap_trick(hertz, voiced)(wave)
    return Frames(envelope, np.log2(hertz).astype(np.float32), voiced, _noise(wave, hertz))


def synthesise(frames: Frames, samples: int, tries: int = 1) -> np.ndarray:
    """Make a wave whose analysis gives these frames.

    Synthesis blurs an envelope, so each try is analysed and its blur is made up for.
    """
    frames = Frames(*(part[: 1 + samples // HOP] for part in frames))
    source = _source_spectra(frames)
    envelope = frames.envelope
    envelope_of = _cheap_trick(2.0**frames.octaves, frames.voiced)
    for _ in range(tries):
        heard = envelope_of(_filtered(source, envelope, samples))
        envelope = envelope + 0.7 * (frames.envelope - heard).clip(-1, 1)
    return _filtered(source, envelope, samples)


def _noise(wave: np.ndarray, hertz: np.ndarray) -> np.ndarray:
    """Measure in each band how little four periods resemble themselves a period later."""
    hertz = hertz[:, None].astype(np.float32)
    window = _periods_window(hertz, 4)
    power, window_power = (
        np.abs(scipy.fft.rfft(x)) ** 2 for x in (frames_of(wave, FFT_SIZE) * window, window)
    )
    window_power[:, 0] /= 2
    window_power /= window_power.sum(1, keepdims=True)
    bands = _spreading(NOISE_HERTZ).T
    angles = 2 * np.pi * _HERTZ / hertz
    tries = []
    total = power @ bands + 1e-12
    for detuning in (0.99, 0.995, 1, 1.005, 1.01):
        cosines = np.cos(angles / detuning)
        tries.append(
            (power * cosines) @ bands / total / (window_power * cosines).sum(1, keepdims=True)
        )
    best = np.stack(tries)[:, :, :5].mean(2).argmax(0)
    correlation = np.stack(tries)[best, np.arange(len(best))]
    # A gliding pitch lowers the correlation too, and is no noise. The factor allows for that.
    return 1.5 * np.log((1 - correlation).clip(1e-3, 1))


def _periods_window(hertz: np.ndarray, periods: int) -> np.ndarray:
    places = (np.arange(FFT_SIZE, dtype=np.float32) - FFT_SIZE // 2) * (2 * hertz / RATE / periods)
    return 0.5 + 0.5 * np.cos(np.pi * places.clip(-1, 1))


def _source_spectra(frames: Frames) -> np.ndarray:
    """Mix pulses and noise into a flat spectrum for each frame, and for one after the last."""
    _, octaves, voiced, log_share = (np.concatenate([part, part[-1:]]) for part in frames)
    index = np.arange((len(octaves) - 1) * HOP) / HOP
    pulses = _pulses(2 ** np.interp(index, np.arange(len(octaves)), octaves))
    noise = np.random.default_rng(0).standard_normal(len(index))
    window = hann(2 * HOP, 2 * HOP)
    pulses, noise = (
        scipy.fft.rfft(frames_of(x.astype(np.float32), 2 * HOP) * window, FFT_SIZE)
        for x in (pulses, noise)
    )
    share = np.exp((log_share * voiced[:, None]).astype(np.float32) @ _spreading(NOISE_HERTZ))
    source = pulses * np.sqrt((1 - share).clip(min=0)) + noise * np.sqrt(share.clip(max=1))
    return source * np.interp(_HERTZ, (20, 60), (0, 1)).astype(np.float32)


def _filtered(source: np.ndarray, envelope: np.ndarray, samples: int) -> np.ndarray:
    """Send a source through the minimum-phase filter of each frame's envelope."""
    envelope = np.concatenate([envelope, envelope[-1:]]).astype(np.float32)
    gain, phase = (envelope @ matrix for matrix in _minimum_phase())
    pieces = scipy.fft.irfft(source * np.exp(gain) * (np.cos(phase) + 1j * np.sin(phase)))
    return overlap_add(pieces, HOP)[HOP : HOP + samples]


@cache
def _minimum_phase() -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices from an envelope to its filter's log gain and phase."""
    cepstra = scipy.fft.irfft(interpolation(band_hertz(), _HERTZ))
    cepstra[:, 1 : FFT_SIZE // 2] *= 2
    cepstra[:, FFT_SIZE // 2 + 1 :] = 0
    return scipy.fft.rfft(cepstra).real.astype(np.float32), scipy.fft.rfft(cepstra).imag.astype(
        np.float32
    )


def _pulses(hertz: np.ndarray) -> np.ndarray:
    """Sum all harmonics below half the rate, at a power of 1. The highest one fades in."""
    phase = 2 * np.pi * (np.cumsum(hertz / RATE) % 1) + 1e-9
    count, part = np.divmod(0.99 * RATE / 2 / hertz, 1)
    whole = np.sin((count - 0.5) * phase) / (2 * np.sin(phase / 2)) - 0.5  # Dirichlet's kernel
    return (whole + part * np.cos(count * phase)) * np.sqrt(4 * hertz / RATE)


def _cheap_trick(hertz: np.ndarray, voiced: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return what finds the envelopes of waves with this melody, by CheapTrick (Morise 2015)."""
    hertz = np.where(voiced, hertz, UNVOICED_HERTZ)[:, None].astype(np.float32)
    window = _periods_window(hertz, 3)
    window /= np.linalg.norm(window, axis=1, keepdims=True)
    spacing = hertz * FFT_SIZE / RATE
    bins = np.arange(len(_HERTZ), dtype=np.float32)
    mirror = np.rint(spacing - bins[: int(spacing.max()) + 1]).astype(int)
    lags = bins * hertz / RATE
    averaging = np.sinc(2 / 3 * lags.astype(np.float64))  # over 2/3 of the pitch
    lifter = np.sinc(lags) * (1.3 - 0.3 * np.cos(2 * np.pi * lags))

    def envelope_of(wave: np.ndarray) -> np.ndarray:
        frames = frames_of(wave, FFT_SIZE) * window
        frames -= window * (frames.sum(1, keepdims=True) / window.sum(1, keepdims=True))
        power = np.abs(scipy.fft.rfft(frames)) ** 2
        power[:, : mirror.shape[1]] += np.take_along_axis(power, mirror.clip(0), 1) * (mirror > 0)
        # A spectrum of power spans more than single precision does.
        smooth = scipy.fft.dct(scipy.fft.idct(power.astype(np.float64), 1) * averaging, 1).astype(
            np.float32
        )
        floor = 1e-9 * smooth.max(1, keepdims=True) + math.exp(2 * FLOOR - 1)
        cepstra = scipy.fft.idct(np.log(np.maximum(smooth, floor)), 1) * lifter
        return (0.5 * cepstra @ _cepstra_to_bands()).clip(min=FLOOR)

    return envelope_of


@cache
def _cepstra_to_bands() -> np.ndarray:
    weights = interpolation(band_hertz(), _HERTZ).T
    return (scipy.fft.dct(np.eye(len(_HERTZ)), 1) @ (weights / weights.sum(0))).astype(np.float32)


def _spreading(known: np.ndarray) -> np.ndarray:
    return interpolation(known, _HERTZ).astype(np.float32)
