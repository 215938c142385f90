"""Sets of images with their classes, decoded once into the cache."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.data.cache.decoded import Decoded
from common.data.cache.texts import Texts
from common.data.cells import column_key
from common.data.decoding import decode_usable
from common.data.examples import ExampleSet
from common.data.files.listing import File
from common.data.layout.targets import Target
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading
from common.data.rows import Row, Splits
from common.data.sources.rows_by_split import (
    all_rows,
    choose_split,
    read_source,
    read_splits,
    row_names,
)
from common.data.splits.related import families_of
from common.data.stream.examples import sample_files, stack_decoded
from common.data.summary import describe_range
from common.data.tables.labels import LABEL_COLUMNS
from common.settings.config import Config
from common.vision.data.files import IMAGES, Framing, open_image
from common.vision.data.pixel_range import image_decoder

PIXELS_IN_A_SAMPLE = 1 << 19
MOST_MEASURED = 100

HoldOut = Callable[[Sequence[str]], tuple[list[int], list[int]]]
"""Each image's class -> the indices for training, and those for validation."""


@dataclass(frozen=True)
class Images(ExampleSet):
    """A set of decoded images with their names and classes."""

    noun = "images"

    names: Sequence[str]
    labels: Sequence[str]
    """Empty where the class is not known."""
    framing: Framing
    _stored: Decoded | np.ndarray | Sequence[np.ndarray]
    _places: Sequence[int]
    _files: Sequence[File] = ()
    """Held only for `inspect`."""
    identity: str = ""
    """Names all that the pixels depend on, besides the files' content."""
    _groups: Sequence[str] = ()

    @classmethod
    def unlabelled(cls, stored: np.ndarray, framing: Framing) -> "Images":
        places = range(len(stored))
        return cls([str(place) for place in places], [""] * len(stored), framing, stored, places)

    def __len__(self) -> int:
        return len(self.names)

    def stored(self, indices: Sequence[int]) -> np.ndarray:
        """Return uint8 (batch, side, side, 3), to be augmented."""
        places = [self._places[index] for index in indices]
        return stack_decoded(self._stored.__getitem__, places, is_slow=bool(self.streamed))

    def plain(self, indices: Sequence[int]) -> np.ndarray:
        """Return uint8 (batch, size, size, 3), as a network sees them outside training."""
        return self.framing.middle(self.stored(indices))

    def _storage(self) -> tuple[object, Iterable[int]]:
        return self._stored, self._places

    def sample(self) -> Tensor:
        """Return evenly spaced plain images, for statistics that need not read them all."""
        if self.streamed:
            some = self.streamed.sample(ceil(PIXELS_IN_A_SAMPLE / self.framing.size**2))
            return torch.from_numpy(self.plain(some))
        stride = ceil(len(self) * self.framing.size**2 / PIXELS_IN_A_SAMPLE)
        return torch.from_numpy(self.plain(range(0, len(self), stride)))

    def take(self, indices: Sequence[int]) -> "Images":
        return replace(
            self,
            names=Texts.of([self.names[index] for index in indices]),
            labels=[self.labels[index] for index in indices],
            _places=array("q", (self._places[index] for index in indices)),
        )

    def labelled(self) -> "Images":
        return self.take([index for index, label in enumerate(self.labels) if label])

    @cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.labels) - {""})

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each image's place in `classes`, or -1."""
        number = {name: place for place, name in enumerate(self.classes)}
        return np.array([number.get(label, -1) for label in self.labels], np.int64)

    def digests(self) -> list[str]:
        assert isinstance(self._stored, Decoded)
        every = list(self._stored.digests)
        return [every[place] for place in self._places]

    def listing(self, source: str = "") -> Listing:
        sizes = partial(
            picture_sizes, [self._files[p] for p in self._places] if self._files else []
        )
        return Listing(
            self.describe() + source,
            self.names,
            self.digests(),
            [(label,) for label in self.labels],
            sizes,
            self.groups,
            None if self.streamed else lambda at: self.plain([at])[0],
        )

    @property
    def groups(self) -> list[str]:
        """Each image's camera, patient or the like. Empty where the data has none."""
        return [self._groups[place] for place in self._places] if self._groups else []

    @cached_property
    def families(self) -> np.ndarray:
        """A number for each image, which its copies and near-copies share."""
        return families_of(self.listing())

    def _content(self) -> tuple[Any, ...]:
        return self.digests(), self.numbers.tolist()

    def describe(self) -> str:
        unknown = self.labels.count("")
        classes = f", {len(self.classes):,} classes" if self.classes else ", no classes"
        rest = f" ({unknown:,} without a class)" if unknown and self.classes else ""
        return f"{len(self):,} images{rest}{classes}"


@dataclass(frozen=True)
class ImageReader:
    """Finds and decodes images for one framing."""

    framing: Framing
    reading: Reading
    label_column: str | None = None
    usual_columns: Sequence[str] = LABEL_COLUMNS
    needs_classes: bool = False
    """Whether images without a class are of no use, as in retrieval."""

    def for_other_data(self, label_column: str | None = None) -> "ImageReader":
        """Return a reader that prefers this one's label column, but does not need it."""
        usual = (column_key(self.label_column or "label"), *LABEL_COLUMNS)
        label_column = label_column or self.reading.options.label_column
        return replace(self, label_column=label_column, usual_columns=usual)

    def find(self, source: str) -> Splits:
        target = class_target(self.label_column, self.needs_classes, self.usual_columns)
        return read_source(source, IMAGES, self.reading, target)

    def read(self, source: str, split: str = "test") -> Images:
        """Read that split, or the only one."""
        rows = choose_split(self.find(source), split, source)
        return self.decode(rows)

    def read_all(self, source: str) -> Images:
        return self.decode(all_rows(self.find(source)))

    def decode(self, rows: Sequence[Row]) -> Images:
        decode, identity = image_decoder(self.framing, [row.file for row in rows], self.reading)
        rows, stored = decode_usable(rows, lambda row: row.file, decode, identity, self.reading)
        names = Texts.of([row.file.name for row in rows])
        labels = row_names(rows, self.label_column, self.reading, self.usual_columns)
        files = [row.file for row in rows] if self.reading.is_inspected else ()
        groups = [row.group for row in rows] if any(row.group for row in rows) else ()
        places = range(len(rows))
        return Images(names, labels, self.framing, stored, places, files, identity, groups)


def class_target(
    column: str | None, needs_classes: bool, usual: Sequence[str] = LABEL_COLUMNS
) -> Target:
    return Target(
        usual=usual, named=column, is_needed=needs_classes, holds_out_classes=needs_classes
    )


def load_images(
    config: Config, reader: ImageReader, demo: Callable[[], list[Row]], hold_out: HoldOut
) -> DataSplits[Images]:
    """Return the training, validation and test images that the settings ask for."""

    def describe(images: Images, is_demo: bool) -> Listing:
        return images.listing(", from scikit-learn's digits" if is_demo else "")

    return load_splits(
        config,
        read_splits(config, reader.find, demo),
        reader.reading,
        decode=lambda rows, _: reader.decode(rows),
        hold_out=lambda images: hold_out(images.labels),
        take=Images.take,
        describe=describe,
        holds_out="classes" if reader.needs_classes and config.group_related else "examples",
    )


def picture_sizes(files: Sequence[File]) -> list[str]:
    """Describe the sizes of the images on disk. The cache has only the training size."""
    some_files = sample_files(files, MOST_MEASURED)
    widths, heights = zip(*(open_image(file.read()).size for file in some_files), strict=True)
    among = f" (of {len(some_files)} of them)" if len(some_files) < len(files) else ""
    return [
        describe_range("width", widths, " px") + among,
        describe_range("height", heights, " px") + among,
    ]
