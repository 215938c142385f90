"""Examples of any kind with their labels, as the classifier takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.data.cache.decoded import Decode, Decoded
from common.data.decoding import decode_usable
from common.data.examples import Example, ExampleList
from common.data.files.listing import File
from common.data.rows import Row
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
    return rows, Labelled(
        Item(row.listed_name, *about(row), arrays, at, row.file if is_kept else None)
        for at, row in enumerate(rows)
    )
