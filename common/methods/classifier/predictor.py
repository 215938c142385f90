"""A trained classifier, ready for use."""

from dataclasses import replace
from typing import Any

import numpy as np

from common.core.devices import device_of
from common.core.errors import WrongInput
from common.data.examples import Labelled
from common.data.reader_options import Hints
from common.data.reading import Reading
from common.methods.classifier.data.hints import hints_for_new_data
from common.methods.classifier.evaluation.scoring import predict_with_novelty
from common.methods.classifier.novelty import fitted_novelty
from common.methods.classifier.parts import parts_of
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported
from common.models.lora import merge_adapters
from common.models.prediction import Inference, silently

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
        hints = replace(self.hints(Reading()), keeps_order=True)
        with silently():
            for items in filter(None, self.modality.read_inputs(inputs, hints)):
                if not force:
                    self.modality.check(items)
                parts.append(self.answers_of(items))
        outputs, novelty = zip(*parts, strict=True)
        return np.concatenate(outputs), np.concatenate(novelty)
