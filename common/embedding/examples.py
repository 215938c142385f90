"""Examples of one class each, as the recipes that give embeddings read, embed and draw them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.core.batches import chunks, evenly_spaced
from common.core.cache_folder import digest_of
from common.core.devices import batch_factor, on_device
from common.core.evaluation import Evaluator
from common.data.cells import column_key
from common.data.examples import Labelled
from common.data.layout.targets import Target
from common.data.load import DataSplits, load_splits
from common.data.reader_options import Hints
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
VALUES_AT_ONCE = 3 << 16
ROWS, NEIGHBOURS = 10, 8


@dataclass(frozen=True)
class ClassReader:
    """Finds and decodes the examples of one modality, each with at most one class."""

    modality: Modality
    reading: Reading
    label_column: str | None = None
    usual_columns: Sequence[str] = LABEL_COLUMNS
    needs_classes: bool = False
    """Whether examples without a class are of no use, as in retrieval."""

    def for_other_data(self, label_column: str | None = None) -> "ClassReader":
        """Return a reader that prefers this one's label column, but does not need it."""
        usual = (column_key(self.label_column or "label"), *LABEL_COLUMNS)
        label_column = label_column or self.reading.options.label_column
        return replace(self, label_column=label_column, usual_columns=usual)

    @property
    def hints(self) -> Hints:
        target = class_target(self.label_column, self.needs_classes, self.usual_columns)
        return Hints(self.reading, label_key=self.label_column, class_target=target)

    def read(self, source: str, split: str = "test") -> Labelled:
        """Read that split, or the only one."""
        rows = choose_split(self.modality.find(source, self.hints), split, source)
        return self.modality.examples_of(rows, self.hints)

    def read_all(self, source: str) -> Labelled:
        """Read a source as one set, whatever its splits."""
        return self.modality.read_all(source, self.hints)

    def load(
        self, config: Config, demo: Callable[[], list[Row]], hold_out: HoldOut
    ) -> DataSplits[Labelled]:
        """Return the training, validation and test examples that the settings ask for."""
        modality = self.modality

        def describe(items: Labelled, is_demo: bool) -> Listing:
            summary = items.describe(modality.noun) + ", from scikit-learn's digits" * is_demo
            return replace(items.listing(), summary=summary, sizes=partial(modality.sizes, items))

        return load_splits(
            config,
            read_splits(config, lambda source: modality.find(source, self.hints), demo),
            self.reading,
            decode=lambda rows, _: modality.examples_of(rows, self.hints),
            hold_out=lambda items: hold_out(items.labels),
            take=Labelled.take,
            describe=describe,
            holds_out="classes" if self.needs_classes and config.group_related else "examples",
        )


def class_target(
    column: str | None, needs_classes: bool, usual: Sequence[str] = LABEL_COLUMNS
) -> Target:
    """Describe the column that names each example's class."""
    return Target(
        usual=usual, named=column, is_needed=needs_classes, holds_out_classes=needs_classes
    )


def class_fingerprints(modality: Modality, train: Labelled, val: Labelled | None) -> dict[str, str]:
    """Return a task's fingerprint, by which examples share a class and not by its name."""

    def fingerprint(items: Labelled) -> str:
        return f"{len(items)} {modality.noun}, {digest_of(items.digests(), items.numbers.tolist())}"

    return {"training": fingerprint(train), "validation": fingerprint(val) if val else "none"}


def embed_examples(
    network: Callable[..., Tensor], modality: Modality, items: Labelled, evaluator: Evaluator
) -> Tensor:
    """Return the network's output for plain examples, (examples, features), on the CPU."""

    def embed(indices: range) -> np.ndarray:
        batch = on_device(modality.batch(items.take(indices), None), evaluator.device)
        return network(batch.pop("values"), **batch).cpu().numpy()

    size = max(8, VALUES_AT_ONCE // items[0].size) * batch_factor(evaluator.device)
    features = np.concatenate(evaluator.map_batches(embed, chunks(len(items), size)))
    evaluator.check_finite(features, items.names)
    return torch.from_numpy(features)


def neighbour_sheet(modality: Modality, items: Labelled, embeddings: Tensor) -> Sheet:
    """Draw a few examples, each with its nearest among the others, marked right or wrong."""
    shown = evenly_spaced(len(items), ROWS)
    _, found = nearest(embeddings[shown], embeddings, NEIGHBOURS, torch.tensor(shown))
    rows = []
    for query, hits in zip(shown, found.tolist(), strict=True):
        label = items.labels[query]
        row = [Tile(modality.thumbnail(items[query]))]
        for hit in hits:
            is_right = items.labels[hit] == label if label and items.labels[hit] else None
            row.append(Tile(modality.thumbnail(items[hit]), is_right))
        rows.append(row)
    return Sheet(rows)
