"""Examples of one class each, as the recipes that give embeddings read, embed and draw them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.core.batches import TensorDict, batches_by_size, evenly_spaced
from common.core.cache_folder import digest_of
from common.core.devices import batch_factor
from common.core.evaluation import Evaluator
from common.data.cells import column_key
from common.data.examples import ExampleSet
from common.data.layout.targets import Target
from common.data.load import DataSplits, load_splits
from common.data.reader_options import ReaderOptions
from common.data.reading import Listing, Reading
from common.data.rows import Row
from common.data.sources.rows_by_split import choose_split, read_splits
from common.data.tables.labels import LABEL_COLUMNS
from common.encoding.modality import Modality
from common.models.neighbours import nearest
from common.settings.config import Config
from common.vision.sheets import Sheet, Tile

HoldOut = Callable[[Sequence[str]], tuple[list[int], list[int]]]
"""Each example's class -> the indices for training, and those for validation."""
VALUE_BATCH_SIZE = 3 << 16
MAX_VALUES = 1 << 21
ROWS = 10
NEIGHBOURS = 8


@dataclass(frozen=True)
class ClassReader:
    """Finds and decodes the examples of one modality, each with at most one class."""

    modality: Modality
    reading: Reading
    label_column: str | None = None
    default_columns: Sequence[str] = LABEL_COLUMNS
    needs_classes: bool = False
    """Whether examples without a class are of no use, as in retrieval."""
    window: float | None = None
    stride: float | None = None
    """How a command asks for recordings to be cut, in place of the run's own way."""

    def for_other_data(self, label_column: str | None = None) -> "ClassReader":
        """Return a reader that prefers this one's label column, but does not need it."""
        default_columns = (column_key(self.label_column or "label"), *LABEL_COLUMNS)
        label_column = label_column or self.reading.options.label_column
        return replace(self, label_column=label_column, default_columns=default_columns)

    @property
    def reader_options(self) -> ReaderOptions:
        target = class_target(self.label_column, self.needs_classes, self.default_columns)
        options = self.modality.reader_options(self.reading)
        options = replace(options, label_key=self.label_column, class_target=target)
        return replace(options, window=self.window, stride=self.stride) if self.window else options

    def read(self, source: str, split: str = "test") -> ExampleSet:
        """Read that split, or the only one."""
        rows = choose_split(self.modality.find(source, self.reader_options), split, source)
        return self.modality.examples_of(rows, self.reader_options)

    def read_all(self, source: str) -> ExampleSet:
        """Read a source as one set, whatever its splits."""
        return self.modality.read_all(source, self.reader_options)

    def read_gallery(self, source: str) -> ExampleSet:
        """Like `read_all`, with long recordings in windows, so that a hit has a time."""
        return self.modality.read_in_windows(source, self.reader_options)

    def load(
        self, config: Config, demo: Callable[[], list[Row]], hold_out: HoldOut
    ) -> DataSplits[ExampleSet]:
        """Return the training, validation and test examples that the settings ask for."""
        modality = self.modality

        def describe(examples: ExampleSet, is_demo: bool) -> Listing:
            summary = examples.describe(modality.noun) + ", from scikit-learn's digits" * is_demo
            return replace(
                examples.listing(), summary=summary, sizes=partial(modality.sizes, examples)
            )

        return load_splits(
            config,
            read_splits(config, lambda source: modality.find(source, self.reader_options), demo),
            self.reading,
            decode=lambda rows, _: modality.examples_of(rows, self.reader_options),
            hold_out=lambda examples: hold_out(examples.labels),
            take=ExampleSet.take,
            describe=describe,
            holds_out="classes" if self.needs_classes and config.group_related else "examples",
        )


def class_target(
    column: str | None, needs_classes: bool, default_columns: Sequence[str] = LABEL_COLUMNS
) -> Target:
    """Describe the column that names each example's class."""
    return Target(
        usual=default_columns,
        named=column,
        is_needed=needs_classes,
        holds_out_classes=needs_classes,
    )


def class_fingerprints(
    modality: Modality, train: ExampleSet, val: ExampleSet | None
) -> dict[str, str]:
    """Return a task's fingerprint, by which examples share a class and not by its name."""

    def fingerprint(examples: ExampleSet) -> str:
        digest = digest_of(examples.digests(), examples.numbers.tolist())
        return f"{len(examples)} {modality.noun}, {digest}"

    return {"training": fingerprint(train), "validation": fingerprint(val) if val else "none"}


def embed_examples(
    network: Callable[..., Tensor], modality: Modality, examples: ExampleSet, evaluator: Evaluator
) -> Tensor:
    """Return the network's output for plain examples, (examples, features), on the CPU."""

    def embed(batch: TensorDict, _: Sequence[int]) -> np.ndarray:
        return network(batch.pop("values"), **batch).cpu().numpy()

    sizes = [example.size for example in examples]
    factor = batch_factor(evaluator.device)
    count = factor * max(8, VALUE_BATCH_SIZE // min(sizes))
    batches = batches_by_size(sizes, count, factor * MAX_VALUES)
    load = partial(modality.plain_batch, examples)
    features = np.concatenate(evaluator.map_loaded(embed, load, batches))
    features = features[np.concatenate(batches).argsort()]
    evaluator.check_finite(features, examples.names)
    return torch.from_numpy(features)


def neighbour_sheet(modality: Modality, examples: ExampleSet, embeddings: Tensor) -> Sheet:
    """Draw a few examples, each with its nearest among the others, marked right or wrong."""
    shown = evenly_spaced(len(examples), ROWS)
    _, found = nearest(embeddings[shown], embeddings, NEIGHBOURS, torch.tensor(shown))
    rows = []
    for query, hits in zip(shown, found.tolist(), strict=True):
        label = examples.labels[query]
        row = [Tile(modality.thumbnail(examples[query]))]
        for hit in hits:
            is_right = examples.labels[hit] == label if label and examples.labels[hit] else None
            row.append(Tile(modality.thumbnail(examples[hit]), is_right))
        rows.append(row)
    return Sheet(rows)
