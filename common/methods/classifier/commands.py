"""The classifier's commands, and of those `predict` and `evaluate`."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from common.core.console import notice
from common.core.evaluation import Report, print_metrics
from common.core.outputs import Outputs
from common.core.samples import write_samples
from common.data.cells import column_key
from common.data.examples import Labelled
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split
from common.methods.classifier.audit import audit
from common.methods.classifier.detect import detect
from common.methods.classifier.evaluation import evaluate_classifier
from common.methods.classifier.events import event_metrics
from common.methods.classifier.explain import explain
from common.methods.classifier.inference import CANNOT_TELL_UNKNOWN, ClassifierPredictor
from common.methods.classifier.metrics import runs_of
from common.methods.classifier.novelty import fitted_novelty
from common.methods.classifier.options import (
    DataPath,
    DataPaths,
    Force,
    IdColumn,
    InputKey,
    LabelKey,
    Stride,
    TimeColumn,
    WindowSize,
    read_in_order,
)
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.suggest import suggest_command
from common.models.exported import Exported
from common.models.trained_on import not_trained_on

SAMPLE_FILES = (
    "classes.csv", "groups.csv", "mistakes.csv", "confusion.png", "predicted_against_true.png",
    "worst.png",
)  # fmt: skip


def predict(
    saved: Exported[InputSettings],
    reading: Reading,
    outputs: Outputs,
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
    """Write each example's label and probabilities, or its numbers, and whether it is unknown."""
    output = outputs.file(output, ".csv")
    predictor = ClassifierPredictor(saved)
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    hints = predictor.hints(reading, input_key=input_key, label_key=label_key, **cutting)
    scheme, items = predictor.scheme, read_in_order(predictor.modality, data, hints)
    if not force:
        predictor.modality.check(items)
    scheme.report_unseen(scheme.spelled(items), "the examples")
    if not fitted_novelty(predictor.model):
        notice(f"The column unknown is empty, since the model {CANNOT_TELL_UNKNOWN}")
    has_windows = any(item.window for item in items)
    header = ["name", "start", "end"] if has_windows else ["name"]
    if scheme.mode == "regression":
        header += scheme.classes
    else:
        header += ["label", *(f"p_{name}" for name in scheme.classes), "confidence"]
    outputs.write_csv(output, [*header, "unknown"], _predictions(predictor, items, has_windows))
    notice(f"Wrote {len(items):,} predictions to {output}.")


def _predictions(
    predictor: ClassifierPredictor, items: Labelled, has_windows: bool
) -> Iterator[list[object]]:
    scheme = predictor.scheme
    for run in runs_of(scheme, items):
        some = items.take(run)
        for item, row, novelty in zip(some, *predictor.answers_of(some), strict=True):
            cells: list[object] = [item.name]
            if has_windows:
                cells += [item.window.start, item.window.end] if item.window else ["", ""]
            answer = scheme.answer(row, novelty)
            if scheme.mode == "regression":
                cells += [*row]
            else:
                cells += [answer["label"], *row, answer["confidence"]]
            yield [*cells, "" if answer["unknown"] is None else answer["unknown"]]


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
    modality, scheme = predictor.modality, predictor.scheme
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    named = filter(None, [column_key(saved.config.group_column or "")])
    reading.usual_groups = (*named, *saved.config.usual_groups)
    hints = predictor.hints(reading, input_key=input_key, label_key=label_key, **cutting)
    found = choose_split(modality.read(data, hints), "test", data)
    items = scheme.usable(found, f"the examples of {data}")
    reading.refuse_unused_options()
    new = items.take(not_trained_on(saved, [item.digest for item in items]))
    if not force:
        predictor.modality.check(new)
    report = evaluate_classifier(
        modality, scheme, predictor.model, predictor.evaluator, new, by_group=True
    )
    if items[0].window and scheme.mode != "regression":
        counts, scored = (Counter(item.name for item in own) for own in (items, new))
        names = {name for name in counts if counts[name] == scored[name]}  # with no window learned
        report |= Report(event_metrics(predictor, data, hints, names))
    if samples:
        write_samples(samples, report.samples, outputs.write)
    print_metrics(report)


def make_commands(settings: type[InputSettings]) -> tuple[Callable[..., None], ...]:
    """Return the commands of a script with these settings."""
    return predict, evaluate, audit, suggest_command(settings), detect, explain
