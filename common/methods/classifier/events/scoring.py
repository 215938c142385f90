"""Event-based precision, recall and F1, for data with labelled stretches."""

from collections.abc import Collection, Iterator, Sequence

from common.methods.classifier.events.recordings import (
    LongRecording,
    find_events,
    logged_recordings,
)
from common.methods.classifier.events.smoothing import Event
from common.methods.classifier.events.sounds import sound_recordings
from common.methods.classifier.predictor import ClassifierPredictor
from common.series.io.hints import Hints

LEAST_OVERLAP = 0.5
"""Of two events' intersection over their union."""


def long_recordings(
    predictor: ClassifierPredictor,
    source: str,
    hints: Hints,
    silence_db: float | None = None,
    force: bool = True,
) -> Iterator[LongRecording]:
    if predictor.assets["modality"] == "audio":
        return sound_recordings(predictor, source, hints, silence_db)
    return logged_recordings(predictor, source, hints, force)


def event_metrics(
    predictor: ClassifierPredictor, source: str, hints: Hints, names: Collection[str]
) -> dict[str, float]:
    """Score the events of the recordings with these names, if any has several stretches."""
    recordings = [own for own in long_recordings(predictor, source, hints) if own.name in names]
    recordings = [own for own in recordings if own.labelled]
    if all(len({event.places for event in own.labelled}) < 2 for own in recordings):
        return {}
    found = [
        [
            event
            for event in find_events(predictor, recording.scan())
            if event.label in predictor.classes
        ]
        for recording in recordings
    ]
    hits = sum(count_hits(ours, own.labelled) for ours, own in zip(found, recordings, strict=True))
    said, true = sum(map(len, found)), sum(len(own.labelled) for own in recordings)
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
