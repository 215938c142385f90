"""Event-based precision, recall and F1, for data with labelled stretches."""

from collections.abc import Collection, Sequence

from common.data.reader_options import Hints
from common.methods.classifier.events.recordings import (
    find_events,
    labelled_events,
)
from common.methods.classifier.events.smoothing import Event
from common.methods.classifier.predictor import ClassifierPredictor

LEAST_OVERLAP = 0.5
"""Of two events' intersection over their union."""


def event_metrics(
    predictor: ClassifierPredictor, source: str, hints: Hints, names: Collection[str]
) -> dict[str, float]:
    """Score the events of the recordings with these names, if any has several stretches."""
    opened = (one for one in predictor.modality.long_recordings(source, hints) if one.name in names)
    pairs = [(one, events) for one in opened if (events := labelled_events(predictor, one))]
    if all(len({event.places for event in events}) < 2 for _, events in pairs):
        return {}
    hits = said = true = 0
    for recording, labelled in pairs:
        found = find_events(predictor, recording.scan())
        found = [event for event in found if event.label in predictor.classes]
        hits += count_hits(found, labelled)
        said += len(found)
        true += len(labelled)
    return {
        "event_precision": hits / max(1, said),
        "event_recall": hits / true,
        "event_f1": 2 * hits / (said + true),
    }


def count_hits(found: Sequence[Event], true: Sequence[Event]) -> int:
    """Count the true events that a found one of their class overlaps enough. Each is used once."""
    unused = list(found)
    for event in true:
        matches = (
            own
            for own in unused
            if own.label == event.label and _overlap(own.places, event.places) >= LEAST_OVERLAP
        )
        if match := next(matches, None):
            unused.remove(match)
    return len(found) - len(unused)


def _overlap(one: range, other: range) -> float:
    shared = max(0, min(one.stop, other.stop) - max(one.start, other.start))
    return shared / max(1, len(one) + len(other) - shared)
