"""Examples of any kind with their labels, as the classifier takes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from common.data.cache import decode_usable
from common.data.cache_folder import digest_of
from common.data.decoded import Decode, Decoded, extent_of
from common.data.files import File
from common.data.intake import or_default
from common.data.labels import Label
from common.data.rows import PATTERN_GROUP, Row
from common.data.sources import columns_of
from common.data.stream.examples import StreamedExamples, sample_indices, streamed
from common.methods.classifier.hints import Hints


@dataclass(frozen=True)
class Window:
    """Where in a longer recording an example lies."""

    recording: str
    places: range
    """Its rows or samples."""
    start: str
    end: str
    """As the user counts time."""


@dataclass(frozen=True)
class Item:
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
    def values(self) -> np.ndarray:
        return self._arrays[self._index]

    @property
    def length(self) -> int:
        """Like `size`, it is known without reading the values, and for a stream is an estimate."""
        return extent_of(self._arrays, self._index)[0]

    @property
    def size(self) -> int:
        return extent_of(self._arrays, self._index)[1]

    @property
    def digest(self) -> str:
        if isinstance(self._arrays, Decoded):
            return self._arrays.digests[self._index]
        return sha256(self.values.tobytes()).hexdigest()[:16]


class Labelled(list[Item]):
    def take(self, indices: Sequence[int]) -> "Labelled":
        return Labelled(self[index] for index in indices)

    @property
    def streamed(self) -> StreamedExamples | None:
        return streamed(self[0]._arrays, (item._index for item in self)) if self else None

    def sample(self, most: int) -> "Labelled":
        return self.take(sample_indices(self.streamed, len(self), most))

    def fingerprint(self) -> str:
        content = digest_of([(item.digest, sorted(item.label.items())) for item in self])
        return f"{len(self)} examples, {content}"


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
    is_inspected = or_default(hints.reading).is_inspected
    return Labelled(
        Item(row.listed_name, *about(row), arrays, at, row.file if is_inspected else None)
        for at, row in enumerate(rows)
    )
