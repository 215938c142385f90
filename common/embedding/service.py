"""An encoder as `lockstep serve` offers it: embeddings, and a gallery's nearest examples."""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from common.core.samples import Table
from common.core.storage import expand_home
from common.data.examples import ExampleSet
from common.data.reader_options import Window
from common.data.service import (
    MAX_SHOWN,
    Answer,
    Answered,
    Card,
    Failure,
    Field,
    Item,
    Medium,
    Service,
    Source,
    Uploads,
)
from common.embedding.index import FILE, Hit, Index, index_of_model
from common.embedding.inference import EmbeddingPredictor
from common.encoding.uploads import checked, read_items, shown, upload_fields
from common.models.answers import time_as_number

HITS = 10
NUMBERS_SHOWN = 8
MEDIA = Field("media", "Give each hit's thumbnail or sound too", "switch", is_on_page=False)
SIMILARITY = "Similarity is 1 for the very same, and near 0 for what has nothing in common."


class Gallery:
    """An index on disk, which is opened again whenever it has changed."""

    def __init__(self, folder: Path, model: str) -> None:
        self._open = partial(index_of_model, folder, model)
        self._file = expand_home(folder) / FILE
        self._stamp = self._current_stamp()
        self._index = self._open()

    def _current_stamp(self) -> tuple[int, ...]:
        if not self._file.exists():
            return ()
        stat = self._file.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    @property
    def index(self) -> Index:
        if (stamp := self._current_stamp()) != self._stamp:
            self._index = self._open()
            self._stamp = stamp
        return self._index


class EmbeddingService(Service):
    """Serves embeddings and, with a gallery, each upload's nearest examples."""

    def __init__(self, predictor: EmbeddingPredictor, gallery: Gallery | None = None) -> None:
        self.predictor = predictor
        self.gallery = gallery
        self.modality = modality = predictor.modality
        self.example_table = modality.example_table
        self.title = f"Turn a {modality.singular} into a vector"
        self.about = f"It takes {modality.upload_description}. Similar ones get similar vectors."
        self.answer_fields = {"embedding": "The vector"}
        fields = upload_fields(modality)
        if predictor.takes_text:
            fields.append(Field("text", "Or describe what to find", "text", False, bool(gallery)))
        if gallery:
            self.title = f"Find what is most like a {modality.singular}"
            self.about = f"It takes {modality.upload_description}, and searches a collection."
            self.answer_fields["hits"] = (
                "The nearest, each with `name`, `score` (the cosine), `label`, any `start` and "
                "`end`, and with `media` a JPEG `thumbnail` or an Ogg `sound` in base64"
            )
            fields.append(MEDIA)
        self.fields = fields

    def reader(self, uploads: Uploads) -> Callable[[Source], Sequence[Item | Failure]]:
        return partial(self._read, uploads)

    def _read(self, uploads: Uploads, source: Source) -> Sequence[Item | Failure]:
        if isinstance(source, str):
            return [Item(source, source, source, uploads)]
        options = self.predictor.options_for_inputs
        entries = read_items(self.modality, source, options, uploads)
        misfit = partial(self.modality.misfit, source, options)
        return checked(entries, self.modality.check, misfit)

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        uploaded = ExampleSet(item.value for item in items if not isinstance(item.value, str))
        texts = [item.value for item in items if isinstance(item.value, str)]
        of_uploads = iter(self.predictor.embed_examples(uploaded).tolist() if uploaded else ())
        of_texts = iter(self.predictor.embed_text(texts).tolist() if texts else ())
        answers: list[Answer] = [
            {"name": item.name, "embedding": next(of_texts)}
            if isinstance(item.value, str)
            else {"name": item.name, **_times(item.value.window), "embedding": next(of_uploads)}
            for item in items
        ]
        if self.gallery:
            index = self.gallery.index
            found = index.search([answer["embedding"] for answer in answers], HITS)
            for item, answer, hits in zip(items, answers, found, strict=True):
                has_media = item.uploads.get("media", item.uploads.is_for_page)
                answer["hits"] = [_described(index, hit, has_media) for hit in hits]
        return answers

    def results(self, answered: Answered) -> dict[str, Table]:
        if not self.gallery:
            return {}
        times = ("start", "end") if any(self.gallery.index.windows) else ()
        rows = [
            (query, rank, hit["name"], hit["score"], *(hit.get(name, "") for name in times))
            for item, answer in answered
            for query in [item.name if isinstance(item.value, str) else item.value.title]
            for rank, hit in enumerate(answer["hits"], start=1)
        ]
        return {"hits.csv": Table(("query", "rank", "file_name", "score", *times), rows)}

    def cards(self, name: str, answered: Answered) -> list[Card]:
        cards = [self._card(item, answer) for item, answer in answered[:MAX_SHOWN]]
        if (rest := len(answered) - MAX_SHOWN) > 0:
            where = "The CSV has all." if self.gallery else "The API gives all."
            cards.append(Card(name, f"{rest:,} more are not shown", text=where))
        return cards

    def _card(self, item: Item, answer: Answer) -> Card:
        query = [] if isinstance(item.value, str) else shown(self.modality, item.value)
        if not self.gallery:
            vector = answer["embedding"]
            name = f"{PurePosixPath(item.name).stem}.json"
            download = Medium("application/json", json.dumps(vector).encode(), "", name)
            start = ", ".join(f"{number:.3f}" for number in vector[:NUMBERS_SHOWN])
            headline = f"An embedding of {len(vector):,} numbers"
            return Card(item.title, headline, media=[*query, download], text=f"{start}, ...")
        if not (hits := answer["hits"]):
            return Card(item.title, "The collection is empty", media=query)
        headline = f"Nearest: {hits[0]['label'] or hits[0]['name']}"
        text = SIMILARITY + f" Times are {self.modality.time_unit}." * ("start" in hits[0])
        return Card(item.title, headline, media=query, hits=list(map(_medium, hits)), text=text)


def _times(window: Window | None) -> Answer:
    if not window:
        return {}
    return {"start": time_as_number(window.start), "end": time_as_number(window.end)}


def _described(index: Index, hit: Hit, has_media: bool) -> Answer:
    entry = index.entries[hit.name]
    described = hit._asdict() | _times(entry.window)
    if has_media:
        name = "sound" if entry.sound else "thumbnail"
        described[name] = b64encode(getattr(entry, name)).decode()
    return described


def _medium(hit: Answer) -> Medium:
    title = f"{hit['name']}\nSimilarity {hit['score']:.2f}"
    if "sound" in hit:
        return Medium("audio/ogg", b64decode(hit["sound"]), title)
    return Medium("image/jpeg", b64decode(hit["thumbnail"]), title)
