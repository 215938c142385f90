"""Long recordings of either kind, as they are scanned for events."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice, pairwise

import numpy as np

from common.core.console import quietly
from common.core.errors import UserError
from common.core.progress import progress
from common.data.files.listing import File
from common.data.layout.stretches import BACKGROUND
from common.data.tables.labels import Label
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.events.smoothing import Event, events_in, merged
from common.methods.classifier.events.timeline import Detected
from common.methods.classifier.modalities.series import SeriesModality
from common.methods.classifier.predictor import ClassifierPredictor
from common.series.io.hints import Hints

SERIES_MARGIN = 3.0
WINDOWS_AT_ONCE, OUTLINE_POINTS = 32, 1500


@dataclass(frozen=True)
class Scan:
    """What is needed to find a recording's events, and to draw them."""

    runs: Sequence[Sequence[range]]
    """The windows' places, in unbroken runs."""
    examples: Iterable[Sequence[tuple[Item, float]]]
    """For each window, the ways to present it, each with the novelty up to which it is known.

    A window is cut anywhere, so it is less like training's examples than those are like each other.
    """
    length: int
    outline: np.ndarray
    """(points, channels) over the whole length."""
    longest_pause: int = 0
    """Within an event."""


@dataclass(frozen=True)
class LongRecording:
    name: str
    stamp: Callable[[int], str]
    """place -> its time, as the user counts it."""
    labelled: Sequence[Event]
    scan: Callable[[], Scan]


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
    novelty = novelty - [margin for ways in windows for _, margin in ways]
    edges = np.cumsum([0, *map(len, windows)])
    rows = [first + np.nan_to_num(novelty[first:stop]).argmin() for first, stop in pairwise(edges)]
    return chances[rows], novelty[rows]


def detected(predictor: ClassifierPredictor, recording: LongRecording) -> Detected:
    scan = recording.scan()
    events = find_events(predictor, scan)
    scanned = sum(run[-1].stop - run[0].start for run in scan.runs)
    return Detected(recording.name, recording.stamp, events, scan.length, scan.outline, scanned)


def logged_recordings(
    predictor: ClassifierPredictor, source: str | File, hints: Hints, force: bool
) -> Iterator[LongRecording]:
    """Yield a source's series, cut as in training but with windows that overlap by half or more."""
    window = hints.window or predictor.assets["usual_length"]
    stride = min(hints.stride or window, max(1, window // 2))
    hints = replace(hints, window=window, stride=stride, keeps_order=True, keeps_recordings=True)
    assert isinstance(predictor.modality, SeriesModality)
    for items in predictor.modality.read(source, hints).values():
        if not all(item.window for item in items):
            where = source if isinstance(source, str) else source.name
            raise UserError(
                f"{where} has a row for each series, and detect needs a row for each time step of "
                "a long recording. Use predict."
            )
        if not force:
            predictor.modality.check(items)
        for _, own in groupby(items, lambda item: item.window and id(item.window.source)):
            yield _logged(predictor, Labelled(own))


def _logged(predictor: ClassifierPredictor, items: Labelled) -> LongRecording:
    windows = [item.window for item in items if item.window]
    recording, runs = windows[0].source, [[windows[0].places]]
    for before, window in pairwise(windows):
        if window.places.start >= before.places.stop:  # across a gap in time
            runs.append([])
        runs[-1].append(window.places)
    values = recording.values
    scan = Scan(
        runs,
        [[(item, SERIES_MARGIN)] for item in items],
        len(values),
        values[:: 1 + len(values) // OUTLINE_POINTS],
    )
    labelled, first = [], 0
    for label, rows in groupby(recording.labels):
        places = range(first, first := first + len(list(rows)))
        labelled += labelled_events(predictor, places, label)
    return LongRecording(items[0].name, recording.stamp, merged_by_label(labelled), lambda: scan)


def labelled_events(predictor: ClassifierPredictor, places: range, label: Label) -> list[Event]:
    """Return an event for each class of a label, spelled as the model's are."""
    (item,) = predictor.scheme.spelled(Labelled([Item("", label, "", [], 0)]))
    return [
        Event(places, name)
        for name, weight in item.label.items()
        if weight >= 0.5 and name != BACKGROUND
    ]


def merged_by_label(events: Sequence[Event]) -> list[Event]:
    labels = dict.fromkeys(event.label for event in events)
    return [own for label in labels for own in merged([e for e in events if e.label == label], 0)]
