"""The flags that the classifier's commands share, and the reading of new data by them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from typer import Option

from common.data.examples import Labelled
from common.data.reader_options import Hints
from common.data.sources.rows_by_split import each_source
from common.encoding.modality import Modality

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


def read_in_order(modality: Modality, data: Sequence[str], hints: Hints) -> Labelled:
    """Read all examples, whatever their splits, under the names that `predict` writes."""
    items = Labelled()
    for source, prefix in each_source(data):
        for part in modality.read(source, replace(hints, keeps_order=True)).values():
            items += [replace(item, name=prefix + item.name) for item in part]
    hints.reading.refuse_unused_options()
    return items
