"""A source-filter vocoder: speech as a pitch, an envelope and a share of noise, every 10 ms.

It follows WORLD (Morise, Yokomori and Ozawa 2016).
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, rfft, rfftfreq

from common.audio.speech.f0 import HOP, RATE, frames_of, track_f0

BANDS = 80
FFT_SIZE = 1024
FLOOR = -11.5
"""The log amplitude of 16-bit rounding noise. What lies below it is not sound."""
UNVOICED_HERTZ = 220.0
"""The envelope of an unvoiced frame is as smooth as that of a voice at this pitch."""
NOISE_HERTZ = np.array([0, 500, 1000, 2000, 3000, 4500, 6000, 8000])
"""The frequencies at which the share of noise in voiced sound is kept."""

_HERTZ = rfftfreq(FFT_SIZE, 1 / RATE)


class Frames(NamedTuple):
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


def analyse(wave: np.ndarray) -> Frames:
    """Take speech at `RATE` apart into 1 + samples // HOP frames."""
    hertz, voiced = track_f0(wave)
    octaves = np.log2(hertz).astype(np.float32)
    return Frames(_envelope(wave, hertz, voiced), octaves, voiced, _noise(wave, hertz[:, None]))


def synthesise(frames: Frames, samples: int, tries: int = 1) -> np.ndarray:
    """Make a wave whose analysis gives these frames.

    Synthesis blurs an envelope, so each try is analysed and its blur is made up for.
    """
    frames = Frames(*(part[: 1 + samples // HOP] for part in frames))
    wanted = frames.envelope
    for _ in range(tries):
        heard = _envelope(_filtered_source(frames, samples), 2.0**frames.octaves, frames.voiced)
        frames = frames._replace(envelope=frames.envelope + 0.7 * (wanted - heard).clip(-1, 1))
    return _filtered_source(frames, samples)


def _envelope(wave: np.ndarray, hertz: np.ndarray, voiced: np.ndarray) -> np.ndarray:
    spectra = _cheap_trick(wave, np.where(voiced, hertz, UNVOICED_HERTZ)[:, None])
    return (spectra @ _to_bands()).clip(min=FLOOR).astype(np.float32)


def _noise(wave: np.ndarray, hertz: np.ndarray) -> np.ndarray:
    """Measure in each band how little four periods resemble themselves a period later."""
    window = _periods_window(hertz, 4)
    power, own = (np.abs(rfft(x)) ** 2 for x in (frames_of(wave, FFT_SIZE) * window, window))
    own[:, 0] /= 2
    bands = interpolation(NOISE_HERTZ, _HERTZ).T
    tries = []
    for detuning in (0.99, 0.995, 1, 1.005, 1.01):
        cosines = np.cos((2 * np.pi * _HERTZ / (hertz * detuning)).astype(np.float32))
        taper = (own * cosines).sum(1, keepdims=True) / own.sum(1, keepdims=True)
        tries.append((power * cosines) @ bands / (power @ bands + 1e-12) / taper)
    best = np.stack(tries)[:, :, :5].mean(2).argmax(0)
    correlation = np.stack(tries)[best, np.arange(len(best))]
    # A gliding pitch lowers the correlation too, and is no noise. The factor allows for that.
    return 1.5 * np.log((1 - correlation).clip(1e-3, 1)).astype(np.float32)


def _periods_window(hertz: np.ndarray, periods: int) -> np.ndarray:
    places = (np.arange(FFT_SIZE) - FFT_SIZE // 2) * hertz / RATE
    return 0.5 + 0.5 * np.cos(np.pi * (2 * places / periods).clip(-1, 1))


def _filtered_source(frames: Frames, samples: int) -> np.ndarray:
    """Send pulses and noise through the minimum-phase filter of each frame's envelope."""
    envelope, octaves, voiced, log_share = (np.concatenate([part, part[-1:]]) for part in frames)
    at = np.arange((len(envelope) - 1) * HOP) / HOP
    pulses = _pulses(2 ** np.interp(at, np.arange(len(octaves)), octaves))
    noise = np.random.default_rng(0).standard_normal(len(at))
    window = np.hanning(2 * HOP + 1)[:-1]
    pulses, noise = (rfft(frames_of(x, 2 * HOP) * window, FFT_SIZE) for x in (pulses, noise))
    share = np.where(
        voiced[:, None], np.exp(log_share @ interpolation(NOISE_HERTZ, _HERTZ)), 1
    ).clip(max=1)
    source = pulses * np.sqrt(1 - share) + noise * np.sqrt(share)
    source *= np.interp(_HERTZ, (20, 60), (0, 1))

    cepstra = irfft(envelope @ interpolation(band_hertz(), _HERTZ))
    cepstra[:, 1 : FFT_SIZE // 2] *= 2
    cepstra[:, FFT_SIZE // 2 + 1 :] = 0
    wave = np.zeros(len(envelope) * HOP + FFT_SIZE)
    for frame, piece in enumerate(irfft(source * np.exp(rfft(cepstra)))):
        wave[frame * HOP : frame * HOP + FFT_SIZE] += piece
    return wave[HOP : HOP + samples].astype(np.float32)


def _pulses(hertz: np.ndarray) -> np.ndarray:
    """Sum all harmonics below half the rate, at a power of 1. The highest one fades in."""
    phase = 2 * np.pi * (np.cumsum(hertz / RATE) % 1) + 1e-9
    count, part = np.divmod(0.99 * RATE / 2 / hertz, 1)
    whole = np.sin((count - 0.5) * phase) / (2 * np.sin(phase / 2)) - 0.5  # Dirichlet's kernel
    return (whole + part * np.cos(count * phase)) * np.sqrt(4 * hertz / RATE)


def _cheap_trick(wave: np.ndarray, hertz: np.ndarray) -> np.ndarray:
    """Return each frame's log amplitude without its harmonics, by CheapTrick (Morise 2015)."""
    window = _periods_window(hertz, 3)
    window /= np.linalg.norm(window, axis=1, keepdims=True)
    frames = frames_of(wave, FFT_SIZE) * window
    frames -= window * frames.sum(1, keepdims=True) / window.sum(1, keepdims=True)
    power = np.abs(rfft(frames)) ** 2

    bins, spacing = np.arange(power.shape[1]), hertz * FFT_SIZE / RATE
    mirror = np.rint(spacing - bins).astype(int)
    power += np.take_along_axis(power, mirror.clip(min=0), 1) * (mirror > 0)
    lags = np.minimum(np.arange(FFT_SIZE), FFT_SIZE - np.arange(FFT_SIZE)) * hertz / RATE
    smooth = rfft(irfft(power) * np.sinc(2 / 3 * lags)).real  # averaged over 2/3 of the pitch
    floor = 1e-9 * smooth.max(1, keepdims=True) + np.exp(2 * FLOOR - 1)
    lifter = np.sinc(lags) * (1.3 - 0.3 * np.cos(2 * np.pi * lags))
    return 0.5 * rfft(irfft(np.log(np.maximum(smooth, floor))) * lifter).real


@cache
def _to_bands() -> np.ndarray:
    weights = interpolation(band_hertz(), _HERTZ).T
    return weights / weights.sum(0)
