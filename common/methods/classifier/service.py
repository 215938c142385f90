"""A classifier as `lockstep serve` offers it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from common.core.errors import first_few
from common.core.samples import Table
from common.data.examples import Item, Labelled
from common.data.files.listing import File
from common.data.reader_options import Hints
from common.data.reading import ReadOptions, reading_like_run
from common.data.service import MOST_SHOWN, Answer, Card, Field, Medium, Uploads
from common.methods.classifier.events import Timeline, detected
from common.methods.classifier.explain import explanation_of
from common.methods.classifier.inference import ClassifierPredictor
from common.models.answers import time_as_number

MOST_EXPLAINED, MOST_BARS, MOST_ROWS = 3, 5, 200
UNKNOWN = "This is unlike all that the model has learned, so do not trust the answer."


class ClassifierService:
    def __init__(self, predictor: ClassifierPredictor) -> None:
        self.predictor, self.modality, self.scheme = predictor, predictor.modality, predictor.scheme
        self.fields = (Field("file", self.modality.upload_title, self.modality.is_sound),)
        verb = "Estimates" if self.scheme.mode == "regression" else "Knows"
        self.about = f"{verb} {first_few(predictor.classes, 12)}."

    def read(self, uploads: Uploads) -> list[Item]:
        items = Labelled(item for file in uploads.files for item in self._examples(file))
        if not uploads.force:
            self.modality.check(items)
        return items

    def _hints(self) -> Hints:
        predictor = self.predictor
        reading = reading_like_run(ReadOptions(), predictor.config, predictor.assets)
        return replace(predictor.hints(reading), keeps_order=True)

    def _examples(self, file: File, is_explained: bool = False) -> Labelled:
        hints = replace(self._hints(), keeps_recordings=is_explained)
        return self.modality.read_upload(file, hints)

    def answer(self, examples: Sequence[Item]) -> list[Answer]:
        return list(map(self._described, examples, *self.predictor.answers_of(Labelled(examples))))

    def _described(self, item: Item, row: np.ndarray, novelty: float) -> Answer:
        answer: Answer = {"name": item.name}
        if item.window:
            answer["start"] = time_as_number(item.window.start)
            answer["end"] = time_as_number(item.window.end)
        return answer | self.scheme.answer(row, novelty)

    def show(self, uploads: Uploads) -> list[Card]:
        cards: list[Card] = []
        for file in uploads.files:
            items = self._examples(file, is_explained=True)
            sound = self.modality.media(file)
            if self.scheme.mode != "regression" and self.modality.is_long(items):
                cards += self._events(file, sound, uploads.force)
                continue
            if not uploads.force:
                self.modality.check(items)
            answers = self.answer(items)
            if len(items) > MOST_SHOWN:
                cards.append(_listing(file.name, items, answers))
                continue
            for item, answer in zip(items, answers, strict=True):
                cards.append(self._card(item, answer, sound, len(cards) < MOST_EXPLAINED))
        return cards

    def _events(self, file: File, sound: Sequence[Medium], force: bool) -> Iterator[Card]:
        recordings = self.modality.long_recordings(file, self._hints(), force=force)
        for _, recording in zip(range(MOST_SHOWN), recordings, strict=False):
            found = detected(self.predictor, recording)
            rows = [(*found.times(e), e.label, f"{e.confidence:.0%}") for e in found.events]
            timeline = Medium("image/png", Timeline([found], "dB" if sound else "").render())
            table = Table(("start", "end", "label", "confidence"), rows[:MOST_ROWS])
            headline = f"{len(rows):,} event{'s' * (len(rows) != 1)}"
            yield Card(recording.name, headline, media=[*sound, timeline], table=table)

    def _card(self, item: Item, answer: Answer, sound: Sequence[Medium], explains: bool) -> Card:
        media = list(sound)
        if explains and self.modality.can_explain(item):
            picture = explanation_of(self.predictor, item).render(is_titled=False)
            media.append(Medium("image/png", picture, self.modality.saliency_legend))
        likeliest = sorted(answer.get("probabilities", {}).items(), key=lambda pair: -pair[1])
        warning = UNKNOWN if answer["unknown"] else ""
        return Card(item.title, _in_words(answer), warning, dict(likeliest[:MOST_BARS]), media)


def _listing(name: str, items: Labelled, answers: Sequence[Answer]) -> Card:
    rows = [
        (
            item.title,
            _in_words(own),
            f"{own['confidence']:.0%}" if "label" in own else "",
            "yes" * bool(own["unknown"]),
        )
        for item, own in zip(items[:MOST_ROWS], answers, strict=False)
    ]
    rest = f"The first {MOST_ROWS} are listed." * (len(items) > MOST_ROWS)
    table = Table(("name", "answer", "confidence", "unknown"), rows)
    return Card(name, f"{len(items):,} examples", table=table, text=rest)


def _in_words(answer: Answer) -> str:
    if "label" in answer:
        return answer["label"] or "None of the classes"
    if isinstance(value := answer["value"], dict):
        return ", ".join(f"{name}: {number:.4g}" for name, number in value.items())
    return f"{value:.4g}"
