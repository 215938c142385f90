"""A conversion's levels: the target's long-term spectrum, at the source's loudness."""

from typing import NamedTuple

import numpy as np
import scipy

# Bringing a conversion's long-term spectrum to the target's, where both are long enough to say.
#
# A model that has been trained on few speakers lands between a new voice and those it knows. This
# is the classic post-filter on cepstral means and variances, or adaptive instance norm on the
# output.

ENVELOPE_SHARE = 0.3
"""The cepstral coefficients that are changed. The higher ones hold the pitch."""
TYPICAL_GAIN = 1.2
"""About how much too smooth a model's output is. It stands in where speech is too short."""


def trust(seconds: float) -> float:
    """Return how far averages over this much speech are a voice's (1) and not a word's (0)."""
    return float(np.interp(seconds, (0.6, 2.0), (0, 1)))


class Timbre(NamedTuple):
    """The long-term statistics of a voice's cepstra."""

    moments: np.ndarray
    """(3, mels): the count, sum and sum of squares of the cepstra of frames with speech."""

    @classmethod
    def of(cls, mels: np.ndarray) -> "Timbre":
        """Measure the long-term spectrum of the speech in some log-mels."""
        level = np.nan_to_num(mels).max(axis=1)
        speech = mels[level > np.quantile(level, 0.95) - 1.5]  # within 30 dB of the loud frames
        cepstra = scipy.fft.dct(speech.astype(np.float64), norm="ortho")
        return cls(np.stack([(cepstra**power).sum(axis=0) for power in range(3)]))

    @property
    def frames(self) -> float:
        return self.moments[0, 0]

    def mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each band's mean and standard deviation."""
        _, mean, square = self.moments / self.frames
        return mean, np.sqrt((square - mean**2).clip(min=1e-8))


def match_timbre(mels: np.ndarray, target: Timbre, frames_per_second: float) -> np.ndarray:
    """Move the means and deviations of the envelope's cepstra to the target's."""
    timbre = Timbre.of(mels)
    share = trust(min(timbre.frames, target.frames) / frames_per_second)
    (mean, std) = timbre.mean_and_std()
    (wanted_mean, wanted_std) = target.mean_and_std()
    gain = share * (wanted_std / std).clip(0.7, 1.6) + (1 - share) * TYPICAL_GAIN
    gain[0] = 1  # the rise and fall of loudness belongs to the words
    change = share * (wanted_mean - mean) + (gain - 1) * (scipy.fft.dct(mels, norm="ortho") - mean)
    change[:, round(ENVELOPE_SHARE * mels.shape[1]) :] = 0
    return mels + scipy.fft.idct(change, norm="ortho")


# Keeping the source's loudness.

HIGHEST_PEAK = 0.98
RAMP_SAMPLES = 161


def as_loud_as(wave: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Give a wave the source's power and its digital silence."""
    is_sound = scipy.ndimage.maximum_filter1d(source != 0, RAMP_SAMPLES)
    wave = wave * scipy.ndimage.uniform_filter1d(is_sound.astype(np.float32), RAMP_SAMPLES)
    return (wave * (source.std() / (np.sqrt(np.square(wave).mean()) + 1e-12))).astype(np.float32)


def without_clipping(wave: np.ndarray, rate: int) -> np.ndarray:
    """Duck what would clip, within a hundredth of a second."""
    if np.abs(wave).max() <= HIGHEST_PEAK:
        return wave
    ramp = rate // 100 | 1
    excess = scipy.ndimage.maximum_filter1d(np.abs(wave) / HIGHEST_PEAK, ramp).clip(min=1)
    return wave / scipy.ndimage.uniform_filter1d(excess, ramp)
