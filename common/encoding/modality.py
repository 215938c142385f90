"""`Modality`: all that a recipe needs of a kind of data, from its files to an export's input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common.core.batches import TensorDict, chunks
from common.core.samples import Sample
from common.data.cache.decoded import Decode
from common.data.cache.features import FrozenEncoder, Generators
from common.data.examples import Example, ExampleSet, decode_usable
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions, row_labels
from common.data.reading import Reading
from common.data.rows import Kind, Row
from common.data.service import Medium
from common.data.sources.rows_by_split import all_rows, read_source, row_names
from common.data.tables.corrections import first_position, is_audit_table, read_correction
from common.data.tables.labels import Label
from common.encoding.occlusion import Explanation, Occlusion
from common.models.prediction import INPUT_BATCH_SIZE, name_of

OUTLINE_POINTS = 1500
LONG_RECORDING = 3
"""A recording of so many times an example's length is searched for events."""


@dataclass(frozen=True)
class GraphInput:
    """How an exported graph takes a kind of data, and how its script reads it."""

    name: str
    free_axes: Mapping[int, str]
    reader: str
    """A function of `templates/predict.py`."""
    about: Mapping[str, Any]
    """The JSON values that it needs."""
    samples: Sequence[Sequence[Tensor]]
    of_example: Callable[[Example], np.ndarray]
    """Makes a batch of one from an example that has kept its file."""
    front: nn.Module = field(default_factory=nn.Identity)
    """The layers between this input and the model's."""
    as_inputs: Callable[[Tensor], Any] | None = None
    """Turns a sample into a predictor's inputs, which the graph is checked against."""
    precise: Sequence[Tensor] = ()
    """Weights that are too sensitive to be quantised."""
    has_many_operations: bool = False
    """Whether a probe's features are too many operations for torch.export."""


@dataclass(frozen=True)
class Scan:
    """What is needed to find a recording's events, and to draw them."""

    runs: Sequence[Sequence[range]]
    """The windows' places, in unbroken runs."""
    examples: Iterable[Sequence[tuple[Example, float]]]
    """For each window, the ways to present it, each with the novelty up to which it is known.

    A window is cut anywhere, so it is less like training's examples than those are like each other.
    """
    length: int
    outline: np.ndarray
    """(points, channels) over the whole length."""
    longest_pause: int = 0
    """Within an event."""


@dataclass(frozen=True)
class LongRecording:
    """A recording in which events are looked for."""

    name: str
    stamp: Callable[[int], str]
    """place -> its time, as the user counts it."""
    labelled: Sequence[tuple[range, Label]]
    scan: Callable[[], Scan]
    has_label_on_each_row: bool = False
    """Whether labelled places that touch are one event."""


class Modality(ABC):
    """One kind of data, made from the settings and from any export's assets."""

    name: ClassVar[str]
    """As `--modality` and an export have it."""
    noun: ClassVar[str]
    """What its examples are called."""
    singular: ClassVar[str]
    kind: ClassVar[Kind]
    upload_title: ClassVar[str]
    place_columns: ClassVar[tuple[str, ...]]
    """What locates a cell of an `Explanation`."""
    examples_on_a_sheet: ClassVar[int]
    saliency_legend: ClassVar[str] = "What decided is left clear"
    is_sound: ClassVar[bool] = False
    thumbnails_show_copies: ClassVar[bool] = False
    has_events: ClassVar[bool] = True
    names_are_files: ClassVar[bool] = True
    caches_features: ClassVar[bool] = True
    feature_batch_size: ClassVar[int] = 1
    """As `FrozenEncoder.batch_size`. Only examples of one size need no padding."""
    unfreezing_flag: ClassVar[str] = "--no-freeze-backbone"
    """What makes a network learn from the examples themselves, and not from fixed features."""

    assets: dict[str, Any]
    """What an export keeps, to make this again."""
    identity: str
    """Names all that a plain batch depends on, besides the examples' content."""
    augmentation_identity = ""
    """Names all that an augmented batch depends on, besides that."""

    text_model: str | None = None
    """The pretrained model whose text tower shares a space with the encoder, if there is one."""

    # Reading

    def reader_options(self, reading: Reading) -> ReaderOptions:
        """Return what the settings say about reading this kind of data."""
        return ReaderOptions(reading)

    def find(self, source: str, options: ReaderOptions) -> Mapping[str, Any]:
        """List a source's splits, for `examples_of` to decode."""
        return read_source(source, self.kind, options.reading, options.target)

    def examples_of(self, rows: Any, options: ReaderOptions) -> ExampleSet:
        """Decode one of the splits that `find` gives."""
        return self._decoded(rows, options)[1]

    def read(self, source: str, options: ReaderOptions) -> dict[str, ExampleSet]:
        """Read all of a source's splits."""
        splits = dict(self.find(source, options))
        self.decoder(splits.get("train") or all_rows(splits), options.reading)
        return {name: self.examples_of(rows, options) for name, rows in splits.items()}

    def read_all(self, source: str, options: ReaderOptions) -> ExampleSet:
        """Read a source as one set, whatever its splits."""
        return self.examples_of(all_rows(dict(self.find(source, options))), options)

    def read_in_windows(self, source: str, options: ReaderOptions) -> ExampleSet:
        """Like `read_all`. Without a window in `options`, long recordings get the typical one."""
        return self.read_all(source, options)

    def decoder(self, rows: Sequence[Row], reading: Reading) -> tuple[Decode, str]:
        """Return what decodes a file, and its identity. The first rows settle what is open."""
        raise NotImplementedError

    def _decoded(self, rows: Sequence[Row], options: ReaderOptions) -> tuple[list[Row], ExampleSet]:
        """Return the rows whose files can be used, and an example for each."""
        reading = options.reading
        decode, identity = self.decoder(rows, reading)
        if target := options.class_target:
            rows, arrays = decode_usable(rows, lambda row: row.file, decode, identity, reading)
            classes = row_names(rows, target.named, reading, target.usual)
            labels: dict[str, Label] = {name: {name: 1.0} if name else {} for name in set(classes)}
            about = [
                (row.file.name, labels[c], row.group) for row, c in zip(rows, classes, strict=True)
            ]
        else:
            label_and_group = row_labels(rows, options)
            rows = sorted(rows, key=lambda row: first_position(row.columns, row.place))
            rows, arrays = decode_usable(rows, lambda row: row.file, decode, identity, reading)
            about = [(row.listed_name, *label_and_group(row)) for row in rows]
        keeps_files = reading.is_inspected or (self.is_sound and not reading.options.stream)
        examples = ExampleSet()
        for index, row in enumerate(rows):
            example = Example(*about[index], arrays, index, row.file if keeps_files else None)
            if not target and is_audit_table(row.columns):
                of_folder = {row.folder: 1.0} if row.folder else None
                example = example.corrected(read_correction(row.columns, of_folder))
            examples.append(example)
        return rows, examples

    @abstractmethod
    def read_inputs(self, inputs: Any, options: ReaderOptions) -> Iterator[ExampleSet]:
        """Decode what a program gives a predictor, a part at a time."""

    @abstractmethod
    def read_upload(self, file: File, options: ReaderOptions) -> ExampleSet:
        """Decode a file that the server was sent. Nothing reaches the disk."""

    @property
    def upload_description(self) -> str:
        """What the server's page says that a model takes."""
        return f"{self.singular}s: files, a folder or a zip"

    @property
    def example_table(self) -> str:
        """An empty CSV with the columns that a model takes, if it takes tables."""
        return ""

    @property
    def time_unit(self) -> str:
        """How the times of events and windows are counted."""
        return "in seconds"

    def misfit(self, file: File, options: ReaderOptions) -> str:
        """Say how an upload's columns differ from those that are wanted, if they do."""
        return ""

    def check(self, examples: ExampleSet) -> None:
        """Refuse new examples that are unlike those of training, where decoding has not."""
        return

    # Encoding

    @abstractmethod
    def networks(self, train: ExampleSet | None) -> tuple[nn.Module, Any]:
        """Make the module that standardises the values, and the encoder behind it."""

    def fixed_features(self, train: ExampleSet | None, seed: int) -> Any:
        """Make the encoder whose `groups` gives a linear probe its named groups of features."""
        return self.networks(train)[1]

    @abstractmethod
    def batch(
        self, examples: ExampleSet, generators: Generators, defer: bool = False
    ) -> TensorDict:
        """Return an encoder's `values` and any `mask`. With `generators` they are augmented."""

    def plain_batch(self, examples: ExampleSet, rows: Sequence[int]) -> TensorDict:
        """Return these rows of the examples without augmentation, for `Evaluator.map_loaded`."""
        return self.batch(examples.take(rows), None)

    @abstractmethod
    def augments(self, train: ExampleSet) -> bool:
        """Whether an example may look different each time."""

    def frozen_encoder(
        self, module: nn.Module, features_of: Callable[..., Tensor] | None = None, name: str = ""
    ) -> FrozenEncoder:
        """Describe a frozen encoder to `FrozenFeatures`.

        Its features are its `groups` side by side, or else `features_of` a batch, under `name`.
        """

        def encode(batch: TensorDict) -> Tensor:
            return (features_of or partial(joined_groups, module))(batch.pop("values"), **batch)

        return FrozenEncoder(
            module,
            repr([name or "groups", self.identity]),
            encode,
            self.batch,
            self.augmentation_identity,
            self.feature_batch_size,
            is_cached=self.caches_features,
        )

    def max_probe_rows(self, effort: str) -> int:
        """Return how many rows of features one solve of a linear probe holds."""
        return 30_000

    @property
    def has_noisy_features(self) -> bool:
        """Whether features are cheap, and gain from being averaged over views."""
        return False

    @abstractmethod
    def graph_input(self, model: nn.Module, options: ReaderOptions) -> GraphInput:
        """Describe the input of the model's ONNX graph."""

    # Showing

    @abstractmethod
    def show(self, examples: Sequence[Example], titles: Sequence[str]) -> Sample:
        """Draw examples under their titles."""

    def thumbnail(self, example: Example) -> np.ndarray:
        """Draw (time, channels) values as uint8 (height, width, 3), for a contact sheet."""
        values = example.values.T[::-1].astype(np.float32)
        grey = 255 * (values - values.min()) / max(float(np.ptp(values)), 1e-12)
        return np.asarray(Image.fromarray(grey.astype(np.uint8)).resize((96, 96)).convert("RGB"))

    def play(self, examples: Sequence[Example]) -> Sample | None:
        """Return the first examples in a row to listen to, if they are sounds."""
        return None

    def excerpts(self, examples: Sequence[Example]) -> Iterable[bytes]:
        """Return each example as a small file to listen to, if they are sounds."""
        return [b""] * len(examples)

    def media(self, file: File) -> list[Medium]:
        """Return an upload as the server's page plays it, if it is a sound."""
        return []

    @abstractmethod
    def sizes(self, examples: ExampleSet) -> list[str]:
        """Describe the examples' sizes, for `inspect`."""

    def can_explain(self, example: Example) -> bool:
        """Whether an example is short enough for `explain`."""
        return True

    @abstractmethod
    def explain(self, example: Example, occlude: Callable[[], Occlusion]) -> Explanation:
        """Hide an example part by part, and name and draw the parts that matter."""

    # Events

    def is_long(self, examples: ExampleSet) -> bool:
        """Whether an upload's examples are of a recording that is worth searching for events."""
        windows = [example.window.places for example in examples if example.window]
        return bool(windows) and max(w.stop for w in windows) >= LONG_RECORDING * len(windows[0])

    def long_recordings(
        self,
        source: str | File,
        options: ReaderOptions,
        silence_db: float | None = None,
        force: bool = True,
    ) -> Iterator[LongRecording]:
        """Open a source's recordings to be scanned, if this kind `has_events`."""
        raise NotImplementedError


def joined_groups(encoder: Any, values: Tensor | None, **mask: Tensor) -> Tensor:
    """Return an encoder's groups of features side by side, (batch, features)."""
    return torch.cat(list(encoder.groups(values, **mask).values()), dim=1)


def decoded_in_parts(
    sources: Sequence[Any], decode: Callable[[Any, int], np.ndarray]
) -> Iterator[ExampleSet]:
    """Decode a program's inputs, so that few are held in memory at a time."""
    for run in chunks(len(sources), INPUT_BATCH_SIZE):
        yield ExampleSet(
            Example(name_of(sources[index], index), {}, "", [decode(sources[index], index)], 0)
            for index in run
        )
