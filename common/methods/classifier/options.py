"""How the settings and the commands' shared flags become the readers' options."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from common.audio.windows import check_windows
from common.data.examples import ExampleSet
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.sources.rows_by_split import each_source
from common.encoding.modality import Modality
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.normal_labels import FAULT_COLUMNS
from common.methods.classifier.settings import InputSettings

# The parts that the classifier's settings describe.


def make_reader_options(
    config: InputSettings, reading: Reading, classes: Sequence[str] = ()
) -> ReaderOptions:
    """Return the readers' options that the settings ask for."""
    return replace(
        config.series_options(reading),
        label_key=config.label_key or config.label_column,
        preferred_label_keys=FAULT_COLUMNS if config.labels == "normal" else (),
        needs_labels=config.labels != "normal",
        group_column=config.group_column,
        separators=config.label_separators,
        classes=classes,
        are_numbers=config.labels == "regression",
        are_several=config.labels == "multi",
        background=config.background,
    )


def reader_options_for_new_data(
    config: InputSettings, scheme: LabelScheme, reading: Reading, named: Mapping[str, Any]
) -> ReaderOptions:
    """Return a trained run's options, with any settings that a command has `named`."""
    named = {**named, "label_key": named.get("label_key") or reading.options.label_column}
    named = {name: value for name, value in named.items() if value is not None}
    if "window" in named:
        named.setdefault("stride", None)
    check_windows(named.get("window", config.window), named.get("stride"))
    keys = [value for value in named.values() if isinstance(value, str)]
    options = make_reader_options(config.model_copy(update=named), reading, scheme.classes)
    required = [*keys, *(part for key in keys for part in key.split(","))]
    return replace(
        options,
        required=required,
        is_trained=True,
        are_numbers=scheme.mode == "regression",
        are_several=scheme.mode == "multi",
    )


# The flags that the classifier's commands share, and the reading of new data by them.

DataPaths = Annotated[
    list[str], Option(help="Data of the kind that the run was trained on. It may be repeated.")
]
DataPath = Annotated[str, Option(help="Data of the kind that the run was trained on.")]
InputKey = Annotated[str | None, Option(help="The array or columns that hold the series.")]
LabelKey = Annotated[str | None, Option(help="The array or column of the labels.")]
IdColumn = Annotated[str | None, Option(help="The column that names a row's recording.")]
TimeColumn = Annotated[str | None, Option(help="The column that puts a recording's rows in order.")]

Force = Annotated[bool, Option("--force", help="Take input that is unlike the training data too.")]


def read_in_order(modality: Modality, data: Sequence[str], options: ReaderOptions) -> ExampleSet:
    """Read all examples, whatever their splits, under the names that `predict` writes."""
    examples = ExampleSet()
    for source, prefix in each_source(data):
        for part in modality.read(source, replace(options, keeps_order=True)).values():
            examples += [replace(example, name=prefix + example.name) for example in part]
    options.reading.refuse_unused_options()
    return examples
