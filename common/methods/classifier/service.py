"""A classifier as `lockstep serve` offers it."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from common.core.errors import UnlikeTraining, first_few
from common.core.samples import Table
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions, Window
from common.data.reading import ReadingFlags, RowLog, reading_like_run
from common.data.service import (
    MAX_ROWS,
    MAX_SHOWN,
    Answer,
    Answered,
    Card,
    Failure,
    Field,
    Item,
    Medium,
    Service,
    Uploads,
)
from common.encoding.modality import LongRecording
from common.encoding.uploads import checked, read_items, shown, upload_fields
from common.methods.classifier.events import Detected, Timeline, detected, long_recordings
from common.methods.classifier.explain import explanation_of
from common.methods.classifier.inference import ClassifierPredictor
from common.methods.classifier.result_tables import (
    EVENT_HEADER,
    event_rows,
    prediction_header,
    prediction_row,
)
from common.methods.classifier.targets import VALUE
from common.models.answers import time_as_number

MAX_BARS = 5
UNKNOWN = "This is unlike all that the model has learned, so do not trust its guess: {}."
EXPLAIN = Field("explain", "Also draw what decided, which is slow", "switch", is_on_page=False)
EVENTS = Field(
    "events",
    "Give a long recording's events. That is the default, unless the model has windows",
    "switch",
    is_on_page=False,
)
OF_CLASSES = {
    "label": "The class, or several joined by `;`",
    "probabilities": "Each class's",
    "confidence": "The label's probability",
}
OF_ALL = {
    "unknown": "1 if the input is unlike all that was learned",
    "anomaly_score": "How unlike it is. Above 0 it is unknown",
    "explanation": "With `explain`: a PNG in base64",
}
OF_RECORDINGS = {
    "start": "Of a window",
    "end": "Of a window",
    "events": "Of a long recording, each with `start`, `end`, `label` and `confidence`",
}


@dataclass(frozen=True)
class Scanned:
    """A long recording, whose events are found when they are first asked for."""

    predictor: ClassifierPredictor
    recording: LongRecording
    file: File
    misfit: Callable[[], str]

    @cached_property
    def found(self) -> Detected:
        try:
            return detected(self.predictor, self.recording)
        except UnlikeTraining as error:
            raise UnlikeTraining(f"{error} {self.misfit()}".strip()) from None


class ClassifierService(Service):
    """Serves labels, numbers or anomaly scores, explanations, and the events of long recordings."""

    def __init__(self, predictor: ClassifierPredictor) -> None:
        self.predictor = predictor
        self.modality = modality = predictor.modality
        self.scheme = predictor.scheme
        self.example_table = modality.example_table
        self.about = f"It takes {modality.upload_description}."
        self.value_name = predictor.assets.get("label_name") or VALUE
        plural = "series" if modality.name == "series" else f"{modality.singular}s"
        if self.scheme.mode == "normal":
            self.title = f"Find unusual {plural}"
            self.about += " An anomaly score above 0 is unlike the normal ones that it has learned."
            own = {}
        elif self.scheme.mode == "regression":
            names = [self.value_name if name == VALUE else name for name in predictor.classes]
            self.title = f"Estimate {first_few(names, 3)} from {plural}"
            own = {"value": "The number or, of several, each by its name"}
        else:
            self.title = f"Classify {plural}"
            self.about += f" It knows {first_few(predictor.classes, 12)}."
            own = OF_CLASSES
        self.has_events = modality.has_events and self.scheme.mode != "regression"
        self.fields = [*upload_fields(modality), EXPLAIN, *[EVENTS] * self.has_events]
        self.answer_fields = own | OF_ALL | (OF_RECORDINGS if self.has_events else {})

    # Reading

    def reader(self, uploads: Uploads) -> Callable[[File], Sequence[Item | Failure]]:
        return partial(self._read, uploads)

    def _reader_options(self) -> ReaderOptions:
        predictor = self.predictor
        reading = reading_like_run(ReadingFlags(), predictor.config, predictor.assets)
        return replace(predictor.reader_options(reading), keeps_order=True)

    def _read(self, uploads: Uploads, file: File) -> Sequence[Item | Failure]:
        explains = uploads.get("explain", False)
        options = replace(self._reader_options(), keeps_recordings=explains)
        entries = read_items(self.modality, file, options, uploads)
        examples = ExampleSet(entry.value for entry in entries if isinstance(entry, Item))
        is_long = self.has_events and bool(examples) and self.modality.is_long(examples)
        if is_long and uploads.get("events", uploads.is_for_page or not examples[0].window):
            failures = (entry for entry in entries if isinstance(entry, Failure))
            return [*self._recordings(uploads, file), *failures]
        if explains:
            entries = [replace(e, is_slow=True) if isinstance(e, Item) else e for e in entries]
        misfit = partial(self.modality.misfit, file, options)
        return checked(entries, self.predictor.check, misfit)

    def _recordings(self, uploads: Uploads, file: File) -> list[Item]:
        options = self._reader_options()
        options = replace(options, reading=replace(options.reading, row_log=RowLog()))
        force = uploads.get("force", False)
        misfit = partial(self.modality.misfit, file, options)
        return [
            Item(
                one.name,
                one.name,
                Scanned(self.predictor, one, file, misfit),
                uploads,
                is_slow=True,
            )
            for one in long_recordings(self.predictor, file, options, None, force)
        ]

    # Answering

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        if isinstance(items[0].value, Scanned):
            return [_events(item.value.found) for item in items]
        outputs = self.predictor.answers_of(ExampleSet(item.value for item in items))
        return list(map(self._described, items, *outputs))

    def _described(self, item: Item, row: np.ndarray, novelty: float) -> Answer:
        example: Example = item.value
        answer: Answer = {"name": example.name}
        if example.window:
            answer["start"] = time_as_number(example.window.start)
            answer["end"] = time_as_number(example.window.end)
        answer |= self.scheme.answer(row, novelty)
        if item.uploads.get("explain") and self.modality.can_explain(example):
            picture = explanation_of(self.predictor, example).render(is_titled=False)
            answer["explanation"] = b64encode(picture).decode()
        return answer

    def results(self, answered: Answered) -> dict[str, Table]:
        if isinstance(answered[0][0].value, Scanned):
            events = [row for item, _ in answered for row in event_rows(item.value.found)]
            return {"events.csv": Table(EVENT_HEADER, events)}
        has_windows = any(item.value.window for item, _ in answered)
        rows = [prediction_row(item.value, answer, has_windows) for item, answer in answered]
        return {"predictions.csv": Table(prediction_header(self.scheme, has_windows), rows)}

    # Showing

    def cards(self, name: str, answered: Answered) -> list[Card]:
        if isinstance(answered[0][0].value, Scanned):
            return [self._card_of_events(item.value) for item, _ in answered[:MAX_SHOWN]]
        if len(answered) > MAX_SHOWN:
            return [self._listing(name, answered)]
        return [self._card(item, answer) for item, answer in answered]

    def _card(self, item: Item, answer: Answer) -> Card:
        media = shown(self.modality, item.value)
        if picture := answer.get("explanation"):
            media.append(Medium("image/png", b64decode(picture), self.modality.saliency_legend))
        likeliest = sorted(answer.get("probabilities", {}).items(), key=lambda pair: -pair[1])
        is_unknown = answer["unknown"] and self.scheme.mode != "normal"
        return Card(
            item.title,
            "Unknown" if is_unknown else self._in_words(answer),
            UNKNOWN.format(self._in_words(answer)) if is_unknown else "",
            dict(likeliest[:MAX_BARS]),
            media,
            can_explain=not picture and self.modality.can_explain(item.value),
        )

    def _listing(self, name: str, answered: Answered) -> Card:
        def cells(item: Item, answer: Answer) -> list[str]:
            words = self._in_words(answer)
            if answer["unknown"] and self.scheme.mode != "normal":
                return [item.title.removeprefix(f"{name}, "), f"Unknown (perhaps {words})"]
            sure = f" ({answer['confidence']:.0%})" if "label" in answer else ""
            return [item.title.removeprefix(f"{name}, "), words + sure]

        table = Table(("Example", "Answer"), [cells(*pair) for pair in answered[:MAX_ROWS]])
        rest = f"The first {MAX_ROWS} are listed. The CSV has all." * (len(answered) > MAX_ROWS)
        return Card(name, f"{len(answered):,} answers", table=table, text=rest)

    def _card_of_events(self, scanned: Scanned) -> Card:
        found = scanned.found
        is_sound = self.modality.is_sound
        unit = " s" if is_sound else ""
        events = found.events[:MAX_ROWS]
        rows = [
            (*(time + unit for time in found.times(event)), event.label, f"{event.confidence:.0%}")
            for event in events
        ]
        timeline = Timeline([found], "dB" if is_sound else "").render()
        windows = (Window(found.name, event.places, *found.times(event)) for event in events)
        parts = [Example("", {}, "", [], 0, scanned.file, window=window) for window in windows]
        sounds = self.modality.excerpts(parts) if is_sound else ()
        return Card(
            found.name,
            f"{len(found.events):,} event{'s' * (len(found.events) != 1)}",
            media=[*self.modality.media(scanned.file), Medium("image/png", timeline, "Timeline")],
            table=Table(("Start", "End", "Label", "Confidence"), rows),
            row_sounds=[Medium("audio/ogg", sound) for sound in sounds],
            text="" if is_sound else f"Times are {self.modality.time_unit}.",
        )

    def _in_words(self, answer: Answer) -> str:
        if "label" in answer:
            return answer["label"] or "None of the classes"
        if "value" not in answer:
            verdict = "Unusual" if answer["unknown"] else "Normal"
            return f"{verdict}, with an anomaly score of {answer['anomaly_score']:.1f}"
        values = answer["value"]
        if not isinstance(values, dict):
            (name,) = self.predictor.classes
            values = {self.value_name if name == VALUE else name: values}
        return "; ".join(f"{name}: {_number(value)}" for name, value in values.items())


def _events(found: Detected) -> Answer:
    events = [
        dict(zip(("start", "end"), map(time_as_number, found.times(event)), strict=True))
        | {"label": event.label, "confidence": event.confidence}
        for event in found.events
    ]
    return {"name": found.name, "label": ";".join(found.labels), "events": events}


def _number(value: float) -> str:
    """Write four digits or all whole ones, without an exponent."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return np.format_float_positional(value, 4, unique=False, fractional=False, trim="-")
