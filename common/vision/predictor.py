"""A trained image encoder, ready for use: MoCo's and retrieval's predictor."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.devices import device_of
from common.core.errors import UserError
from common.data.reading import Reading
from common.models.exported import Exported
from common.models.lora import merge_adapters
from common.models.neighbours import nearest
from common.models.portable import Graph, Portable, printing_script
from common.models.prediction import INPUTS_AT_ONCE, Inference, silently
from common.vision.data.files import Framing
from common.vision.data.images import ImageReader, Images
from common.vision.data.inputs import ImageInputs
from common.vision.embedding import embed_images


class UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class EmbeddingPredictor:
    """Turns images into vectors."""

    def __init__(self, saved: Exported[Any], framing: Framing, has_unit_length: bool) -> None:
        model = saved.model
        merge_adapters(model)
        self.model, self.inputs = model, ImageInputs.of(framing, saved.assets)
        self._label_column = saved.config.label_column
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

    def reader(self, reading: Reading, label_column: str | None = None) -> ImageReader:
        """Return a reader of new data, which prefers the training data's column of classes."""
        reader = ImageReader(self.inputs.framing, reading, self._label_column)
        return reader.for_other_data(label_column)

    def embed_images(self, images: Images) -> Tensor:
        return embed_images(self.network, images, self.evaluator)

    def portable(self, reading: Reading) -> Portable:
        def score(script: ModuleType, data: str) -> dict[str, float]:
            images = self.reader(reading).read(data).labelled()
            if len(images) < 2:
                raise UserError(
                    f"--data {data} has no classes to measure by. Give a folder for each."
                )
            plain = (images.plain([at]) for at in range(len(images)))
            vectors = torch.from_numpy(
                np.concatenate([script.all_outputs(own)[0] for own in plain])
            )
            found = nearest(vectors, vectors, 1, torch.arange(len(images)))[1][:, 0].numpy()
            return {"recall_at_1": float(np.mean(images.numbers[found] == images.numbers))}

        graph = Graph(
            "model", self.network, {"pixels": {0: "batch"}}, "embeddings", self.inputs.samples()
        )
        whitening = getattr(self.model, "whitening", None)
        precise = [whitening.weight] if whitening else []
        script = printing_script("read_image", "describe_embedding")
        return Portable([graph], script, self.inputs.about, score, precise)
