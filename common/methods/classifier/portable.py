"""A classifier as one graph, from pixels, a wave or a series to probabilities or numbers."""

from types import ModuleType

import numpy as np
from torch import Tensor, nn

from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.evaluation.scoring import score_predictions
from common.methods.classifier.model import Blend
from common.methods.classifier.novelty import fitted_novelty, head_inputs
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported
from common.models.portable import Graph, Portable, printing_script

METRICS = ("accuracy", "brier", "mean_average_precision", "mae", "rmse", "r2")


class WholeClassifier(nn.Module):
    def __init__(self, front: nn.Module, model: nn.Module, scheme: LabelScheme) -> None:
        super().__init__()
        self.front, self.model, self.scheme = front, model, scheme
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
    modality, scheme, model = predictor.modality, predictor.scheme, predictor.model
    inputs = modality.graph_input(model, predictor.hints(reading))
    about = {
        "classes": predictor.classes,
        "labels": scheme.mode,
        "favour": scheme.favour or [1] * len(scheme.classes),
        "window": predictor.config.window,
        "stride": predictor.config.stride,
        **inputs.about,
    }

    def expected(sample: Tensor) -> np.ndarray:
        assert inputs.as_inputs
        return predictor.outputs_for(inputs.as_inputs(sample))

    def score(script: ModuleType, data: str) -> dict[str, float]:
        reading.is_inspected = True  # so that the examples keep their files
        parts = modality.read(data, predictor.hints(reading))
        items = scheme.usable(choose_split(parts, "test", data), f"the examples of {data}")
        outputs = np.concatenate([script.all_outputs(inputs.of_example(item))[0] for item in items])
        metrics = score_predictions(modality, scheme, items, outputs.astype(float)).metrics
        return {name: metrics[name] for name in METRICS if name in metrics}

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
