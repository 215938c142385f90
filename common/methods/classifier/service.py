"""A classifier as `lockstep serve` offers it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from common.core.errors import first_few
from common.core.samples import Table
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions
from common.data.reading import ReadingFlags, reading_like_run
from common.data.service import MAX_SHOWN, Answer, Card, Field, Medium, Uploads
from common.methods.classifier.events import Timeline, detected, long_recordings
from common.methods.classifier.explain import explanation_of
from common.methods.classifier.inference import ClassifierPredictor
from common.models.answers import time_as_number

MAX_EXPLAINED = 3
MAX_BARS = 5
MAX_ROWS = 200
UNKNOWN = "This is unlike all that the model has learned, so do not trust the answer."


class ClassifierService:
    """Serves labels, with explanations, and the events of long recordings."""

    def __init__(self, predictor: ClassifierPredictor) -> None:
        self.predictor = predictor
        self.modality = predictor.modality
        self.scheme = predictor.scheme
        self.fields = (Field("file", self.modality.upload_title, self.modality.is_sound),)
        verb = "Estimates" if self.scheme.mode == "regression" else "Knows"
        self.about = f"{verb} {first_few(predictor.classes, 12)}."
        if self.scheme.mode == "normal":
            self.about = "Tells whether an input is like the normal ones that it has learned."

    def read(self, uploads: Uploads) -> list[Example]:
        examples = ExampleSet(example for file in uploads.files for example in self._examples(file))
        if not uploads.force:
            self.predictor.check(examples)
        return examples

    def _reader_options(self) -> ReaderOptions:
        predictor = self.predictor
        reading = reading_like_run(ReadingFlags(), predictor.config, predictor.assets)
        return replace(predictor.reader_options(reading), keeps_order=True)

    def _examples(self, file: File, is_explained: bool = False) -> ExampleSet:
        options = replace(self._reader_options(), keeps_recordings=is_explained)
        return self.modality.read_upload(file, options)

    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        return list(
            map(self._described, examples, *self.predictor.answers_of(ExampleSet(examples)))
        )

    def _described(self, example: Example, row: np.ndarray, novelty: float) -> Answer:
        answer: Answer = {"name": example.name}
        if example.window:
            answer["start"] = time_as_number(example.window.start)
            answer["end"] = time_as_number(example.window.end)
        return answer | self.scheme.answer(row, novelty)

    def show(self, uploads: Uploads) -> list[Card]:
        cards: list[Card] = []
        for file in uploads.files:
            examples = self._examples(file, is_explained=True)
            sound = self.modality.media(file)
            if self.scheme.mode != "regression" and self.modality.is_long(examples):
                cards += self._events(file, sound, uploads.force)
                continue
            if not uploads.force:
                self.predictor.check(examples)
            answers = self.answer(examples)
            if len(examples) > MAX_SHOWN:
                cards.append(_listing(file.name, examples, answers))
                continue
            for example, answer in zip(examples, answers, strict=True):
                cards.append(self._card(example, answer, sound, len(cards) < MAX_EXPLAINED))
        return cards

    def _events(self, file: File, sound: Sequence[Medium], force: bool) -> Iterator[Card]:
        recordings = long_recordings(self.predictor, file, self._reader_options(), None, force)
        for _, recording in zip(range(MAX_SHOWN), recordings, strict=False):
            found = detected(self.predictor, recording)
            rows = [(*found.times(e), e.label, f"{e.confidence:.0%}") for e in found.events]
            timeline = Medium("image/png", Timeline([found], "dB" if sound else "").render())
            table = Table(("start", "end", "label", "confidence"), rows[:MAX_ROWS])
            headline = f"{len(rows):,} event{'s' * (len(rows) != 1)}"
            yield Card(recording.name, headline, media=[*sound, timeline], table=table)

    def _card(
        self, example: Example, answer: Answer, sound: Sequence[Medium], explains: bool
    ) -> Card:
        media = list(sound)
        if explains and self.modality.can_explain(example):
            picture = explanation_of(self.predictor, example).render(is_titled=False)
            media.append(Medium("image/png", picture, self.modality.saliency_legend))
        likeliest = sorted(answer.get("probabilities", {}).items(), key=lambda pair: -pair[1])
        warning = UNKNOWN if answer["unknown"] and self.scheme.classes else ""
        return Card(example.title, _in_words(answer), warning, dict(likeliest[:MAX_BARS]), media)


def _listing(name: str, examples: ExampleSet, answers: Sequence[Answer]) -> Card:
    rows = [
        (
            example.title,
            _in_words(answer),
            f"{answer['confidence']:.0%}" if "label" in answer else "",
            "yes" * bool(answer["unknown"]),
        )
        for example, answer in zip(examples[:MAX_ROWS], answers, strict=False)
    ]
    rest = f"The first {MAX_ROWS} are listed." * (len(examples) > MAX_ROWS)
    table = Table(("name", "answer", "confidence", "unknown"), rows)
    return Card(name, f"{len(examples):,} examples", table=table, text=rest)


def _in_words(answer: Answer) -> str:
    if "label" in answer:
        return answer["label"] or "None of the classes"
    if "value" not in answer:
        verdict = "Unusual" if answer["unknown"] else "Normal"
        return f"{verdict}, with an anomaly score of {answer['anomaly_score']:.1f}"
    if isinstance(value := answer["value"], dict):
        return ", ".join(f"{name}: {number:.4g}" for name, number in value.items())
    return f"{value:.4g}"
