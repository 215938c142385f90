"""A trained encoder in use: its predictor, its export, and what `lockstep serve` offers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.windows import check_windows
from common.core.batches import chunks
from common.core.devices import device_of, use_mixed_precision
from common.core.errors import UserError, WrongInput
from common.core.evaluation import Evaluator
from common.data.examples import ExampleSet
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.embedding.examples import ClassReader, embed_examples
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
    """A model whose outputs are scaled to a length of 1."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: Tensor, **mask: Tensor) -> Tensor:
        return F.normalize(self.model(values, **mask))


class EmbeddingPredictor:
    """Turns examples into vectors."""

    def __init__(self, saved: Exported[Any], modality: Modality, has_unit_length: bool) -> None:
        model = saved.model
        merge_adapters(model)
        use_mixed_precision(model)
        self.model = model
        self.modality = modality
        self._label_column = saved.config.label_column
        self._text_model = getattr(saved.config, "text_encoder", None) or modality.text_model
        self.network = UnitLength(model) if has_unit_length else model
        self.evaluator: Evaluator = Inference(device_of(model))

    def embed(self, inputs: Any) -> np.ndarray:
        """Return (inputs, features) for one input or many, of the kind that it was trained on."""
        with silently():
            found = self.modality.read_inputs(inputs, self.options_for_inputs)
            parts = [self.embed_examples(examples) for examples in found if examples]
            if not parts:
                graph = self.modality.graph_input(self.model, self.options_for_inputs)
                values = graph.front(graph.samples[0][0].cpu())
                return self.network(values.to(self.evaluator.device)).cpu().numpy()[:0]
        return torch.cat(parts).numpy()

    @property
    def options_for_inputs(self) -> ReaderOptions:
        """How a program's inputs and the server's uploads are read."""
        return replace(self.modality.reader_options(Reading()), keeps_order=True)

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

    def reader(
        self,
        reading: Reading,
        label_column: str | None = None,
        window: float | None = None,
        stride: float | None = None,
    ) -> ClassReader:
        """Return a reader of new data, which prefers the training data's column of classes."""
        check_windows(window, stride)
        reader = ClassReader(
            self.modality, reading, self._label_column, window=window, stride=stride
        )
        return reader.for_other_data(label_column)

    def embed_examples(self, examples: ExampleSet) -> Tensor:
        """Return the embeddings of examples that are read."""
        return embed_examples(self.network, self.modality, examples, self.evaluator)

    def portable(self, reading: Reading) -> Portable:
        """Describe the model for `lockstep export`."""
        inputs = self.modality.graph_input(self.model, self.modality.reader_options(reading))

        def score(script: ModuleType, data: str) -> dict[str, float]:
            examples = self.reader(replace(reading, is_inspected=True)).read(data).labelled()
            if len(examples) < 2:
                raise UserError(
                    f"--data {data} has no classes to measure by. Give a folder for each."
                )
            plain = map(inputs.of_example, examples)
            vectors = torch.from_numpy(
                np.concatenate([script.all_outputs(batch)[0] for batch in plain])
            )
            found = nearest(vectors, vectors, 1, torch.arange(len(examples)))[1][:, 0].numpy()
            return {"recall_at_1": float(np.mean(examples.numbers[found] == examples.numbers))}

        def expected(sample: Tensor) -> np.ndarray:
            assert inputs.as_inputs
            return self.embed(inputs.as_inputs(sample))

        graph = Graph(
            name="model",
            module=nn.Sequential(inputs.front, self.network),
            free_axes={inputs.name: inputs.free_axes},
            output="embeddings",
            samples=inputs.samples,
            expected=expected if inputs.as_inputs else None,
            is_traced=inputs.has_many_operations,
        )
        whitening = getattr(self.model, "whitening", None)
        precise = [*inputs.precise, *([whitening.weight] if whitening else [])]
        script = printing_script(inputs.reader, "describe_embedding")
        return Portable([graph], script, inputs.about, score, precise)
