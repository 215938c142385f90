"""Finding values that no measurement gave, such as an instrument's overload reading of 9.9e37."""

from collections.abc import Sequence

import numpy as np

from common.core.console import notice

ABSURD = 1e30
"""A value this large is a marker, whatever the rest of the data is like."""
ABSURD_FACTOR, SUSPICIOUS_FACTOR = 1e9, 1e3
"""How many times a channel's usual peak a value may be before it is refused, or warned of."""


def find_outliers(examples: Sequence[np.ndarray], places: Sequence[str]) -> dict[int, str]:
    """Return a sentence for each (time, channels) example that must be refused, and warn of others.

    One such value ruins the statistics that every example is scaled by.
    """
    peaks = np.stack([np.abs(np.nan_to_num(values)).max(axis=0) for values in examples])
    peaks = peaks.astype(np.float64)  # (examples, channels)
    usual = np.array([np.median(own[own > 0]) if own.any() else 1.0 for own in peaks.T])
    factors = np.where(peaks >= ABSURD, np.inf, peaks / usual)

    def sentence(index: int) -> str:
        channel = factors[index].argmax()
        values = np.nan_to_num(examples[index][:, channel])
        text = f"{places[index]} has the value {values[np.abs(values).argmax()]:.3g}"
        if usual[channel] < peaks[index, channel]:
            text += f", where most stay near {usual[channel]:.3g}"
        return text

    worst = factors.max(axis=1)
    refused = {index: sentence(index) for index in np.flatnonzero(worst > ABSURD_FACTOR).tolist()}
    suspicious = np.flatnonzero((worst > SUSPICIOUS_FACTOR) & (worst <= ABSURD_FACTOR))
    if len(suspicious):
        largest = int(suspicious[worst[suspicious].argmax()])
        notice(
            f"Warning: {sentence(largest)} ({len(suspicious):,} "
            "examples have such values). If that marks an overload or a gap, write NaN instead."
        )
    return refused
