"""From the probabilities of overlapping windows to events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
from scipy.special import expit

from common.data.layout.stretches import BACKGROUND
from common.methods.classifier.data.labels import LabelScheme

CHANGE_COST = 1.5
"""In nats, for windows that do not overlap. A change of label must gain as much."""
LEAST_PROBABILITY = 1e-3
UNKNOWN_FROM = 3.0
"""A window is cut anywhere, and so less like training's examples than those are like each other."""


@dataclass(frozen=True)
class Event:
    places: range
    """Its rows or samples."""
    label: str
    confidence: float = 1.0


def events_in(
    scheme: LabelScheme, windows: Sequence[range], probabilities: np.ndarray, novelty: np.ndarray
) -> Iterator[Event]:
    """Yield the events of an unbroken run of windows. Each speaks for its middle."""
    middles = [(own.start + own.stop) // 2 for own in windows]
    edges = [windows[0].start, *((a + b) // 2 for a, b in pairwise(middles)), windows[-1].stop]
    overlap = sum(map(len, windows)) / (edges[-1] - edges[0])
    unknown = np.nan_to_num(expit(2 * (novelty - UNKNOWN_FROM)))[:, None]
    chances = scheme.favoured(probabilities) * (1 - unknown)
    # Each track's states are some classes, and then none of them.
    tracks = (
        [[*range(len(scheme.classes))]]
        if scheme.is_exclusive
        else [[c] for c in range(len(scheme.classes))]
    )
    for classes in tracks:
        none = unknown if scheme.is_exclusive else 1 - chances[:, classes]
        states = np.hstack([chances[:, classes], none]).clip(min=LEAST_PROBABILITY)
        path, first = likeliest_path(np.log(states), CHANGE_COST * overlap), 0
        for state, run in groupby(path):
            stop = first + len(list(run))
            if state < len(classes) and (label := scheme.classes[classes[state]]) != BACKGROUND:
                confidence = float(probabilities[first:stop, classes[state]].mean())
                yield Event(range(edges[first], edges[stop]), label, confidence)
            first = stop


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
