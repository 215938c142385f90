"""The fundamental frequency of speech, by autocorrelation and a Viterbi path (Boersma 1993)."""

from typing import NamedTuple

import numpy as np
import scipy

RATE, HOP = 16_000, 160
"""Speech is analysed at this rate, in frames that lie this many samples apart."""

LOWEST_HERTZ = 55
HIGHEST_HERTZ = 600
STEPS_PER_OCTAVE = 48
HIGHEST_SUNG_HERTZ = 1100
WINDOW = 800
FFT_SIZE = 2048
VOICING_THRESHOLD = 0.36
OCTAVE_COST, JUMP_COST, SWITCH_COST = 0.03, 1.0, 0.35
"""For each octave down, for each octave of a jump, and for each start or end of voicing."""
TYPICAL_HERTZ = 150.0


class Melody(NamedTuple):
    """Each frame's pitch, and whether it is voiced."""

    hertz: np.ndarray
    """Of each frame. Across unvoiced frames it is interpolated."""
    voiced: np.ndarray


def frames_of(wave: np.ndarray, size: int) -> np.ndarray:
    """Return a view of (1 + samples // HOP, size), each frame centred on a multiple of `HOP`."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(wave, size // 2), size)[::HOP]


def track_f0(wave: np.ndarray, is_song: bool = False) -> Melody:
    """Follow one voice's pitch. In speech, a second pass avoids pitches far from the first's."""
    highest = HIGHEST_SUNG_HERTZ if is_song else HIGHEST_HERTZ
    octaves = np.arange(np.log2(LOWEST_HERTZ), np.log2(highest), 1 / STEPS_PER_OCTAVE)
    correlation, level = _correlations(wave, octaves)
    quiet = np.interp(level / (np.quantile(level, 0.95) + 1e-12), (0.01, 0.06), (0.5, 0))
    scores = correlation + OCTAVE_COST * (octaves - np.log2(TYPICAL_HERTZ))
    path = _best_path(octaves, scores, VOICING_THRESHOLD + quiet)
    if (voiced := path < len(octaves)).any() and not is_song:
        clear = voiced & (level >= np.median(level[voiced]))
        distance = np.abs(octaves - np.median(octaves[path[clear]]))
        scores = scores - 0.4 * (distance - 0.6).clip(min=0)
        path = _best_path(octaves, scores, VOICING_THRESHOLD + quiet)
    if not (voiced := path < len(octaves)).any():
        return Melody(np.full(len(path), TYPICAL_HERTZ), voiced)

    frames = np.flatnonzero(voiced)
    steps = path[frames].clip(1, len(octaves) - 2)
    below, peak, above = (correlation[frames, steps + offset] for offset in (-1, 0, 1))
    vertex = 0.5 * (above - below) / (2 * peak - above - below).clip(min=1e-6)
    exact = octaves[steps] + vertex.clip(-1, 1) / STEPS_PER_OCTAVE
    return Melody(2 ** np.interp(np.arange(len(path)), frames, exact), voiced)


def _correlations(wave: np.ndarray, octaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalised autocorrelation at each of these pitches, and each frame's level.

    The spectrum is compressed first, so that one strong formant does not pass for the pitch
    (Tolonen and Karjalainen 2000).
    """
    window = np.hanning(WINDOW).astype(np.float32)
    hertz = scipy.fft.rfftfreq(FFT_SIZE, 1 / RATE)
    hertz = hertz[hertz < 2500]
    cosines = np.cos(2 * np.pi * hertz[:, None] / 2**octaves)
    frames = frames_of(wave, WINDOW)
    frames = (frames - frames.mean(1, keepdims=True)) * window
    magnitude = np.abs(scipy.fft.rfft(frames, FFT_SIZE)[:, : len(hertz)])
    magnitude *= np.interp(hertz, (40, 80, 1000, 2500), (0, 1, 1, 0))
    background = np.quantile(magnitude, 0.1, axis=0)  # the hum of the mains has a pitch too
    magnitude = np.maximum(magnitude - 1.3 * background, 0.1 * magnitude)
    compressed = magnitude**1.2
    window_power = np.abs(scipy.fft.rfft(window, FFT_SIZE)[: len(hertz)]) ** 2
    window_power[0] /= 2
    taper = (window_power @ cosines / window_power.sum()).clip(
        min=0.5
    )  # what the window alone takes away
    correlation = compressed @ cosines / (compressed.sum(1, keepdims=True) + 1e-12) / taper
    return correlation, np.linalg.norm(magnitude, axis=1)


def _best_path(octaves: np.ndarray, scores: np.ndarray, unvoiced: np.ndarray) -> np.ndarray:
    """Return each frame's place among `octaves`. One more than the last means unvoiced."""
    costs = np.full((len(octaves) + 1,) * 2, SWITCH_COST, np.float32)
    jumps = np.abs(octaves[:, None] - octaves)
    costs[:-1, :-1] = JUMP_COST * jumps * np.interp(jumps, (0, 0.2), (0.3, 1))
    costs[-1, -1] = 0
    scores = np.c_[scores, unvoiced].astype(np.float32)
    totals = scores.copy()
    for frame in range(1, len(scores)):
        totals[frame] += (totals[frame - 1] - totals[frame - 1].max() - costs).max(1)
    path = np.full(len(scores), totals[-1].argmax())
    for frame in range(len(scores) - 2, -1, -1):
        path[frame] = (totals[frame] - costs[path[frame + 1]]).argmax()
    return path
