"""The classifier's commands: `predict` and `evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from common.core.console import notice
from common.core.csv_output import write_csv
from common.core.evaluation import print_metrics
from common.core.samples import write_samples
from common.core.storage import expand_home
from common.data.files.listing import check_result
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split, each_source
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.evaluation.many_classes import runs_of
from common.methods.classifier.evaluation.scoring import evaluate_classifier, prediction_table
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported
from common.models.trained_on import not_trained_on

DataPaths = Annotated[
    list[str], Option(help="Data of the kind that the run was trained on. It may be repeated.")
]
DataPath = Annotated[str, Option(help="Data of the kind that the run was trained on.")]
InputKey = Annotated[str | None, Option(help="The array or columns that hold the series.")]
LabelKey = Annotated[str | None, Option(help="The array or column of the labels.")]
IdColumn = Annotated[str | None, Option(help="The column that names a row's recording.")]
TimeColumn = Annotated[str | None, Option(help="The column that puts a recording's rows in order.")]
WindowSize = Annotated[
    float | None, Option(min=0, help="Cut recordings into so many rows, or sounds into seconds.")
]
Stride = Annotated[float | None, Option(min=0, help="From one window's start to the next.")]

Force = Annotated[bool, Option("--force", help="Take input that is unlike the training data too.")]


def predict(
    saved: Exported[InputSettings],
    reading: Reading,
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
    """Write each example's predicted label and the probability of every class, or its numbers."""
    sources = each_source(data)
    output = check_result(output, ".csv", [source for source, _ in sources], reading)
    predictor = ClassifierPredictor(saved)
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    hints = predictor.hints(reading, input_key=input_key, label_key=label_key, **cutting)
    scheme, items = predictor.scheme, Labelled()
    for source, prefix in sources:
        for part in predictor.modality.read(source, replace(hints, keeps_order=True)).values():
            items += [replace(item, name=prefix + item.name) for item in part]
    reading.refuse_unused_options()
    if not force:
        predictor.modality.check(items)
    scheme.report_unseen(scheme.spelled(items), "the examples")
    rows = (row for run in runs_of(scheme, items) for row in predictor.outputs_of(items.take(run)))
    write_csv(output, *prediction_table(scheme, items, rows))
    notice(f"Wrote {len(items):,} predictions to {output}.")


def evaluate(
    saved: Exported[InputSettings],
    reading: Reading,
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
    predictor = ClassifierPredictor(saved)
    modality, scheme = predictor.modality, predictor.scheme
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    hints = predictor.hints(reading, input_key=input_key, label_key=label_key, **cutting)
    found = choose_split(modality.read(data, hints), "test", data)
    items = scheme.usable(found, f"the examples of {data}")
    reading.refuse_unused_options()
    items = items.take(not_trained_on(saved.folder, [item.digest for item in items]))
    if not force:
        predictor.modality.check(items)
    report = evaluate_classifier(modality, scheme, predictor.model, predictor.evaluator, items)
    if samples:
        write_samples(expand_home(samples), report.samples)
    print_metrics(report)


COMMANDS = predict, evaluate
