"""A trained image encoder, ready for use: MoCo's and retrieval's predictor."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.devices import device_of
from common.core.errors import UserError
from common.core.portable import Graph, Portable
from common.core.prediction import INPUTS_AT_ONCE, Inference, silently
from common.data.reading import Reading
from common.models.lora import merge_adapters
from common.vision.dataset import ImageReader, Images
from common.vision.embedding import embed_images, embed_sources
from common.vision.inputs import ImageInputs
from common.vision.neighbours import nearest


class UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class EmbeddingPredictor:
    """Turns images into vectors."""

    def __init__(self, model: nn.Module, inputs: ImageInputs, has_unit_length: bool) -> None:
        merge_adapters(model)
        self.model, self.inputs = model, inputs
        self.network = nn.Sequential(model, UnitLength()) if has_unit_length else model
        self.evaluator = Inference(device_of(model))

    def embed(self, inputs: Any) -> np.ndarray:
        """Return (inputs, features) for one image or many: paths, bytes, PIL images or arrays."""
        sources, parts = self.inputs.each(inputs), []
        with silently():
            for run in chunks(len(sources), INPUTS_AT_ONCE):
                stored = np.stack([self.inputs.decode(sources[at], at) for at in run])
                parts.append(self.embed_images(Images.unlabelled(stored, self.inputs.framing)))
            if not parts:
                return self.embed(np.zeros((8, 8, 3), np.uint8))[:0]
        return torch.cat(parts).numpy()

    def reader(
        self, usual_column: str | None, reading: Reading | None, named: str | None = None
    ) -> ImageReader:
        """Return a reader of new data, which prefers the training data's column of classes."""
        return ImageReader(self.inputs.framing, usual_column, reading=reading).for_other_data(named)

    def embed_images(self, images: Images) -> Tensor:
        return embed_images(self.network, images, self.evaluator)

    def embed_sources(
        self, reader: ImageReader, sources: Sequence[str]
    ) -> tuple[list[str], Tensor]:
        return embed_sources(self.network, reader, sources, self.evaluator)

    def portable(self, reader: ImageReader) -> Portable:
        def score(script: ModuleType, data: str) -> dict[str, float]:
            images = reader.read(data).labelled()
            if len(images) < 2:
                raise UserError(
                    f"--data {data} has no classes to measure by. Give a folder for each."
                )
            plain = (images.plain([at]) for at in range(len(images)))
            vectors = torch.from_numpy(np.concatenate(list(map(script.run, plain))))
            found = nearest(vectors, vectors, 1, torch.arange(len(images)))[1][:, 0].numpy()
            return {"recall_at_1": float(np.mean(images.numbers[found] == images.numbers))}

        graph = Graph(
            "model", self.network, {"pixels": {0: "batch"}}, "embeddings", self.inputs.samples()
        )
        whitening = getattr(self.model, "whitening", None)
        precise = [whitening.weight] if whitening else []
        return Portable(
            [graph], "read_image", "describe_embedding", self.inputs.about, score, precise
        )
