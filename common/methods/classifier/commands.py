"""The classifier's commands, and of those `predict` and `evaluate`."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from common.core.console import notice
from common.core.evaluation import Evaluator, Report, print_metrics
from common.core.outputs import Outputs
from common.core.samples import write_samples
from common.data.cells import column_key
from common.data.examples import ExampleSet
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split
from common.embedding.commands import Stride, WindowSize, embed_command
from common.methods.classifier import mistakes
from common.methods.classifier.audit import audit
from common.methods.classifier.detect import detect
from common.methods.classifier.drift import drift_warning
from common.methods.classifier.embedding import embedder
from common.methods.classifier.evaluation import evaluate_classifier
from common.methods.classifier.events import event_metrics
from common.methods.classifier.explain import explain
from common.methods.classifier.inference import CANNOT_TELL_UNKNOWN, ClassifierPredictor
from common.methods.classifier.metrics import runs_of
from common.methods.classifier.options import (
    DataPath,
    DataPaths,
    Force,
    IdColumn,
    InputKey,
    LabelKey,
    TimeColumn,
    read_in_order,
)
from common.methods.classifier.result_tables import prediction_header, prediction_row
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.suggest import suggest_command
from common.models.exported import Exported
from common.models.trained_on import not_trained_on

SAMPLE_FILES = (
    "classes.csv", "groups.csv", "mistakes.csv", "confusion.png", "predicted_against_true.png",
    "scores.png", "worst.png", *mistakes.FILES,
)  # fmt: skip


def predict(
    saved: Exported[InputSettings],
    reading: Reading,
    outputs: Outputs,
    evaluator: Evaluator,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .csv file.")],
    input_key: InputKey = None,
    label_key: LabelKey = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
    force: Force = False,
) -> None:
    """Write each example's label and probabilities, or its numbers, and how unusual it is."""
    output = outputs.file(output, ".csv")
    predictor = ClassifierPredictor(saved)
    predictor.evaluator = evaluator
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    options = predictor.reader_options(reading, input_key=input_key, label_key=label_key, **cutting)
    scheme = predictor.scheme
    examples = read_in_order(predictor.modality, data, options)
    if not force:
        predictor.check(examples)
    scheme.report_unseen(scheme.spelled(examples), "the examples")
    if not predictor.tells_unknown:
        notice(f"unknown and anomaly_score are empty, since the model {CANNOT_TELL_UNKNOWN}")
    has_windows = any(example.window for example in examples)
    scores: list[float] = []
    rows = _predictions(predictor, examples, has_windows, scores)
    if not evaluator.is_main:
        deque(rows, maxlen=0)  # which computes this process's share
        return
    outputs.write_csv(output, prediction_header(scheme, has_windows), rows)
    notice(f"Wrote {len(examples):,} predictions to {output}.")
    if warning := drift_warning(np.array(scores), predictor.usual_scores):
        notice(warning)


def _predictions(
    predictor: ClassifierPredictor, examples: ExampleSet, has_windows: bool, scores: list[float]
) -> Iterator[list[object]]:
    """Yield each example's row, and add its anomaly score to `scores`."""
    scheme = predictor.scheme
    for run in runs_of(scheme, examples):
        some = examples.take(run)
        for example, row, novelty in zip(some, *predictor.answers_of(some), strict=True):
            scores.append(novelty)
            yield prediction_row(example, scheme.answer(row, novelty), has_windows)


def evaluate(
    saved: Exported[InputSettings],
    reading: Reading,
    outputs: Outputs,
    data: DataPath,
    input_key: InputKey = None,
    label_key: LabelKey = None,
    samples: Annotated[
        Path | None, Option(help="A folder for the per-class table, confusion matrix and mistakes.")
    ] = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
    force: Force = False,
) -> None:
    """Print accuracy and the other metrics as JSON."""
    samples = samples and outputs.folder(samples, "--samples", SAMPLE_FILES, [data])
    predictor = ClassifierPredictor(saved)
    modality = predictor.modality
    scheme = predictor.scheme
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    named = filter(None, [column_key(saved.config.group_column or "")])
    reading = replace(reading, usual_groups=(*named, *saved.config.usual_groups))
    options = predictor.reader_options(reading, input_key=input_key, label_key=label_key, **cutting)
    found = choose_split(modality.read(data, options), "test", data)
    examples = scheme.usable(found, f"the examples of {data}")
    reading.refuse_unused_options()
    new = examples.take(not_trained_on(saved, [example.digest for example in examples]))
    if not force:
        predictor.check(new)
    report = evaluate_classifier(
        modality, scheme, predictor.model, predictor.evaluator, new, in_detail=True
    )
    if examples[0].window and scheme.mode not in ("regression", "normal"):
        counts, scored = (Counter(example.name for example in part) for part in (examples, new))
        names = {name for name in counts if counts[name] == scored[name]}  # with no window learned
        report |= Report(event_metrics(predictor, data, options, names))
    if samples:
        write_samples(samples, report.samples, outputs.write)
    print_metrics(report)


def make_commands(settings: type[InputSettings]) -> tuple[Callable[..., None], ...]:
    """Return the commands of a script with these settings."""
    return (
        predict,
        evaluate,
        audit,
        suggest_command(settings),
        detect,
        explain,
        embed_command(embedder),
    )
