"""From the probabilities of overlapping windows to events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, zip_longest

import numpy as np
from scipy.special import expit

from common.data.layout.stretches import BACKGROUND
from common.methods.classifier.data.labels import LabelScheme

CHANGE_COST = 1.5
"""In nats, for windows that do not overlap. A change of label must gain as much."""
LEAST_PROBABILITY = 1e-3
UNKNOWN = "unknown"
"""The label of a stretch that is unlike all that the model has learned."""
Run = tuple[int, slice, range]


@dataclass(frozen=True)
class Event:
    places: range
    """Its rows or samples."""
    label: str
    confidence: float = 1.0


def events_in(
    scheme: LabelScheme, windows: Sequence[range], probabilities: np.ndarray, novelty: np.ndarray
) -> Iterator[Event]:
    """Yield the events of an unbroken run of windows. Each speaks for its middle.

    A window whose `novelty` is above 0 speaks for `unknown`.
    """
    middles = [(own.start + own.stop) // 2 for own in windows]
    edges = [windows[0].start, *((a + b) // 2 for a, b in pairwise(middles)), windows[-1].stop]
    overlap = sum(map(len, windows)) / (edges[-1] - edges[0])
    unknown = np.nan_to_num(expit(2 * novelty))[:, None]
    chances = scheme.favoured(probabilities) * (1 - unknown)
    change_cost = CHANGE_COST * overlap

    def runs(states: np.ndarray) -> Iterator[Run]:
        """Yield each run of the likeliest path: its state, its windows and its places."""
        first = 0
        path = likeliest_path(np.log(states.clip(min=LEAST_PROBABILITY)), change_cost)
        for state, run in groupby(path):
            stop = first + len(list(run))
            yield state, slice(first, stop), range(edges[first], edges[stop])
            first = stop

    # Exclusive classes and `unknown` are the states of one track. Otherwise each has its own.
    labels, states = [*scheme.classes, UNKNOWN], np.hstack([chances, unknown])
    confidences = np.hstack([probabilities, unknown])
    found = []
    if scheme.is_exclusive:
        found = _without_changes(list(runs(states)), len(scheme.classes), len(windows[0]))
    for column in () if scheme.is_exclusive else range(len(labels)):
        track = np.stack([states[:, column], 1 - states[:, column]], axis=1)
        found += [(column, rows, places) for state, rows, places in runs(track) if state == 0]
    for column, rows, places in found:
        if labels[column] != BACKGROUND:
            yield Event(places, labels[column], float(confidences[rows, column].mean()))


def _without_changes(runs: Sequence[Run], unknown: int, window: int) -> list[Run]:
    """Divide a brief unknown run between two classes among them.

    A window across a change from one class to another is like neither, and is no event.
    """
    result = list(runs[:1])
    start = None
    for (state, rows, places), following in zip_longest(runs[1:], runs[2:]):
        before, before_rows, before_places = result[-1]
        if state == unknown and following and following[0] != before and len(places) <= window:
            start = (places.start + places.stop) // 2
            result[-1] = before, before_rows, range(before_places.start, start)
        else:
            result.append((state, rows, range(start or places.start, places.stop)))
            start = None
    return result


def likeliest_path(scores: np.ndarray, change_cost: float) -> list[int]:
    """Return the path through (steps, states) with the best sum, less its changes (Viterbi)."""
    totals, stays, leaders = scores[0], [], []
    for own in scores[1:]:
        leaders.append(int(totals.argmax()))
        stays.append(totals >= totals.max() - change_cost)
        totals = np.maximum(totals, totals.max() - change_cost) + own
    path = [int(totals.argmax())]
    for stay, leader in zip(reversed(stays), reversed(leaders), strict=True):
        path.append(path[-1] if stay[path[-1]] else leader)
    return path[::-1]


def merged(events: Sequence[Event], longest_pause: int) -> list[Event]:
    """Join an event with the one before it, if that has its label and ends shortly before."""
    result: list[Event] = []
    for event in sorted(events, key=lambda own: own.places.start):
        last = result[-1] if result else None
        if (
            last
            and last.label == event.label
            and event.places.start - last.places.stop <= longest_pause
        ):
            lengths = len(last.places), len(event.places)
            confidence = float(np.average([last.confidence, event.confidence], weights=lengths))
            result[-1] = replace(
                last, places=range(last.places.start, event.places.stop), confidence=confidence
            )
        else:
            result.append(event)
    return result
