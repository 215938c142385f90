"""A classifier as one graph, from pixels, a wave or a series to probabilities or numbers."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.audio.files import decode_audio
from common.audio.graph import SpectrogramLayer
from common.audio.inputs import sample_waves
from common.audio.windows import looping
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.evaluation.scoring import score_predictions
from common.methods.classifier.modalities.audio import AudioModality
from common.methods.classifier.modalities.images import ImageModality
from common.methods.classifier.modalities.series import SeriesModality
from common.methods.classifier.novelty import fitted_novelty, head_inputs
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.ridge.blend import Blend
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported
from common.models.portable import Graph, Portable, printing_script
from common.series.encoders import Standardiser
from common.series.io.files import SERIES
from common.vision.data.inputs import ImageInputs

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


class Looping(nn.Module):
    """What `--match-length` does to a short (batch, frames, mels) spectrogram."""

    def __init__(self, window: int, shortest: int) -> None:
        super().__init__()
        self.window, self.shortest = window, shortest

    def forward(self, mels: Tensor) -> Tensor:
        frames = mels.shape[1]
        edge, length = looping(frames, self.window, self.shortest, torch.sym_max)
        return mels.index_select(1, edge + torch.arange(length) % torch.full((), frames - 2 * edge))


class OwnScale(nn.Module):
    """What `--standardise series` does to (batch, time, channels)."""

    def forward(self, values: Tensor) -> Tensor:
        centred = values - values.mean(1, keepdim=True)
        std = centred.square().mean(1, keepdim=True).sqrt()
        return centred / torch.where(std > 0, std, 1.0)


def portable(saved: Exported[InputSettings], reading: Reading) -> Portable:
    predictor = ClassifierPredictor(saved)
    modality, scheme, model = predictor.modality, predictor.scheme, predictor.model
    about: dict[str, Any] = {"classes": predictor.classes, "labels": scheme.mode}
    about["favour"] = scheme.favour or [1] * len(scheme.classes)
    precise = [model.head.weight] if isinstance(model, Blend) else []
    about |= {"window": predictor.config.window, "stride": predictor.config.stride}
    front: nn.Module = nn.Identity()
    expected: Any = None
    if isinstance(modality, ImageModality):
        images = ImageInputs.of(modality.framing, predictor.assets)
        reader, axes, samples = "read_image", {"pixels": {0: "batch"}}, images.samples()
        about |= images.about
    elif isinstance(modality, AudioModality):
        front = layer = SpectrogramLayer(modality.encoder)
        reader, axes, samples = (
            "read_sound",
            {"waves": {0: "batch", 1: "samples"}},
            sample_waves(layer.rate),
        )
        rate = layer.rate * modality.slow_down
        about |= layer.about | {"sample_rate": rate}
        if "window_frames" in modality.assets:
            sizes = modality.assets["window_frames"], modality.assets["shortest_frames"]
            front = nn.Sequential(layer, Looping(*sizes))
        precise += [layer.basis, layer.filters]

        def expected(waves: Tensor) -> np.ndarray:
            return predictor.outputs_for([(wave, rate) for wave in waves])

    else:
        front = OwnScale() if predictor.config.standardise == "series" else front
        reader, axes, samples = (
            "read_series",
            {"series": {0: "batch", 1: "time"}},
            _sample_series(predictor),
        )
        assert isinstance(modality, SeriesModality)
        hints = replace(modality.informed(predictor.hints(reading)), keeps_order=True)
        about |= {
            "hints": hints.about,
            "options": {name: getattr(reading.options, name) for name in reading.inherited},
            "profile": predictor.assets.get("profile"),
            "suffixes": list(SERIES.suffixes),
        }
        precise = [buffer for name, buffer in model.named_buffers() if name.endswith("fourier")]
        offsets = np.array(predictor.assets.get("offsets") or 0.0)

        def expected(series: Tensor) -> np.ndarray:
            return predictor.outputs_for(series.double().numpy() + offsets)

    def graph_input(item: Item) -> np.ndarray:
        if isinstance(modality, ImageModality):
            return modality.framing.middle(item.values[None])
        if item.file:
            wave = decode_audio(item.file.content(), about["sample_rate"])
            if item.window:
                hop, frames = about["hop"], item.window.places
                wave = wave[
                    frames.start * hop : (frames.stop + 1 - about["extra_frames"]) * hop - 1
                ]
            return np.pad(wave, (0, max(0, about["fewest_samples"] - len(wave))))[None]
        return item.values[None]

    def score(script: ModuleType, data: str) -> dict[str, float]:
        reading.is_inspected = True  # so that the examples keep their files
        parts = modality.read(data, predictor.hints(reading))
        items: Labelled = scheme.usable(
            choose_split(parts, "test", data), f"the examples of {data}"
        )
        outputs = np.concatenate(
            [script.all_outputs(graph_input(item))[0] for item in items]
        ).astype(float)
        metrics = score_predictions(modality, scheme, items, outputs).metrics
        return {name: metrics[name] for name in METRICS if name in metrics}

    is_regression = scheme.mode == "regression"
    module, output = (
        WholeClassifier(front, model, scheme),
        "values" if is_regression else "probabilities",
    )
    is_traced = isinstance(model, Blend) and reader == "read_series"  # thousands of operations
    if module.novelty:
        precise += [module.novelty.axes, module.novelty.centres]
    further = ["novelty"] if module.novelty else []
    graph = Graph("model", module, axes, output, samples, expected, is_traced, further)
    describer = "describe_numbers" if is_regression else "describe_classes"
    return Portable([graph], printing_script(reader, describer), about, score, precise)


def _sample_series(predictor: ClassifierPredictor) -> list[list[Tensor]]:
    """Generate random walks at the training data's scale, of its length and of others."""
    scale = next(part for part in predictor.model.modules() if isinstance(part, Standardiser))
    channels, generator = predictor.assets["channels"], torch.Generator().manual_seed(0)
    length = max(8, predictor.assets.get("usual_length") or predictor.assets.get("length") or 100)
    samples = []
    for count, points in ((2, 2 * length + 1), (1, length), (3, length - 3)):
        walks = OwnScale()(torch.randn(count, points, channels, generator=generator).cumsum(1))
        samples.append([scale.mean[:channels] + scale.spread[:channels] * walks])
    return samples
