"""A trained encoder, ready for use or for export: MoCo's and retrieval's predictor."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import device_of
from common.core.errors import UserError
from common.data.examples import Labelled
from common.data.reader_options import Hints
from common.data.reading import Reading
from common.embedding.examples import ClassReader, embed_examples
from common.encoding.modality import Modality
from common.models.exported import Exported
from common.models.lora import merge_adapters
from common.models.neighbours import nearest
from common.models.portable import Graph, Portable, printing_script
from common.models.prediction import Inference, silently


class UnitLength(nn.Module):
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
        self.network = nn.Sequential(model, UnitLength()) if has_unit_length else model
        self.evaluator = Inference(device_of(model))

    def embed(self, inputs: Any) -> np.ndarray:
        """Return (inputs, features) for one image or many: paths, bytes, PIL images or arrays."""
        with silently():
            found = self.modality.read_inputs(inputs, Hints(Reading()))
            parts = [self.embed_examples(items) for items in found]
            if not parts:
                sample = self.modality.graph_input(self.model, Hints(Reading())).samples[0][0]
                return self.network(sample.to(self.evaluator.device)).cpu().numpy()[:0]
        return torch.cat(parts).numpy()

    def reader(self, reading: Reading, label_column: str | None = None) -> ClassReader:
        """Return a reader of new data, which prefers the training data's column of classes."""
        reader = ClassReader(self.modality, reading, self._label_column)
        return reader.for_other_data(label_column)

    def embed_examples(self, items: Labelled) -> Tensor:
        """Return the embeddings of examples that are read."""
        return embed_examples(self.network, self.modality, items, self.evaluator)

    def portable(self, reading: Reading) -> Portable:
        """Describe the model for `lockstep export`."""
        inputs = self.modality.graph_input(self.model, Hints(reading))

        def score(script: ModuleType, data: str) -> dict[str, float]:
            images = self.reader(reading).read(data).labelled()
            if len(images) < 2:
                raise UserError(
                    f"--data {data} has no classes to measure by. Give a folder for each."
                )
            plain = map(inputs.of_example, images)
            vectors = torch.from_numpy(
                np.concatenate([script.all_outputs(own)[0] for own in plain])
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
