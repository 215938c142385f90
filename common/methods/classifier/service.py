"""A classifier as `lockstep serve` offers it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from common.audio.playing import playable
from common.core.errors import WrongInput, first_few
from common.core.samples import Table
from common.data.files.listing import File
from common.data.reading import ReadOptions, reading_like_run
from common.data.service import MOST_SHOWN, Answer, Card, Field, Medium, Uploads, decoded
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.events.recordings import LongRecording, detected, logged_recordings
from common.methods.classifier.events.sounds import sound_recording, usual_seconds
from common.methods.classifier.events.timeline import Timeline
from common.methods.classifier.explaining.kinds import LONGEST_SECONDS, explanation_of
from common.methods.classifier.modalities.audio import AudioModality
from common.methods.classifier.modalities.images import ImageModality
from common.methods.classifier.modalities.series import SeriesModality
from common.methods.classifier.predictor import ClassifierPredictor
from common.series.io.files import SERIES
from common.series.io.hints import Hints
from common.vision.data.files import decode_image
from common.vision.data.inputs import ImageInputs

LONG, MOST_EXPLAINED, MOST_BARS, MOST_ROWS = 3, 3, 5, 200
"""A recording of `LONG` times an example's length is searched for events."""
NOUNS = {"images": "Pictures", "audio": "Sounds", "series": "Tables of series"}
UNKNOWN = "This is unlike all that the model has learned, so do not trust the answer."


class ClassifierService:
    def __init__(self, predictor: ClassifierPredictor) -> None:
        self.predictor, self.modality, self.scheme = predictor, predictor.modality, predictor.scheme
        self.kind = predictor.assets["modality"]
        self.fields = (Field("file", NOUNS[self.kind], self.kind == "audio"),)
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

    def _examples(self, file: File, is_explained: bool = False) -> Sequence[Item]:
        modality, name = self.modality, file.name
        if isinstance(modality, ImageModality):
            pixel_range = ImageInputs.of(modality.framing, self.predictor.assets).pixel_range
            decode = partial(decode_image, framing=modality.framing, pixel_range=pixel_range)
            return [Item(name, {}, "", [decoded(file, decode)], 0, file)]
        if isinstance(modality, AudioModality):
            whole = Item(name, {}, "", [decoded(file, modality.decode)], 0, file)
            return modality.windows(Labelled([whole]), self._hints())
        if file.suffix not in SERIES.suffixes:
            raise WrongInput(f"{name} is no table of series. Send {', '.join(SERIES.suffixes)}.")
        assert isinstance(modality, SeriesModality)
        hints = replace(self._hints(), keeps_recordings=is_explained)
        items = [item for part in modality.read(file, hints).values() for item in part]
        is_one = len(items) == 1 and items[0].name == "0"
        return [
            replace(item, name=name if is_one or item.name == name else f"{name}:{item.name}")
            for item in items
        ]

    def answer(self, examples: Sequence[Item]) -> list[Answer]:
        return list(map(self._described, examples, *self.predictor.answers_of(Labelled(examples))))

    def _described(self, item: Item, row: np.ndarray, novelty: float) -> Answer:
        scheme, answer = self.scheme, dict[str, Any](name=item.name)
        if item.window:
            answer |= {"start": _number(item.window.start), "end": _number(item.window.end)}
        each = dict(zip(scheme.classes, row.tolist(), strict=True))
        if scheme.mode == "regression":
            answer["value"] = row.item() if len(each) == 1 else each
        else:
            answer |= {"label": scheme.named(scheme.favoured(row)), "probabilities": each}
            answer["confidence"] = float(scheme.confidence(row[None])[0])
        return answer | {"unknown": None if np.isnan(novelty) else int(novelty > 0)}

    def show(self, uploads: Uploads) -> list[Card]:
        cards: list[Card] = []
        for file in uploads.files:
            items = Labelled(self._examples(file, is_explained=True))
            sound = [playable(file)] if self.kind == "audio" else []
            if self._is_long(items):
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

    def _is_long(self, items: Labelled) -> bool:
        if self.kind == "images" or self.scheme.mode == "regression":
            return False
        if windows := [item.window.places for item in items if item.window]:
            return max(own.stop for own in windows) >= LONG * len(windows[0])
        if isinstance(self.modality, AudioModality):
            usual = usual_seconds(self.predictor) * self.modality.frames_per_second
            return items[0].length >= LONG * usual
        return len(items) == 1 and items[0].length >= LONG * self.predictor.assets["usual_length"]

    def _events(self, file: File, sound: Sequence[Medium], force: bool) -> Iterator[Card]:
        recordings: Iterator[LongRecording]
        if self.kind == "audio":
            recordings = iter([sound_recording(self.predictor, file, self._hints())])
        else:
            recordings = logged_recordings(self.predictor, file, self._hints(), force)
        for _, recording in zip(range(MOST_SHOWN), recordings, strict=False):
            found = detected(self.predictor, recording)
            rows = [(*found.times(e), e.label, f"{e.confidence:.0%}") for e in found.events]
            timeline = Medium("image/png", Timeline([found], "dB" if sound else "").render())
            table = Table(("start", "end", "label", "confidence"), rows[:MOST_ROWS])
            headline = f"{len(rows):,} event{'s' * (len(rows) != 1)}"
            yield Card(recording.name, headline, media=[*sound, timeline], table=table)

    def _card(self, item: Item, answer: Answer, sound: Sequence[Medium], explains: bool) -> Card:
        media = list(sound)
        if isinstance(self.modality, AudioModality):
            explains &= (
                item.length * self.modality.slow_down
                <= LONGEST_SECONDS * self.modality.frames_per_second
            )
        if explains:
            picture = explanation_of(self.predictor, item).render(is_titled=False)
            how = "red" if self.kind == "series" else "left clear"
            media.append(Medium("image/png", picture, f"What decided is {how}"))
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


def _number(time: str) -> Any:
    """Return a time as a number, unless it is a date."""
    try:
        return json.loads(time)
    except ValueError:
        return time
