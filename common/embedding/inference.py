"""A trained encoder in use: its predictor, its export, and what `lockstep serve` offers."""

import io
import json
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.devices import device_of
from common.core.errors import UserError, WrongInput
from common.data.examples import Example, ExampleSet
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.service import Answer, Card, Field, Medium, Uploads
from common.embedding.examples import ClassReader, embed_examples
from common.embedding.index import Index
from common.encoding.modality import Modality
from common.models.exported import Exported
from common.models.neighbours import nearest
from common.models.portable import Graph, Portable, printing_script
from common.models.prediction import Inference, silently
from common.models.pretrained import merge_adapters
from common.vision.text import TextEncoder

# A trained encoder, ready for use or for export: MoCo's and retrieval's predictor.


TEXT_BATCH_SIZE = 32


class UnitLength(nn.Module):
    """Scales each vector to a length of 1."""

    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class EmbeddingPredictor:
    """Turns examples into vectors."""

    def __init__(self, saved: Exported[Any], modality: Modality, has_unit_length: bool) -> None:
        model = saved.model
        merge_adapters(model)
        self.model = model
        self.modality = modality
        self._label_column = saved.config.label_column
        self._text_model = getattr(saved.config, "text_encoder", None) or modality.text_model
        self.network = nn.Sequential(model, UnitLength()) if has_unit_length else model
        self.evaluator = Inference(device_of(model))

    def embed(self, inputs: Any) -> np.ndarray:
        """Return (inputs, features) for one image or many: paths, bytes, PIL images or arrays."""
        with silently():
            found = self.modality.read_inputs(inputs, ReaderOptions(Reading()))
            parts = [self.embed_examples(examples) for examples in found]
            if not parts:
                sample = self.modality.graph_input(self.model, ReaderOptions(Reading())).samples[0][
                    0
                ]
                return self.network(sample.to(self.evaluator.device)).cpu().numpy()[:0]
        return torch.cat(parts).numpy()

    def embed_text(self, texts: str | Sequence[str]) -> np.ndarray:
        """Return (texts, features): queries that find the pictures which the texts describe."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise WrongInput("Expected a text that is not empty, or a list of such texts.")
        with silently(), torch.no_grad():
            tower = self._text_encoder
            parts = [
                tower(texts[run.start : run.stop]) for run in chunks(len(texts), TEXT_BATCH_SIZE)
            ]
            features = torch.cat(parts) if parts else torch.zeros(0, tower.features)
            return F.normalize(self.model.text(features.to(self.evaluator.device))).cpu().numpy()

    @property
    def takes_text(self) -> bool:
        """Whether `embed_text` works."""
        return bool(self._text_model and getattr(self.model, "text", None))

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        if not (self.takes_text and self._text_model):
            raise WrongInput(
                "This model has no map from texts. `retrieval` gives one to photographs by "
                "default. Train it again, with --text-encoder google/siglip2-base-patch16-224."
            )
        return TextEncoder(self._text_model, "--text-encoder").to(self.evaluator.device)

    def reader(self, reading: Reading, label_column: str | None = None) -> ClassReader:
        """Return a reader of new data, which prefers the training data's column of classes."""
        reader = ClassReader(self.modality, reading, self._label_column)
        return reader.for_other_data(label_column)

    def embed_examples(self, examples: ExampleSet) -> Tensor:
        """Return the embeddings of examples that are read."""
        return embed_examples(self.network, self.modality, examples, self.evaluator)

    def portable(self, reading: Reading) -> Portable:
        """Describe the model for `lockstep export`."""
        inputs = self.modality.graph_input(self.model, ReaderOptions(reading))

        def score(script: ModuleType, data: str) -> dict[str, float]:
            images = self.reader(reading).read(data).labelled()
            if len(images) < 2:
                raise UserError(
                    f"--data {data} has no classes to measure by. Give a folder for each."
                )
            plain = map(inputs.of_example, images)
            vectors = torch.from_numpy(
                np.concatenate([script.all_outputs(batch)[0] for batch in plain])
            )
            found = nearest(vectors, vectors, 1, torch.arange(len(images)))[1][:, 0].numpy()
            return {"recall_at_1": float(np.mean(images.numbers[found] == images.numbers))}

        graph = Graph(
            "model", self.network, {inputs.name: inputs.free_axes}, "embeddings", inputs.samples
        )
        whitening = getattr(self.model, "whitening", None)
        precise = [whitening.weight] if whitening else []
        script = printing_script(inputs.reader, "describe_embedding")
        return Portable([graph], script, inputs.about, score, precise)


# An encoder as `lockstep serve` offers it: embeddings, and a gallery's nearest pictures.

HITS = 10
SHOWN_SIDE = 160
NUMBERS_SHOWN = 8


class EmbeddingService:
    """Serves embeddings and, with a gallery, each upload's nearest pictures."""

    def __init__(self, predictor: EmbeddingPredictor, gallery: Index | None = None) -> None:
        self.predictor = predictor
        self.takes_text = predictor.takes_text
        self.gallery = gallery
        self.modality = predictor.modality
        self.fields: tuple[Field, ...] = (
            Field("file", self.modality.upload_title, self.modality.is_sound),
        )
        self.about = "Turns a picture into a vector. Similar pictures get similar vectors."
        if gallery is not None:
            self.about = f"Finds the nearest of {len(gallery):,} pictures."
        if gallery is not None and predictor.takes_text:
            self.fields += (Field("text", "Or describe what to find", is_text=True),)

    def read(self, uploads: Uploads) -> list[Example | str]:
        options = ReaderOptions(Reading())
        read = (self.modality.read_upload(file, options) for file in uploads.files)
        return [*(example for examples in read for example in examples), *uploads.texts]

    def answer(self, examples: Sequence[Example | str]) -> list[Answer]:
        pictures = ExampleSet(example for example in examples if not isinstance(example, str))
        texts = [example for example in examples if isinstance(example, str)]
        of_pictures = iter(self.predictor.embed_examples(pictures).tolist() if pictures else ())
        of_texts = iter(self.predictor.embed_text(texts).tolist() if texts else ())
        answers: list[Answer] = [
            {"name": example, "embedding": next(of_texts)}
            if isinstance(example, str)
            else {"name": example.name, "embedding": next(of_pictures)}
            for example in examples
        ]
        vectors = [answer["embedding"] for answer in answers]
        if self.gallery is not None:
            for answer, hits in zip(answers, self.gallery.search(vectors, HITS), strict=True):
                answer["hits"] = [hit._asdict() for hit in hits]
        return answers

    def show(self, uploads: Uploads) -> list[Card]:
        examples = self.read(uploads)
        return list(map(self._card, examples, self.answer(examples)))

    def _shown(self, query: Example | str) -> list[Medium]:
        if isinstance(query, str):
            return []
        picture = Image.fromarray(self.modality.thumbnail(query))
        file = io.BytesIO()
        picture.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
        picture.save(file, "PNG")
        return [Medium("image/png", file.getvalue(), "Your picture")]

    def _card(self, example: Example | str, answer: Answer) -> Card:
        query = self._shown(example)
        if not self.gallery:
            vector = answer["embedding"]
            download = Medium("application/json", json.dumps(vector).encode(), "", "embedding.json")
            start = ", ".join(f"{number:.3f}" for number in vector[:NUMBERS_SHOWN])
            headline = f"An embedding of {len(vector):,} numbers"
            return Card(answer["name"], headline, media=[*query, download], text=f"{start}, ...")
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
            answer["name"], f"Nearest: {best['label'] or best['name']}", media=[*query, *hits]
        )
