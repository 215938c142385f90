"""A trained classifier, ready for use."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from common.audio.inputs import decode_sound, each_sound
from common.core.batches import chunks
from common.core.devices import device_of
from common.core.prediction import INPUTS_AT_ONCE, Inference, WrongInput, name_of, silently
from common.data.reading import Reading
from common.methods.classifier.build import hints_for_new_data
from common.methods.classifier.dataset import Item, Labelled
from common.methods.classifier.evaluation import predict_probabilities
from common.methods.classifier.hints import Hints
from common.methods.classifier.modalities import (
    AudioModality,
    ImageModality,
    Modality,
    SeriesModality,
)
from common.methods.classifier.regression import scheme_of
from common.methods.classifier.series_inputs import series_items
from common.methods.classifier.settings import InputSettings
from common.models.lora import merge_adapters
from common.vision.inputs import ImageInputs


class ClassifierPredictor:
    """Labels series, images or sounds. Each method takes one input or many, and returns many."""

    def __init__(
        self, model: nn.Module, modality: Modality, config: InputSettings, assets: Mapping[str, Any]
    ) -> None:
        merge_adapters(model)
        self.model, self.modality, self.config, self.assets = model, modality, config, assets
        self.scheme, self.evaluator = scheme_of(assets), Inference(device_of(model))
        self.classes = list(self.scheme.classes)
        """The classes or, for regression, the names of the numbers."""

    def predict(self, inputs: Any) -> Any:
        """Return a list of labels, where several are joined by `;`, or an array of numbers."""
        outputs = self.outputs_for(inputs)
        if self.scheme.mode == "regression":
            return outputs[:, 0] if len(self.classes) == 1 else outputs
        return [self.scheme.named(row) for row in outputs]

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """Return (inputs, classes) probabilities, in the order of `classes`."""
        if self.scheme.mode == "regression":
            raise WrongInput("This model predicts numbers, and no probabilities. Call predict.")
        return self.outputs_for(inputs)

    def outputs_of(self, items: Labelled) -> np.ndarray:
        """Return the probabilities or numbers of examples that are read already."""
        return predict_probabilities(self.modality, self.scheme, self.model, self.evaluator, items)

    def hints(self, reading: Reading | None, **named: Any) -> Hints:
        return hints_for_new_data(self.config, self.scheme, reading, named)

    def outputs_for(self, inputs: Any) -> np.ndarray:
        """Return the probabilities or numbers of a program's inputs."""
        with silently():
            parts = [self.outputs_of(items) for items in self._decoded(inputs) if items]
        return np.concatenate(parts) if parts else np.zeros((0, len(self.classes)))

    def _decoded(self, inputs: Any) -> Iterator[Labelled]:
        modality = self.modality
        if isinstance(modality, SeriesModality):
            yield series_items(inputs, modality, self.hints(Reading()))
            return
        if isinstance(modality, ImageModality):
            images = ImageInputs.of(modality.framing, self.assets)
            sources, decode = images.each(inputs), images.decode
        else:
            assert isinstance(modality, AudioModality)
            sources, decode = each_sound(inputs), partial(decode_sound, decode=modality.decode)
        for run in chunks(len(sources), INPUTS_AT_ONCE):
            yield Labelled(
                Item(name_of(sources[at], at), {}, "", [decode(sources[at], at)], 0) for at in run
            )
