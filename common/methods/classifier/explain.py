"""The command `explain`: occlusion saliency for each prediction."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from torch.nn import functional as F
from typer import Option

from common.core.console import notice, quietly
from common.core.devices import on_device
from common.core.outputs import Outputs
from common.core.progress import progress
from common.data.examples import Example, ExampleSet
from common.data.reading import Reading
from common.embedding.commands import Stride, WindowSize
from common.encoding.occlusion import Explanation, Grid, Hide, Occlusion
from common.methods.classifier.evaluation import predict_logits
from common.methods.classifier.inference import ClassifierPredictor
from common.methods.classifier.options import (
    DataPaths,
    Force,
    IdColumn,
    InputKey,
    TimeColumn,
    read_in_order,
)
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported


def explain(
    saved: Exported[InputSettings],
    reading: Reading,
    outputs: Outputs,
    data: DataPaths,
    output: Annotated[Path, Option(help="A folder for the pictures and importance.csv.")],
    input_key: InputKey = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
    force: Force = False,
) -> None:
    """Show what decided each prediction: a region, a time and band, or a channel and moment."""
    output = outputs.folder(output, names=["importance.csv"], data=data)
    predictor = ClassifierPredictor(saved)
    reading = replace(reading, is_inspected=True)  # an image keeps its file, which has its size
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    options = predictor.reader_options(reading, input_key=input_key, **cutting)
    examples = read_in_order(predictor.modality, data, replace(options, keeps_recordings=True))
    if not force:
        predictor.check(examples)
    pictures = []
    for number, example in enumerate(examples, start=1):
        stem = re.sub(r"\W+", "-", example.title)[-60:].strip("-")
        pictures.append(f"{number:0{len(str(len(examples)))}}-{stem}.png")
        outputs.claim(output / pictures[-1], example.title)
    rows: list[tuple[object, ...]] = []
    with progress("Explaining", len(examples), transient=True) as show:
        for number, (example, picture) in enumerate(zip(examples, pictures, strict=True), start=1):
            explanation = explanation_of(predictor, example)
            outputs.write(output / picture, explanation.render())
            label = explanation.answer.label
            rows += [(example.name, label, *cell, picture) for cell in explanation.cells()]
            show(number, "")
    places = predictor.modality.place_columns
    outputs.write_csv(
        output / "importance.csv", ("name", "label", *places, "importance", "picture"), rows
    )
    notice(f"Wrote {len(examples):,} pictures and importance.csv to {output}.")


def _outputs_of(predictor: ClassifierPredictor, examples: Sequence[np.ndarray]) -> torch.Tensor:
    example_set = ExampleSet(Example("", {}, "", [values], 0) for values in examples)
    with quietly():
        return predict_logits(predictor.modality, predictor.model, predictor.evaluator, example_set)


class ClassOcclusion(Occlusion):
    """Measures occlusion by the predicted class, or by the predicted numbers."""

    def __init__(self, predictor: ClassifierPredictor, example: Example) -> None:
        self.predictor = predictor
        self.values = example.values
        scheme = predictor.scheme
        self.model = predictor.model
        self.logits = _outputs_of(predictor, [self.values])
        outputs = scheme.probabilities(self.logits).numpy()[0]
        self.column = int(scheme.favoured(outputs).argmax())
        self.label = scheme.classes[self.column]
        self.title = f"{self.label} ({outputs[self.column]:.2f})"
        if scheme.mode == "regression":
            self.label = self.title = scheme.named(outputs)

    def falls(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Return how far the class's log-odds fall for each, or how far the numbers move."""
        changes = self.logits - (logits := _outputs_of(self.predictor, examples))
        scheme = self.predictor.scheme
        if scheme.mode == "regression":
            return changes.abs().mean(1).numpy()
        if not scheme.is_exclusive:
            return changes[:, self.column].numpy()
        others = [c for c in range(logits.shape[1]) if c != self.column]
        rise = logits[:, others].logsumexp(1) - self.logits[:, others].logsumexp(1)
        return (changes[:, self.column] + rise).numpy()


class AnomalyOcclusion(Occlusion):
    """Measures occlusion by the anomaly score. A picture's patches have scores of their own."""

    def __init__(self, predictor: ClassifierPredictor, example: Example) -> None:
        self.predictor = predictor
        self.example = example
        self.values = example.values
        self.model = predictor.model
        self.score = float(_outputs_of(predictor, [self.values]))
        self.label = "unknown" if self.score > 0 else "normal"
        self.title = f"{self.label} (anomaly score {self.score:.1f})"
        if patches := predictor.model.layout.patches:
            height, width = predictor.model.encoder.framing.shape[:2]
            rows = round(math.sqrt(patches * height / width))
            self.cells = rows, patches // rows

    def falls(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Return how far the anomaly score falls for each."""
        return self.score - _outputs_of(self.predictor, examples).numpy()

    def importance(self, grid: Grid, block: tuple[int, int], hide: Hide) -> np.ndarray:
        """Of a picture, take how much further each patch is from a prototype than most are."""
        if not self.cells:
            return super().importance(grid, block, hide)
        predictor = self.predictor
        model = predictor.model
        batch = predictor.modality.batch(ExampleSet([self.example]), None)
        with torch.no_grad():
            features = model.features(**on_device(batch, predictor.evaluator.device))
            distances = model.prototypes.patch_distances(features)[0].cpu()
        excess = (distances - distances.median()).clamp(min=0).square()
        excess = excess[: math.prod(self.cells)].view(1, 1, *self.cells)
        seen = model.encoder.framing.shape[:2]
        top, left = (np.array(self.values.shape[:2]) - seen) // 2
        by_pixel = F.interpolate(excess, seen)[
            ...,
            grid.down[0] - top : grid.down[-1] - top,
            grid.across[0] - left : grid.across[-1] - left,
        ]
        return F.adaptive_avg_pool2d(by_pixel, grid.shape)[0, 0].double().numpy()


def explanation_of(predictor: ClassifierPredictor, example: Example) -> Explanation:
    """Return which parts of an example its prediction depends on."""
    occlusion = AnomalyOcclusion if predictor.scheme.mode == "normal" else ClassOcclusion
    return predictor.modality.explain(example, partial(occlusion, predictor, example))
