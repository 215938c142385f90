"""A trained classifier in use: its predictor, and its export as one graph."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import chunks
from common.core.devices import device_of, use_mixed_precision
from common.core.errors import WrongInput
from common.core.evaluation import Evaluator
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split
from common.methods.classifier.anomaly import AnomalyDetector
from common.methods.classifier.anomaly_metrics import score_anomalies
from common.methods.classifier.embedding import embedder
from common.methods.classifier.evaluation import (
    logits_and_features,
    predict_with_novelty,
    score_predictions,
)
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.model import Blend, parts_of
from common.methods.classifier.normal_labels import NORMAL
from common.methods.classifier.novelty import fitted_novelty, head_inputs, subsampled
from common.methods.classifier.options import reader_options_for_new_data
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported
from common.models.portable import Graph, Portable, printing_script
from common.models.prediction import Inference, silently
from common.models.pretrained import merge_adapters

# A trained classifier, ready for use.

SCORED_BATCH_SIZE = 1024
CANNOT_TELL_UNKNOWN = (
    "cannot tell unknown inputs: its run is unfinished, had too few examples, had "
    "--no-flag-unknown, or is of an earlier release."
)


class ClassifierPredictor:
    """Labels series, images or sounds. Each method takes one input or many, and returns many.

    Input that is unlike the training data is refused, unless `force` is given.
    """

    def __init__(self, saved: Exported[InputSettings]) -> None:
        self._saved = saved
        self.model = saved.model
        self.config = saved.config
        self.assets = saved.assets
        merge_adapters(self.model)
        use_mixed_precision(self.model)
        self.modality = parts_of(saved).modality
        self.scheme = parts_of(saved).scheme
        self.evaluator: Evaluator = Inference(device_of(self.model))
        self.classes = list(self.scheme.classes)
        """The classes or, for regression, the names of the numbers."""

    def predict(self, inputs: Any, force: bool = False) -> Any:
        """Return a list of labels, where several are joined by `;`, or an array of numbers.

        After `--labels normal`, a label is `normal` or `unknown`.
        """
        if self.scheme.mode == "normal":
            return np.where(self.unknown(inputs, force), "unknown", NORMAL).tolist()
        outputs = self.outputs_for(inputs, force)
        if self.scheme.mode == "regression":
            return outputs[:, 0] if len(self.classes) == 1 else outputs
        return [self.scheme.named(row) for row in self.scheme.favoured(outputs)]

    def predict_proba(self, inputs: Any, force: bool = False) -> np.ndarray:
        """Return (inputs, classes) probabilities, in the order of `classes`."""
        if self.scheme.mode == "regression":
            raise WrongInput("This model predicts numbers, and no probabilities. Call predict.")
        if self.scheme.mode == "normal":
            raise WrongInput("This model has no classes. Call anomaly_score or unknown.")
        return self.outputs_for(inputs, force)

    def anomaly_score(self, inputs: Any, force: bool = False) -> np.ndarray:
        """Return how unlike the training data each input is. Above 0 it is unknown."""
        if not self.tells_unknown:
            raise WrongInput(f"This model {CANNOT_TELL_UNKNOWN}")
        return self._answers_for(inputs, force)[1]

    novelty = anomaly_score

    def unknown(self, inputs: Any, force: bool = False) -> np.ndarray:
        """Return for each input whether it is unlike all that was learned."""
        return self.anomaly_score(inputs, force) > 0

    def embed(self, inputs: Any) -> np.ndarray:
        """Return (inputs, features) of length 1, in which like inputs lie close together."""
        return self._saved.once(embedder).embed(inputs)

    @property
    def tells_unknown(self) -> bool:
        """Whether the model gives anomaly scores."""
        return self.scheme.mode == "normal" or bool(fitted_novelty(self.model))

    @property
    def usual_scores(self) -> np.ndarray:
        """The sorted anomaly scores of held-out examples. A model may have kept none."""
        if isinstance(self.model, AnomalyDetector):
            return self.model.usual_scores
        novelty = fitted_novelty(self.model)
        return novelty.held_out_scores.values if novelty else np.zeros(0)

    def check(self, examples: ExampleSet) -> None:
        """Refuse input at another scale than training's, unless the model is to find that."""
        if self.scheme.mode != "normal":
            self.modality.check(examples)

    def cached_logits(self, examples: ExampleSet) -> tuple[Tensor, Tensor]:
        """Return the logits and the subsampled features. A probe's go through the cache."""
        model = self.model
        evaluator = self.evaluator
        if self.config.head != "ridge":
            return logits_and_features(self.modality, model, evaluator, examples)
        cache = FrozenFeatures(self.modality.frozen_encoder(model.encoder), examples)
        cache.fill(evaluator)
        logits = []
        features = []
        for rows in map(cache.stacked, chunks(len(examples), SCORED_BATCH_SIZE)):
            logits.append(model(scores=model.head(rows.to(evaluator.device))).cpu())
            features.append(subsampled(rows).clone())
        return torch.cat(logits), torch.cat(features)

    def answers_of(self, examples: ExampleSet) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities or numbers of examples that are read, and their novelty."""
        return predict_with_novelty(
            self.modality, self.scheme, self.model, self.evaluator, examples
        )

    def reader_options(self, reading: Reading, **named: Any) -> ReaderOptions:
        """Return how to read new data: as training did, but for what is `named`."""
        return reader_options_for_new_data(self.config, self.scheme, reading, named)

    def outputs_for(self, inputs: Any, force: bool = True) -> np.ndarray:
        """Return the probabilities or numbers of a program's inputs."""
        return self._answers_for(inputs, force)[0]

    def _answers_for(self, inputs: Any, force: bool) -> tuple[np.ndarray, np.ndarray]:
        parts = [(np.zeros((0, len(self.classes))), np.zeros(0))]
        options = replace(self.reader_options(Reading()), keeps_order=True)
        with silently():
            for examples in filter(None, self.modality.read_inputs(inputs, options)):
                if not force:
                    self.check(examples)
                parts.append(self.answers_of(examples))
        outputs, novelty = zip(*parts, strict=True)
        return np.concatenate(outputs), np.concatenate(novelty)


# A classifier as one graph, from pixels, a wave or a series to probabilities or numbers.

METRICS = ("accuracy", "brier", "mean_average_precision", "mae", "rmse", "r2")
NORMAL_METRICS = ("auroc", "detection_rate", "false_alarm_rate")


class WholeClassifier(nn.Module):
    """The exported graph: from the raw input to probabilities and any novelty."""

    def __init__(self, front: nn.Module, model: nn.Module, scheme: LabelScheme) -> None:
        super().__init__()
        self.front = front
        self.model = model
        self.scheme = scheme
        self.novelty = fitted_novelty(model)

    def forward(self, values: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if not self.novelty:
            return self.scheme.probabilities(self.model(self.front(values)))
        with head_inputs(self.model) as features:
            logits = self.model(self.front(values))
        return self.scheme.probabilities(logits), self.novelty(features[0])


def portable(saved: Exported[InputSettings], reading: Reading) -> Portable:
    """Describe a trained classifier for `lockstep export`."""
    predictor = ClassifierPredictor(saved)
    modality = predictor.modality
    scheme = predictor.scheme
    model = predictor.model
    inputs = modality.graph_input(model, predictor.reader_options(reading))
    about = {
        "classes": predictor.classes,
        "labels": scheme.mode,
        "favour": scheme.favour or [1] * len(scheme.classes),
        "window": predictor.config.window,
        "stride": predictor.config.stride,
        **inputs.about,
    }
    is_normal = scheme.mode == "normal"

    def expected(sample: Tensor) -> np.ndarray:
        assert inputs.as_inputs
        answer = predictor.anomaly_score if is_normal else predictor.outputs_for
        return answer(inputs.as_inputs(sample))

    def score(script: ModuleType, data: str) -> dict[str, float]:
        keeping_files = replace(reading, is_inspected=True)
        parts = modality.read(data, predictor.reader_options(keeping_files))
        examples = scheme.usable(choose_split(parts, "test", data), f"the examples of {data}")
        outputs = np.concatenate(
            [script.all_outputs(inputs.of_example(example))[0] for example in examples]
        )
        scored = score_anomalies if is_normal else score_predictions
        metrics = scored(modality, scheme, examples, outputs.astype(float)).metrics
        return {
            name: metrics[name]
            for name in (NORMAL_METRICS if is_normal else METRICS)
            if name in metrics
        }

    if is_normal:
        graph = Graph(
            name="model",
            module=nn.Sequential(inputs.front, model),
            free_axes={inputs.name: inputs.free_axes},
            output="anomaly_score",
            samples=inputs.samples,
            expected=expected if inputs.as_inputs else None,
            is_traced=inputs.has_many_operations,
        )
        script = printing_script(inputs.reader, "describe_anomaly")
        precise = [*inputs.precise, *model.prototypes.buffers()]
        return Portable([graph], script, about | {"profile": None}, score, precise)

    module = WholeClassifier(inputs.front, model, scheme)
    has_probe = isinstance(model, Blend)
    is_traced = has_probe and inputs.has_many_operations
    precise = list(inputs.precise)
    if has_probe and not is_traced:
        precise.append(model.head.weight)
    if module.novelty:
        precise += [module.novelty.axes, module.novelty.centres]
    graph = Graph(
        name="model",
        module=module,
        free_axes={inputs.name: inputs.free_axes},
        output="values" if scheme.mode == "regression" else "probabilities",
        samples=inputs.samples,
        expected=expected if inputs.as_inputs else None,
        is_traced=is_traced,
        further_outputs=["novelty"] if module.novelty else [],
    )
    script = printing_script(inputs.reader, "describe_classes")
    return Portable([graph], script, about, score, precise)
