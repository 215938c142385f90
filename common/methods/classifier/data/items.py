"""Examples of any kind with their labels, as the classifier takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from common.data.cache.decoded import Decode, Decoded
from common.data.decoding import decode_usable
from common.data.examples import Example, ExampleList
from common.data.files.listing import File
from common.data.rows import Row
from common.data.tables.corrections import Correction, is_audit_table, read_correction
from common.data.tables.labels import Label
from common.series.io.hints import Hints, row_labels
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
    first_label: Label | None = None
    """The label as first written, where `label` follows a suggestion of `audit`."""
    is_withheld: bool = False
    """Whether `audit` flagged it and the user then left it out. It is still scored."""

    def corrected(self, correction: Correction | None) -> "Item":
        """Return the example as a row of `audit`'s table has it."""
        return replace(self, **vars(correction)) if correction else self

    @property
    def title(self) -> str:
        """Its name and, for a part of a recording, its start and end."""
        return (
            f"{self.name} ({self.window.start} to {self.window.end})" if self.window else self.name
        )


class Labelled(ExampleList[Item]):
    noun = "examples"

    def _content(self) -> tuple[Any, ...]:
        return (
            [
                (item.digest, sorted(pair for pair in item.label.items() if pair[0]))
                for item in self
            ],
        )


def decoded_rows(
    rows: Sequence[Row], hints: Hints, decode: Decode, settings: str
) -> tuple[list[Row], Labelled]:
    """Return the rows whose files can be used, and an example for each."""
    rows, about = sorted(rows, key=lambda row: row.place), row_labels(rows, hints)
    rows, arrays = decode_usable(rows, lambda row: row.file, decode, settings, hints.reading)
    is_kept = hints.reading.is_inspected
    items = Labelled()
    for index, row in enumerate(rows):
        item = Item(row.listed_name, *about(row), arrays, index, row.file if is_kept else None)
        if is_audit_table(row.columns):
            item = item.corrected(
                read_correction(row.columns, {row.folder: 1.0} if row.folder else None)
            )
        items.append(item)
    return rows, items
