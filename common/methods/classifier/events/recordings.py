"""Finding the events of a long recording, and those that its labels give."""

from collections.abc import Sequence
from itertools import islice, pairwise

import numpy as np

from common.core.console import quietly
from common.core.progress import progress
from common.data.examples import Item, Labelled
from common.data.layout.stretches import BACKGROUND
from common.encoding.modality import LongRecording, Scan
from common.methods.classifier.events.smoothing import Event, events_in, merged
from common.methods.classifier.events.timeline import Detected
from common.methods.classifier.predictor import ClassifierPredictor

WINDOWS_AT_ONCE = 32
FAR = 1e6


def find_events(predictor: ClassifierPredictor, scan: Scan) -> list[Event]:
    total, examples = sum(map(len, scan.runs)), iter(scan.examples)
    answers, done = [], 0
    with progress("Scanning", total, transient=True) as show:
        while some := list(islice(examples, WINDOWS_AT_ONCE)):
            answers.append(_most_familiar(predictor, some))
            show(done := done + len(some), "")
    if not answers:
        return []
    ends = np.cumsum([len(run) for run in scan.runs])[:-1]
    probabilities, novelty = (
        np.split(np.concatenate(own), ends) for own in zip(*answers, strict=True)
    )
    runs = zip(scan.runs, probabilities, novelty, strict=True)
    return merged(
        [e for run in runs for e in events_in(predictor.scheme, *run)], scan.longest_pause
    )


def _most_familiar(
    predictor: ClassifierPredictor, windows: Sequence[Sequence[tuple[Item, float]]]
) -> tuple[np.ndarray, np.ndarray]:
    """Answer for each window by the way of presenting it that is most like the training data."""
    with quietly():
        chances, novelty = predictor.answers_of(Labelled(i for ways in windows for i, _ in ways))
    excess = np.nan_to_num(novelty) - [margin for ways in windows for _, margin in ways]
    ranks = np.where(excess <= 0, novelty, excess + FAR)  # any way that is known goes first
    spans = list(pairwise(np.cumsum([0, *map(len, windows)])))
    rows = [first + np.nan_to_num(ranks[first:stop]).argmin() for first, stop in spans]
    least = np.array([excess[first:stop].min() for first, stop in spans])
    return chances[rows], np.where(np.isnan(novelty[rows]), np.nan, least)


def detected(predictor: ClassifierPredictor, recording: LongRecording) -> Detected:
    scan = recording.scan()
    events = find_events(predictor, scan)
    scanned = sum(run[-1].stop - run[0].start for run in scan.runs)
    return Detected(recording.name, recording.stamp, events, scan.length, scan.outline, scanned)


def labelled_events(predictor: ClassifierPredictor, recording: LongRecording) -> list[Event]:
    """Return an event for each class of each label, spelled as the model's are."""
    events = []
    for places, label in recording.labelled:
        (item,) = predictor.scheme.spelled(Labelled([Item("", label, "", [], 0)]))
        names = (name for name, weight in item.label.items() if weight >= 0.5)
        events += [Event(places, name) for name in names if name != BACKGROUND]
    return merged_by_label(events) if recording.has_label_on_each_row else events


def merged_by_label(events: Sequence[Event]) -> list[Event]:
    labels = dict.fromkeys(event.label for event in events)
    return [own for label in labels for own in merged([e for e in events if e.label == label], 0)]
