"""An encoder as `lockstep serve` offers it: embeddings, and a gallery's nearest examples."""

import io
import json
from collections.abc import Iterator, Sequence

from PIL import Image

from common.audio.playing import playable
from common.core.errors import WrongInput
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.reader_options import Window
from common.data.service import MAX_SHOWN, Answer, Card, Field, Medium, Uploads
from common.embedding.index import Hit, Index
from common.embedding.inference import EmbeddingPredictor
from common.models.answers import time_as_number

HITS = 10
SHOWN_SIDE = 160
NUMBERS_SHOWN = 8


class EmbeddingService:
    """Serves embeddings and, with a gallery, each upload's nearest examples."""

    def __init__(self, predictor: EmbeddingPredictor, gallery: Index | None = None) -> None:
        self.predictor = predictor
        self.takes_text = predictor.takes_text
        self.gallery = gallery
        self.modality = modality = predictor.modality
        self.fields: tuple[Field, ...] = (Field("file", modality.upload_title, modality.is_sound),)
        self.about = f"Turns a {modality.singular} into a vector. Similar ones get similar vectors."
        if gallery is not None:
            self.about = f"Finds the nearest of {len(gallery):,} {modality.noun}."
        if gallery is not None and predictor.takes_text:
            self.fields += (Field("text", "Or describe what to find", is_text=True),)

    def read(self, uploads: Uploads) -> list[Example | str]:
        options = self.predictor.options_for_inputs
        read = (self.modality.read_upload(file, options) for file in uploads.files)
        examples = ExampleSet(example for examples in read for example in examples)
        if examples and not uploads.force:
            self.modality.check(examples)
        return [*examples, *uploads.texts]

    def answer(self, examples: Sequence[Example | str]) -> list[Answer]:
        uploaded = ExampleSet(example for example in examples if not isinstance(example, str))
        texts = [example for example in examples if isinstance(example, str)]
        of_uploads = iter(self.predictor.embed_examples(uploaded).tolist() if uploaded else ())
        of_texts = iter(self.predictor.embed_text(texts).tolist() if texts else ())
        answers: list[Answer] = [
            {"name": example, "embedding": next(of_texts)}
            if isinstance(example, str)
            else {"name": example.name, **_times(example.window), "embedding": next(of_uploads)}
            for example in examples
        ]
        if (gallery := self.gallery) is not None:
            found = gallery.search([answer["embedding"] for answer in answers], HITS)
            for answer, hits in zip(answers, found, strict=True):
                answer["hits"] = [
                    hit._asdict() | _times(gallery.entries[hit.name].window) for hit in hits
                ]
        return answers

    def show(self, uploads: Uploads) -> list[Card]:
        examples = self.read(uploads)
        if len(examples) > MAX_SHOWN:
            raise WrongInput(
                f"That is {len(examples):,} {self.modality.noun}, and the page searches by "
                f"{MAX_SHOWN} at a time. Give only the part to look for."
            )
        return list(map(self._card, examples, self.answer(examples)))

    def _shown(self, query: Example | str) -> list[Medium]:
        if isinstance(query, str):
            return []
        picture = Image.fromarray(self.modality.thumbnail(query))
        file = io.BytesIO()
        picture.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
        picture.save(file, "PNG")
        sound = self.modality.media(query.file) if query.file else []
        return [Medium("image/png", file.getvalue(), f"Your {self.modality.singular}"), *sound]

    def _card(self, example: Example | str, answer: Answer) -> Card:
        name = example if isinstance(example, str) else example.title
        query = self._shown(example)
        if not self.gallery:
            vector = answer["embedding"]
            download = Medium("application/json", json.dumps(vector).encode(), "", "embedding.json")
            start = ", ".join(f"{number:.3f}" for number in vector[:NUMBERS_SHOWN])
            headline = f"An embedding of {len(vector):,} numbers"
            return Card(name, headline, media=[*query, download], text=f"{start}, ...")
        hits = [Hit(hit["name"], hit["score"], hit["label"]) for hit in answer["hits"]]
        media = [*query, *_media_of(self.gallery, hits)]
        return Card(name, f"Nearest: {hits[0].label or hits[0].name}", media=media)


def _times(window: Window | None) -> Answer:
    if not window:
        return {}
    return {"start": time_as_number(window.start), "end": time_as_number(window.end)}


def _media_of(gallery: Index, hits: Sequence[Hit]) -> Iterator[Medium]:
    """Yield each hit as a sound to hear, or else as a picture."""
    for hit in hits:
        entry = gallery.entries[hit.name]
        title = f"{hit.score:.2f} {hit.name}"
        if entry.sound:
            yield playable(File(hit.name, hit.name, "", entry.sound.__bytes__), title)
        else:
            yield Medium("image/jpeg", entry.thumbnail, title)
