"""A trained classifier, ready for use."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from common.audio.inputs import decode_sound, each_sound
from common.core.batches import chunks
from common.core.devices import device_of
from common.core.errors import WrongInput
from common.data.reading import Reading
from common.methods.classifier.data.hints import hints_for_new_data
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.evaluation.scoring import predict_with_novelty
from common.methods.classifier.modalities.audio import AudioModality
from common.methods.classifier.modalities.images import ImageModality
from common.methods.classifier.modalities.series import SeriesModality
from common.methods.classifier.modalities.series_inputs import series_items
from common.methods.classifier.novelty import fitted_novelty
from common.methods.classifier.parts import parts_of
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported
from common.models.lora import merge_adapters
from common.models.prediction import INPUTS_AT_ONCE, Inference, name_of, silently
from common.series.io.hints import Hints
from common.vision.data.inputs import ImageInputs

CANNOT_TELL_UNKNOWN = (
    "cannot tell unknown inputs: its run is unfinished, had too few examples, had "
    "--no-flag-unknown, or is of an earlier release."
)


class ClassifierPredictor:
    """Labels series, images or sounds. Each method takes one input or many, and returns many.

    Input that is unlike the training data is refused, unless `force` is given.
    """

    def __init__(self, saved: Exported[InputSettings]) -> None:
        self.model, self.config, self.assets = saved.model, saved.config, saved.assets
        merge_adapters(self.model)
        self.modality, self.scheme = parts_of(saved).modality, parts_of(saved).scheme
        self.evaluator = Inference(device_of(self.model))
        self.classes = list(self.scheme.classes)
        """The classes or, for regression, the names of the numbers."""

    def predict(self, inputs: Any, force: bool = False) -> Any:
        """Return a list of labels, where several are joined by `;`, or an array of numbers."""
        outputs = self.outputs_for(inputs, force)
        if self.scheme.mode == "regression":
            return outputs[:, 0] if len(self.classes) == 1 else outputs
        return [self.scheme.named(row) for row in self.scheme.favoured(outputs)]

    def predict_proba(self, inputs: Any, force: bool = False) -> np.ndarray:
        """Return (inputs, classes) probabilities, in the order of `classes`."""
        if self.scheme.mode == "regression":
            raise WrongInput("This model predicts numbers, and no probabilities. Call predict.")
        return self.outputs_for(inputs, force)

    def novelty(self, inputs: Any, force: bool = False) -> np.ndarray:
        """Return how unlike the training data each input is. Above 0 it is unknown."""
        if not fitted_novelty(self.model):
            raise WrongInput(f"This model {CANNOT_TELL_UNKNOWN}")
        return self._answers_for(inputs, force)[1]

    def unknown(self, inputs: Any, force: bool = False) -> np.ndarray:
        """Return for each input whether it is unlike all that was learned."""
        return self.novelty(inputs, force) > 0

    def answers_of(self, items: Labelled) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities or numbers of examples that are read, and their novelty."""
        return predict_with_novelty(self.modality, self.scheme, self.model, self.evaluator, items)

    def hints(self, reading: Reading, **named: Any) -> Hints:
        return hints_for_new_data(self.config, self.scheme, reading, named)

    def outputs_for(self, inputs: Any, force: bool = True) -> np.ndarray:
        """Return the probabilities or numbers of a program's inputs."""
        return self._answers_for(inputs, force)[0]

    def _answers_for(self, inputs: Any, force: bool) -> tuple[np.ndarray, np.ndarray]:
        parts = [(np.zeros((0, len(self.classes))), np.zeros(0))]
        with silently():
            for items in filter(None, self._decoded(inputs)):
                if not force:
                    self.modality.check(items)
                parts.append(self.answers_of(items))
        outputs, novelty = zip(*parts, strict=True)
        return np.concatenate(outputs), np.concatenate(novelty)

    def _decoded(self, inputs: Any) -> Iterator[Labelled]:
        modality = self.modality
        if isinstance(modality, SeriesModality):
            yield series_items(inputs, modality, replace(self.hints(Reading()), keeps_order=True))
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
