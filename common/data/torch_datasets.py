"""Torch data sets for a recipe of one's own: making one of files, and loading from any."""

from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

from common.core.batches import Examples
from common.core.cache_folder import digest_of
from common.core.errors import UserError, first_few
from common.core.randomness import preserved_random_state, seed_everything
from common.data.cache.decoded import Decode, Decoded
from common.data.examples import decode_usable
from common.data.layout.targets import Target
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading, training_reading
from common.data.rows import Kind, Row
from common.data.sources.rows_by_split import read_source, read_splits, row_names
from common.data.splits.holding_out import hold_out
from common.data.stream.examples import StreamedExamples, streamed
from common.data.tables.labels import LABEL_COLUMNS
from common.data.tables.spellings import tidy_names
from common.settings.config import Config

# Decoded files with their classes as a torch `Dataset`, for a recipe of one's own.

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class LabelledFiles(Dataset[tuple[Any, int]]):
    """Gives `(transform(example), number of its class)`. A file without a class has -1."""

    names: Sequence[str]
    labels: Sequence[str]
    classes: dict[str, int]
    """Each class of the training data, in alphabetical order, with its number."""
    reading: Reading
    _arrays: Decoded
    _places: Sequence[int]
    _open: Transform
    transform: Transform
    _groups: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        example = self._open(self._arrays[self._places[index]])
        return self.transform(example), self.classes.get(self.labels[index], -1)

    def with_transform(self, transform: Transform) -> "LabelledFiles":
        """Return the same files with another transform."""
        return replace(self, transform=transform)

    def take(self, indices: Sequence[int]) -> "LabelledFiles":
        return replace(
            self,
            names=[self.names[index] for index in indices],
            labels=[self.labels[index] for index in indices],
            _places=[self._places[index] for index in indices],
        )

    @cached_property
    def streamed(self) -> StreamedExamples | None:
        return streamed(self._arrays, self._places) if len(self) else None

    def digests(self) -> list[str]:
        return [self._arrays.digests[place] for place in self._places]

    def listing(self, kind: str) -> Listing:
        return Listing(
            f"{len(self):,} {kind} files, {len(set(self.labels) - {''}):,} classes",
            self.names,
            self.digests(),
            [(label,) for label in self.labels],
            groups=[self._groups[place] for place in self._places],
            values=lambda i: self._arrays[self._places[i]],
        )

    def fingerprint(self) -> str:
        """Digest the files' content and their classes."""
        return f"{len(self)} files, {digest_of(self.digests(), list(self.labels))}"


def load_labelled_files(
    config: Config,
    kind: Kind,
    decoder: Callable[[Sequence[Row], Reading], tuple[Decode, str]],
    demo: Callable[[], list[Row]] | None,
    open_stored: Transform,
    transform: Transform,
) -> DataSplits[LabelledFiles]:
    """Read the splits that the settings ask for. `decoder` gives a decoder and its identity."""
    reading = training_reading(config)
    target = Target(usual=LABEL_COLUMNS, named=config.label_column)
    classes: dict[str, int] = {}

    def without_data() -> list[Row]:
        if demo is None:
            raise UserError(f"Give --data: a folder of {kind.name} files, or a table of them.")
        return demo()

    def decode(rows: list[Row], split: str) -> LabelledFiles:
        rows, arrays = decode_usable(rows, lambda row: row.file, *decoder(rows, reading), reading)
        labels = tidy_names(row_names(rows, config.label_column, reading), reading, classes)
        found = sorted(set(labels) - {""})
        if split == "train":
            classes.update((name, number) for number, name in enumerate(found))
        elif classes and (new := [name for name in found if name not in classes]):
            raise UserError(f"The {split} data has classes that training lacks: {first_few(new)}.")
        names = [row.file.name for row in rows]
        places = range(len(rows))
        groups = [row.group for row in rows]
        return LabelledFiles(
            names, labels, classes, reading, arrays, places, open_stored, transform, groups
        )

    return load_splits(
        config,
        read_splits(
            config, lambda source: read_source(source, kind, reading, target), without_data
        ),
        reading,
        decode=decode,
        hold_out=lambda files: hold_out(files.labels, config.val_fraction, config.seed_of_split),
        take=LabelledFiles.take,
        describe=lambda files, _: files.listing(kind.name),
    )


# Loading micro-batches from a torch `Dataset` or a `datasets.Dataset`, with keyed randomness.

Collate = Callable[[list[Any]], Any]

CPU = torch.device("cpu")


class DatasetLoader:
    """A `Task.load` for any data set with a length and an index.

    The global generators of torch, NumPy and Python are keyed for each example by the step and its
    place in the batch. So a random transform draws the same under any micro-batch size.
    """

    def __init__(self, dataset: Any, collate: Collate | None = None) -> None:
        import datasets

        is_stream = isinstance(dataset, IterableDataset | datasets.IterableDataset)
        if is_stream or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise UserError(
                f"A {type(dataset).__name__} cannot be read by index, so a resumed run could not "
                "find its place. Give a data set with __len__ and __getitem__."
            )
        if isinstance(dataset, datasets.DatasetDict):
            raise UserError(f"Give one split of the DatasetDict: it has {', '.join(dataset)}.")
        if isinstance(dataset, datasets.Dataset) and not (collate or dataset.format["type"]):
            dataset = dataset.with_format("torch")  # or lists would be collated item by item
        self.dataset = dataset
        self.collate = collate or default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, examples: Examples) -> Any:
        keys = [(examples.step, position) for position in examples.positions]
        return self._batch(examples.indices, examples.seed, "example", keys)

    def for_evaluation(self, indices: Sequence[int], seed: int) -> Any:
        """Return a batch in which each example is the same at every validation."""
        return self._batch(indices, seed, "evaluated example", [(index,) for index in indices])

    def _batch(
        self, indices: Sequence[int], seed: int, stream: str, keys: Sequence[tuple[int, ...]]
    ) -> Any:
        items = []
        with preserved_random_state():
            for index, counters in zip(indices, keys, strict=True):
                seed_everything(CPU, seed, stream, *counters)
                items.append(self.dataset[int(index)])
        batch = self.collate(items)
        return dict(batch) if isinstance(batch, UserDict) else batch  # as a tokenizer returns
