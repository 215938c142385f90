"""An encoder as `lockstep serve` offers it: embeddings, and a gallery's nearest pictures."""

import io
import json
from collections.abc import Sequence

import numpy as np
from PIL import Image

from common.data.examples import Item, Labelled
from common.data.reader_options import Hints
from common.data.reading import Reading
from common.data.service import Answer, Card, Field, Medium, Uploads
from common.embedding.index import Index
from common.embedding.predictor import EmbeddingPredictor

HITS, SHOWN_SIDE, NUMBERS_SHOWN = 10, 160, 8


class EmbeddingService:
    def __init__(self, predictor: EmbeddingPredictor, gallery: Index | None = None) -> None:
        self.predictor, self.gallery, self.modality = predictor, gallery, predictor.modality
        self.fields = (Field("file", self.modality.upload_title, self.modality.is_sound),)
        self.about = "Turns a picture into a vector. Similar pictures get similar vectors."
        if gallery is not None:
            self.about = f"Finds the nearest of {len(gallery):,} pictures."

    def read(self, uploads: Uploads) -> list[Item]:
        hints = Hints(Reading())
        return [item for file in uploads.files for item in self.modality.read_upload(file, hints)]

    def answer(self, examples: Sequence[Item]) -> list[Answer]:
        items = Labelled(examples)
        vectors = self.predictor.embed_examples(items)
        rows = zip(items.names, vectors.tolist(), strict=True)
        answers: list[Answer] = [{"name": name, "embedding": vector} for name, vector in rows]
        if self.gallery is not None:
            for answer, hits in zip(answers, self.gallery.search(vectors, HITS), strict=True):
                answer["hits"] = [hit._asdict() for hit in hits]
        return answers

    def show(self, uploads: Uploads) -> list[Card]:
        examples = self.read(uploads)
        return list(map(self._card, map(self.modality.thumbnail, examples), self.answer(examples)))

    def _card(self, pixels: np.ndarray, answer: Answer) -> Card:
        picture, file = Image.fromarray(pixels), io.BytesIO()
        picture.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
        picture.save(file, "PNG")
        query = Medium("image/png", file.getvalue(), "Your picture")
        if not self.gallery:
            vector = answer["embedding"]
            download = Medium("application/json", json.dumps(vector).encode(), "", "embedding.json")
            start = ", ".join(f"{number:.3f}" for number in vector[:NUMBERS_SHOWN])
            headline = f"An embedding of {len(vector):,} numbers"
            return Card(answer["name"], headline, media=[query, download], text=f"{start}, ...")
        hits = [
            Medium(
                "image/jpeg",
                self.gallery.entries[hit["name"]].thumbnail,
                f"{hit['score']:.2f} {hit['name']}",
            )
            for hit in answer["hits"]
        ]
        best = answer["hits"][0]
        return Card(
            answer["name"], f"Nearest: {best['label'] or best['name']}", media=[query, *hits]
        )
