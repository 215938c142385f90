"""The events of long recordings: finding, drawing and scoring them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice, pairwise, zip_longest
from typing import Any, ClassVar

import numpy as np
import scipy

from common.core.console import quietly
from common.core.progress import progress
from common.core.samples import new_figure, to_png
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.layout.segments import BACKGROUND
from common.data.reader_options import ReaderOptions
from common.encoding.modality import LongRecording, Scan
from common.methods.classifier.inference import ClassifierPredictor
from common.methods.classifier.labels import LabelScheme

# From the probabilities of overlapping windows to events.

CHANGE_COST = 1.5
"""In nats, for windows that do not overlap. A change of label must gain as much."""
LEAST_PROBABILITY = 1e-3
UNKNOWN = "unknown"
"""The label of a segment that is unlike all that the model has learned."""
Run = tuple[int, slice, range]


@dataclass(frozen=True)
class Event:
    """A part of a recording, with its class."""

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
    middles = [(window.start + window.stop) // 2 for window in windows]
    edges = [windows[0].start, *((a + b) // 2 for a, b in pairwise(middles)), windows[-1].stop]
    overlap = sum(map(len, windows)) / (edges[-1] - edges[0])
    unknown = np.nan_to_num(scipy.special.expit(2 * novelty))[:, None]
    known_probabilities = scheme.favoured(probabilities) * (1 - unknown)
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
    labels = [*scheme.classes, UNKNOWN]
    states = np.hstack([known_probabilities, unknown])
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
    totals = scores[0]
    stays = []
    online_parameters = []
    for score in scores[1:]:
        online_parameters.append(int(totals.argmax()))
        stays.append(totals >= totals.max() - change_cost)
        totals = np.maximum(totals, totals.max() - change_cost) + score
    path = [int(totals.argmax())]
    for stay, leader in zip(reversed(stays), reversed(online_parameters), strict=True):
        path.append(path[-1] if stay[path[-1]] else leader)
    return path[::-1]


def merged(events: Sequence[Event], longest_pause: int) -> list[Event]:
    """Join an event with the one before it, if that has its label and ends shortly before."""
    result: list[Event] = []
    for event in sorted(events, key=lambda event: event.places.start):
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


# Recordings with their events, drawn along time.

MAX_RECORDINGS = 8
MAX_LABELS = 30
TICKS = 7


@dataclass(frozen=True)
class Detected:
    """One recording's events."""

    name: str
    stamp: Callable[[int], str]
    events: Sequence[Event]
    length: int
    outline: np.ndarray
    scanned: int
    """How much of its length the model has been asked about."""

    def times(self, event: Event) -> tuple[str, str]:
        """Return an event's start and end, as the user counts time."""
        return self.stamp(event.places.start), self.stamp(event.places[-1])

    @property
    def labels(self) -> list[str]:
        return sorted({event.label for event in self.events})[:MAX_LABELS]


def coverage(recordings: Sequence[Detected]) -> str:
    """Say how much of the recordings has no class."""
    length = max(1, sum(recording.length for recording in recordings))
    skipped = 1 - sum(recording.scanned for recording in recordings) / length
    events = (event for recording in recordings for event in recording.events)
    unknown = sum(len(event.places) for event in events if event.label == UNKNOWN) / length
    return (
        f"Of the whole length, {max(0, skipped):.0%} was left out as silence or gaps, and "
        f"{unknown:.0%} is listed as {UNKNOWN}."
    )


@dataclass(frozen=True)
class Timeline:
    """A picture of recordings and their events."""

    recordings: Sequence[Detected]
    unit: str
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        shown = self.recordings[:MAX_RECORDINGS]
        heights = [h for detected in shown for h in (1.0, 0.3 + 0.22 * len(detected.labels))]
        figure = new_figure(13, sum(heights) + 0.8 * len(shown))
        panels = figure.subplots(len(heights), 1, height_ratios=heights)
        for recording, signal, lanes in zip(shown, panels[::2], panels[1::2], strict=True):
            length = max(1, recording.length)
            outline = recording.outline
            signal.plot(np.linspace(0, length, len(outline)), outline, linewidth=0.6)
            signal.set(xlim=(0, length), xticks=[], ylabel=self.unit)
            signal.set_title(recording.name[-100:], loc="left", fontsize=10, parse_math=False)
            _draw_events(lanes, recording)
        return to_png(figure)


def _draw_events(axes: Any, recording: Detected) -> None:
    labels = recording.labels
    length = max(1, recording.length)
    for lane, label in enumerate(labels):
        spans = [(e.places.start, len(e.places)) for e in recording.events if e.label == label]
        axes.broken_barh(spans, (lane - 0.4, 0.8), color=f"C{lane % 10}")
    ticks = np.linspace(0, length - 1, TICKS).astype(int).tolist()
    axes.set(xlim=(0, length), ylim=(max(1, len(labels)) - 0.4, -0.6))
    axes.set_xticks(ticks, map(recording.stamp, ticks), parse_math=False, fontsize=8)
    axes.set_yticks(
        range(len(labels)), [name[:30] for name in labels], parse_math=False, fontsize=8
    )
    axes.grid(axis="y", alpha=0.2)


# Finding the events of a long recording, and those that its labels give.

WINDOW_BATCH_SIZE = 32
FAR = 1e6


def long_recordings(
    predictor: ClassifierPredictor,
    source: str | File,
    options: ReaderOptions,
    silence_db: float | None,
    force: bool,
) -> Iterator[LongRecording]:
    """Open recordings to be scanned. Where only the normal is known, silence is unusual too."""
    if predictor.scheme.mode == "normal":
        silence_db = -np.inf if silence_db is None else silence_db
        force = True
    return predictor.modality.long_recordings(source, options, silence_db, force)


def find_events(predictor: ClassifierPredictor, scan: Scan) -> list[Event]:
    """Classify a recording's windows, and join them into events."""
    total = sum(map(len, scan.runs))
    examples = iter(scan.examples)
    answers = []
    done = 0
    with progress("Scanning", total, transient=True) as show:
        while some := list(islice(examples, WINDOW_BATCH_SIZE)):
            answers.append(_most_familiar(predictor, some))
            show(done := done + len(some), "")
    if not answers:
        return []
    ends = np.cumsum([len(run) for run in scan.runs])[:-1]
    probabilities, novelty = (
        np.split(np.concatenate(column), ends) for column in zip(*answers, strict=True)
    )
    runs = zip(scan.runs, probabilities, novelty, strict=True)
    return merged(
        [e for run in runs for e in events_in(predictor.scheme, *run)], scan.longest_pause
    )


def _most_familiar(
    predictor: ClassifierPredictor, windows: Sequence[Sequence[tuple[Example, float]]]
) -> tuple[np.ndarray, np.ndarray]:
    """Answer for each window by the way of presenting it that is most like the training data."""
    if predictor.scheme.mode == "normal":  # whose threshold needs no margin, and no second try
        windows = [[(ways[0][0], 0.0)] for ways in windows]
    with quietly():
        probabilities, novelty = predictor.answers_of(
            ExampleSet(i for ways in windows for i, _ in ways)
        )
    excess = np.nan_to_num(novelty) - [margin for ways in windows for _, margin in ways]
    ranks = np.where(excess <= 0, novelty, excess + FAR)  # any way that is known goes first
    spans = list(pairwise(np.cumsum([0, *map(len, windows)])))
    rows = [first + np.nan_to_num(ranks[first:stop]).argmin() for first, stop in spans]
    least = np.array([excess[first:stop].min() for first, stop in spans])
    return probabilities[rows], np.where(np.isnan(novelty[rows]), np.nan, least)


def detected(predictor: ClassifierPredictor, recording: LongRecording) -> Detected:
    """Scan a recording, and return its events with what it takes to draw them."""
    scan = recording.scan()
    events = find_events(predictor, scan)
    scanned = sum(run[-1].stop - run[0].start for run in scan.runs)
    return Detected(recording.name, recording.stamp, events, scan.length, scan.outline, scanned)


def labelled_events(predictor: ClassifierPredictor, recording: LongRecording) -> list[Event]:
    """Return an event for each class of each label, spelled as the model's are."""
    events = []
    for places, label in recording.labelled:
        (example,) = predictor.scheme.spelled(ExampleSet([Example("", label, "", [], 0)]))
        names = (name for name, weight in example.label.items() if weight >= 0.5)
        events += [Event(places, name) for name in names if name != BACKGROUND]
    return merged_by_label(events) if recording.has_label_on_each_row else events


def merged_by_label(events: Sequence[Event]) -> list[Event]:
    """Join the events of each label that touch."""
    labels = dict.fromkeys(event.label for event in events)
    return [
        event for label in labels for event in merged([e for e in events if e.label == label], 0)
    ]


# Event-based precision, recall and F1, for data with labelled segments.

LEAST_OVERLAP = 0.5
"""Of two events' intersection over their union."""


def event_metrics(
    predictor: ClassifierPredictor, source: str, options: ReaderOptions, names: Collection[str]
) -> dict[str, float]:
    """Score the events of the recordings with these names, if any has several segments."""
    opened = (
        one for one in predictor.modality.long_recordings(source, options) if one.name in names
    )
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
            candidate
            for candidate in unused
            if candidate.label == event.label
            and _overlap(candidate.places, event.places) >= LEAST_OVERLAP
        )
        if match := next(matches, None):
            unused.remove(match)
    return len(found) - len(unused)


def _overlap(one: range, other: range) -> float:
    shared = max(0, min(one.stop, other.stop) - max(one.start, other.start))
    return shared / max(1, len(one) + len(other) - shared)
