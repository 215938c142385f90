"""Examples of any kind with their labels, as the classifier takes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.data.cache.decoded import Decode, Decoded
from common.data.decoding import decode_usable
from common.data.examples import Example, ExampleList
from common.data.files.listing import File
from common.data.rows import PATTERN_GROUP, Row
from common.data.sources.rows_by_split import columns_of
from common.data.tables.labels import Label
from common.series.io.hints import Hints
from common.series.io.traces import Window


@dataclass(frozen=True)
class Item(Example):
    """One example, with its label and its group."""

    name: str
    label: Label
    group: str
    _arrays: Decoded | Sequence[np.ndarray]
    _index: int
    file: File | None = None
    """Held only for `inspect`."""
    window: Window | None = None


class Labelled(ExampleList[Item]):
    noun = "examples"

    def _content(self) -> tuple[Any, ...]:
        return ([(item.digest, sorted(item.label.items())) for item in self],)


def row_labels(rows: Sequence[Row], hints: Hints) -> Callable[[Row], tuple[Label, str]]:
    """Return a function that gives a file's label and group, from its table or its folder."""
    columns, cells = columns_of(rows), [row.columns for row in rows]
    labels = hints.label_columns(columns, cells, (), "the data")
    group = hints.key("--group-column", hints.group_column, columns, [PATTERN_GROUP], "the data")

    def read(row: Row) -> tuple[Label, str]:
        label: Label = {row.folder: 1.0} if row.folder and not labels.weights else {}
        if any(column in row.columns for column in labels.used):
            label = labels.read(row.columns, f"The row of {row.file.where}")
        return label, row.columns.get(group, "") if group else ""

    return read


def from_rows(rows: Sequence[Row], hints: Hints, decode: Decode, settings: str) -> Labelled:
    """Decode the rows' files, in the order of their table."""
    rows, about = sorted(rows, key=lambda row: row.place), row_labels(rows, hints)
    rows, arrays = decode_usable(rows, lambda row: row.file, decode, settings, hints.reading)
    return Labelled(
        Item(
            row.listed_name,
            *about(row),
            arrays,
            at,
            row.file if hints.reading.is_inspected else None,
        )
        for at, row in enumerate(rows)
    )
