"""A classifier's predictions, its metrics, and the pictures and tables that explain them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import TensorDict, batches_by_size
from common.core.console import quietly
from common.core.devices import batch_factor
from common.core.errors import first_few
from common.core.evaluation import Evaluator, Report
from common.core.samples import Sample, Table, new_figure, to_png
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.encoding.modality import Modality
from common.methods.classifier import headlines
from common.methods.classifier import metrics as scoring
from common.methods.classifier.anomaly import AnomalyDetector
from common.methods.classifier.anomaly_metrics import score_anomalies
from common.methods.classifier.charts import PredictedAgainstTrue, regression_metrics
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.metrics import is_too_large, score_groups, score_in_parts
from common.methods.classifier.mistakes import MISTAKES_LISTED, table_of_mistakes
from common.methods.classifier.model import Blend
from common.methods.classifier.novelty import fitted_novelty, head_inputs

VALUE_BATCH_SIZE = 1 << 19
EXAMPLE_BATCH_SIZE = 64
MISTAKES_SHOWN = 8
MAX_CLASSES_NAMED = 40
MAX_CLASSES_DRAWN = 1000
CORRECTED = ("accuracy", "macro_f1", "brier", "mae", "rmse", "r2")
MIN_TO_MISS = 5
LOW_RECALL = 0.2


def predict_probabilities(
    modality: Modality,
    scheme: LabelScheme,
    model: nn.Module,
    evaluator: Evaluator,
    examples: ExampleSet,
) -> np.ndarray:
    """Return (examples, classes) probabilities, or for regression the numbers."""
    return _finite(
        scheme, predict_logits(modality, model, evaluator, examples), evaluator, examples
    )


def predict_with_novelty(
    modality: Modality,
    scheme: LabelScheme,
    model: nn.Module,
    evaluator: Evaluator,
    examples: ExampleSet,
) -> tuple[np.ndarray, np.ndarray]:
    """Return those, and each example's novelty, which is NaN where the model cannot tell it."""
    if isinstance(model, AnomalyDetector):
        scores = predict_logits(modality, model, evaluator, examples).numpy()
        evaluator.check_finite(scores, [example.title for example in examples])
        return np.zeros((len(examples), 0)), scores
    if not (novelty := fitted_novelty(model)):
        predicted = predict_probabilities(modality, scheme, model, evaluator, examples)
        return predicted, np.full(len(examples), np.nan)

    def both(batch: TensorDict, _: list[int]) -> Tensor:
        with head_inputs(model) as features:
            logits = model(**batch)
        return torch.cat([logits, novelty(features[0])[:, None]], dim=1)

    outputs = _outputs(modality, evaluator, examples, both)
    return _finite(scheme, outputs[:, :-1], evaluator, examples), outputs[:, -1].numpy()


def predict_logits(
    modality: Modality, model: nn.Module, evaluator: Evaluator, examples: ExampleSet
) -> Tensor:
    """Return the logits of all examples, in their order."""
    return _outputs(modality, evaluator, examples, lambda batch, _: model(**batch))


def logits_and_features(
    modality: Modality, model: Any, evaluator: Evaluator, examples: ExampleSet
) -> tuple[Tensor, Tensor]:
    """Return the logits, and the subsampled features that the model gives its head."""

    def both(batch: TensorDict, _: list[int]) -> Tensor:
        with head_inputs(model) as features:
            logits = model(**batch)
        return torch.cat([logits, features[0]], dim=1)

    outputs = _outputs(modality, evaluator, examples, both)
    classes = len(model.head.weight)
    return outputs[:, :classes], outputs[:, classes:]


def _outputs(
    modality: Modality,
    evaluator: Evaluator,
    examples: ExampleSet,
    compute: Callable[[TensorDict, list[int]], Tensor],
) -> Tensor:
    """Call `compute` with batches of like length and their rows, and join its results in order."""
    sizes = [example.size for example in examples]
    factor = batch_factor(evaluator.device)
    batches = batches_by_size(sizes, factor * EXAMPLE_BATCH_SIZE, factor * VALUE_BATCH_SIZE)

    def predict(batch: TensorDict, rows: Sequence[int]) -> np.ndarray:
        return compute(batch, list(rows)).cpu().double().numpy()

    load = partial(modality.plain_batch, examples)
    by_size = np.concatenate(evaluator.map_loaded(predict, load, batches))
    return torch.from_numpy(by_size[np.argsort(np.concatenate(batches))])


def _finite(
    scheme: LabelScheme, logits: Tensor, evaluator: Evaluator, examples: ExampleSet
) -> np.ndarray:
    probabilities = scheme.probabilities(logits).numpy()
    evaluator.check_finite(probabilities, [example.title for example in examples])
    return probabilities


class BlendEvaluation:
    """Evaluates a blend. Its head never changes, so each split's scores are computed once."""

    def __init__(self, modality: Modality, scheme: LabelScheme) -> None:
        self.modality = modality
        self.scheme = scheme
        self._scores: dict[int, Tensor] = {}
        self._places: dict[int, list[int]] = {}

    def leave_out(self, examples: ExampleSet, places: list[int]) -> None:
        """Score the first of these examples by the head's held-out scores, at these `places`."""
        self._places[id(examples)] = places

    def _head_scores(self, model: Blend, evaluator: Evaluator, examples: ExampleSet) -> Tensor:
        if not examples:
            return model.held_out[:0]
        if self.modality.caches_features:
            features = FrozenFeatures(self.modality.frozen_encoder(model.encoder), examples)
            features.fill(evaluator)
            return model.head(features.stacked().to(evaluator.device))
        scores = _outputs(
            self.modality, evaluator, examples, lambda batch, _: model.head(model.features(**batch))
        )
        return scores.to(model.held_out)

    def __call__(self, model: Blend, evaluator: Evaluator, examples: ExampleSet) -> Report:
        outputs = partial(_outputs, self.modality, evaluator, examples)
        if id(examples) not in self._scores:
            places = self._places.get(id(examples), [])
            others = self._head_scores(model, evaluator, ExampleSet(examples[len(places) :]))
            self._scores[id(examples)] = torch.cat([model.held_out[places], others])
        scores = self._scores[id(examples)]
        if model.network:
            logits = outputs(lambda batch, rows: model(**batch, scores=scores[rows]))
        else:
            logits = model(scores=scores).cpu().double()
        predicted = _finite(self.scheme, logits, evaluator, examples)
        return score_predictions(self.modality, self.scheme, examples, predicted)


def evaluate_classifier(
    modality: Modality,
    scheme: LabelScheme,
    model: nn.Module,
    evaluator: Evaluator,
    examples: ExampleSet,
    in_detail: bool = False,
) -> Report:
    """Return metrics and samples. A label that training never saw counts as a mistake.

    `in_detail` adds each group's figure, and how far the confidence can be trusted.
    """
    if isinstance(model, AnomalyDetector):
        scores = predict_with_novelty(modality, scheme, model, evaluator, examples)[1]
        return score_anomalies(modality, scheme, examples, scores)
    predict = partial(predict_probabilities, modality, scheme, model, evaluator)
    if is_too_large(scheme, examples):
        with quietly():
            return score_in_parts(
                scheme, as_first_written(scheme, examples), lambda run: predict(examples.take(run))
            )
    predicted = predict(examples)
    report = score_predictions(modality, scheme, examples, predicted)
    if not in_detail:
        return report
    examples = as_first_written(scheme, examples)
    report |= score_groups(scheme, examples, predicted)
    if scheme.mode == "regression":
        return report
    confidence = np.array([scheme.answer(row, math.nan)["confidence"] for row in predicted])
    is_right = scoring.are_right(scheme, examples, predicted)
    return report | headlines.confidence_thresholds(confidence, is_right)


def score_predictions(
    modality: Modality, scheme: LabelScheme, examples: ExampleSet, predicted: np.ndarray
) -> Report:
    """Score against the labels as first written, and beside that against any corrected ones.

    A model agrees with the corrections that `audit` has suggested, so those would flatter it.
    """
    score = _score_numbers if scheme.mode == "regression" else _score_classes
    predicted = np.nan_to_num(predicted)
    report = score(modality, scheme, as_first_written(scheme, examples), predicted)
    kept = [row for row, example in enumerate(examples) if not example.is_withheld]
    if not kept or not any(example.first_label or example.is_withheld for example in examples):
        return report
    corrected = score(modality, scheme, examples.take(kept), predicted[kept]).metrics
    metrics = {f"corrected_{name}": corrected[name] for name in CORRECTED if name in corrected}
    remark = (
        "Some labels follow `audit`'s own suggestions, which would flatter the model. So the "
        "figures are against the labels as first written, and those named corrected_ are not."
    )
    return report | Report(metrics, remarks=[remark])


def as_first_written(scheme: LabelScheme, examples: ExampleSet) -> ExampleSet:
    """Undo the corrections that follow a suggestion of `audit`."""
    if not any(example.first_label for example in examples):
        return examples
    return scheme.spelled(ExampleSet(replace(i, label=i.first_label or i.label) for i in examples))


def _score_numbers(
    modality: Modality, scheme: LabelScheme, examples: ExampleSet, predicted: np.ndarray
) -> Report:
    truth = scheme.truth(examples)
    errors = np.square((truth - predicted) / truth.std(axis=0).clip(min=1e-12)).sum(1)
    worst = np.argsort(-errors, kind="stable")[:MISTAKES_LISTED]
    rows = [(examples[i].title, scheme.named(truth[i]), scheme.named(predicted[i])) for i in worst]
    titles = [
        f"{rank}. {value}, taken for {guess} ({name})"
        for rank, (name, value, guess) in enumerate(rows[:MISTAKES_SHOWN], start=1)
    ]
    samples: dict[str, Sample] = {
        "predicted_against_true": PredictedAgainstTrue(scheme.classes, truth, predicted),
        **table_of_mistakes(
            modality, examples.take(worst.tolist()), ("name", "value", "predicted"), rows
        ),
        "worst": modality.show(examples.take(worst[:MISTAKES_SHOWN].tolist()), titles),
    }
    metrics = regression_metrics(scheme.classes, truth, predicted)
    return Report(metrics, samples, headline=headlines.of_numbers(examples, truth, predicted))


def _score_classes(
    modality: Modality, scheme: LabelScheme, examples: ExampleSet, probabilities: np.ndarray
) -> Report:
    unseen = scheme.unseen(examples)
    independent = scheme.mode == "multi"
    names = [*scheme.classes, *unseen]
    truth = scheme.truth(examples, unseen)
    probabilities = np.pad(np.nan_to_num(probabilities), ((0, 0), (0, len(unseen))))
    written = truth
    predicted = probabilities
    if (known := scheme.known(examples)) is not None:  # NaN keeps a cell out of every metric
        known = np.pad(known, ((0, 0), (0, len(unseen))), constant_values=True)
        truth, probabilities = (
            np.where(known, values, np.nan) for values in (truth, probabilities)
        )
    score = scoring.independent_metrics if independent else scoring.exclusive_metrics
    favoured = scheme.favoured(probabilities)
    metrics = score(truth, probabilities, len(scheme.classes), favoured)
    is_true, is_predicted = (scoring.decisions(values, independent) for values in (truth, favoured))
    lists_classes = all(
        weight in (0, 1) for example in examples for weight in example.label.values()
    )
    if independent or (lists_classes and (truth > 0).sum(1).max() > 1):
        present = is_true if independent else truth > 0
        metrics["mean_average_precision"] = scoring.mean_average_precision(present, probabilities)
    if unseen:
        metrics["unseen_labels"] = int(truth[:, len(scheme.classes) :].any(1).sum())

    samples: dict[str, Sample] = {
        "classes": Table(
            scoring.PER_CLASS, list(scoring.per_class(names, is_true, is_predicted, probabilities))
        ),
    }
    if len(names) <= MAX_CLASSES_DRAWN:
        samples["confusion"] = Confusion(names, _confusion(is_true, is_predicted))
    errors = np.nansum(np.square(truth - probabilities), axis=1)
    wrong = [i for i in np.argsort(-errors, kind="stable") if (is_true[i] != is_predicted[i]).any()]
    rows = [
        (
            examples[i].title,
            scheme.named(written[i], unseen),
            scheme.named(scheme.favoured(predicted[i])),
            errors[i],
        )
        for i in wrong[:MISTAKES_LISTED]
    ]
    header = "name", "label", "predicted", "squared_error"
    samples |= table_of_mistakes(modality, examples.take(wrong[:MISTAKES_LISTED]), header, rows)
    if titles := [f"{label}, taken for {guess or 'none'} ({n})" for n, label, guess, _ in rows]:
        titles = [f"{rank}. {title}" for rank, title in enumerate(titles[:MISTAKES_SHOWN], start=1)]
        samples["worst"] = modality.show(examples.take(wrong[:MISTAKES_SHOWN]), titles)
    if independent:
        headline = headlines.of_several_labels(examples, is_true, is_predicted)
    else:
        headline = headlines.of_classes(examples, names, is_true.argmax(1), is_predicted.argmax(1))
    remarks = _classes_missed(scheme.classes, is_true, is_predicted)
    return Report(metrics, samples, remarks, headline)


def _classes_missed(names: Sequence[str], has: np.ndarray, says: np.ndarray) -> list[str]:
    """Name the classes that are nearly never found, which a high accuracy would hide."""
    counts = has.sum(0)
    found = (has & says).sum(0)
    missed = [
        f"{name} ({hits} of {count})"
        for name, hits, count in zip(names, found, counts, strict=False)
        if count >= MIN_TO_MISS and hits <= LOW_RECALL * count
    ]
    return [f"The model nearly never finds {first_few(missed, 8)}."] if missed else []


def _confusion(is_true: np.ndarray, is_predicted: np.ndarray) -> np.ndarray:
    """Count hits on the diagonal, and off it a class missed while another was predicted."""
    missed = (is_true & ~is_predicted).astype(float)
    invented = (is_predicted & ~is_true).astype(float)
    return (missed.T @ invented).astype(int) + np.diag((is_true & is_predicted).sum(0))


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix."""

    names: Sequence[str]
    counts: np.ndarray
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        count = len(self.names)
        side = min(12, 3 + 0.35 * count)
        figure = new_figure(side, side)
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        shares = self.counts / self.counts.sum(1, keepdims=True).clip(min=1)
        axes.imshow(shares, "Blues", clim=(0, 1))
        if count <= MAX_CLASSES_NAMED:
            names = [name[:30] for name in self.names]
            axes.set_xticks(range(count), names, rotation=45, ha="right", parse_math=False)
            axes.set_yticks(range(count), names, parse_math=False)
            for row, column in zip(*self.counts.nonzero(), strict=True):
                colour = "white" if shares[row, column] > 0.5 else "black"
                number = str(self.counts[row, column])
                axes.text(column, row, number, color=colour, ha="center", va="center", size=8)
        return to_png(figure)
