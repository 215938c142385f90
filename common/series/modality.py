"""Series as a kind of data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from common.core.batches import TensorDict, evenly_spaced
from common.core.console import quietly
from common.core.environment import is_compiled
from common.core.errors import UserError, WrongInput
from common.core.samples import Sample, Traces
from common.data.cache.features import Generators
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.summary import describe_range
from common.data.tables.spellings import tidy_names
from common.encoding.modality import (
    LONG_RECORDING,
    OUTLINE_POINTS,
    GraphInput,
    LongRecording,
    Modality,
    Scan,
)
from common.encoding.occlusion import Explanation, Grid, Occlusion
from common.models.masked import pad_batch
from common.series.encoders import InstanceScale, Network, SeriesEncoder, Standardiser, halvings_for
from common.series.features import FixedFeatures
from common.series.inputs import read_source_of_series, series_items
from common.series.io.files import SERIES
from common.series.profile import SeriesProfile
from common.series.settings import SeriesSettings
from common.series.sketch import SketchedFeatures
from common.series.wanted import WantedTable

# Random changes to a series.

KNOTS = 5


def distort(values: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Vary a series. At 1, the pace and each channel's size vary by 10 %, with a little noise."""
    count = len(values)
    pace = np.exp(0.1 * strength * rng.standard_normal(KNOTS))
    clock = np.interp(np.linspace(0, KNOTS - 1, count), np.arange(KNOTS), pace).cumsum()
    first, last = np.minimum(0.025 * strength, 0.25) * rng.random(2) * (1, -1) + (0, 1)
    places = np.interp(clock, clock[[0, -1]], (first * (count - 1), last * (count - 1)))
    left = places.astype(int)
    right = np.minimum(left + 1, count - 1)
    share = (places - left)[:, None]
    values = values[left] * (1 - share) + values[right] * share
    # Around each channel's own mean, so that an offset such as a baseline count is left alone.
    mean = values.mean(axis=0)
    gain = np.exp(0.1 * strength * rng.standard_normal(values.shape[1]))
    noise = 0.03 * strength * rng.random() * values.std(axis=0) * rng.standard_normal(values.shape)
    return mean + gain * (values - mean) + noise


# Series as a kind of data.

KNOWN_OF_SERIES = ("length", "channels", "channel_names", "period", "clock", "columns", "offsets")
EXAMPLES_TO_DRAW_FROM = 512
EXAMPLES_FOR_STATISTICS = 256
TIME_CELLS = 24
MAX_SERIES_CELLS = 240
CHANNELS_DRAWN = 8
THUMBNAIL_SIDE = 96
SERIES_MARGIN = 3.0
"""The out-of-distribution score up to which a window of a long recording is known."""


class SeriesModality(Modality):
    """Reads, augments, encodes and shows series of (time, channels)."""

    name = "series"
    noun = "series"
    singular = "series"
    kind = SERIES
    upload_title = "Tables of series"
    place_columns = ("start", "end", "channel")
    examples_on_a_sheet = 16
    saliency_legend = "What decided is red"
    names_are_files = False
    caches_features = False
    unfreezing_flag = "--network residual"

    def __init__(self, config: SeriesSettings, assets: Mapping[str, Any] | None) -> None:
        self.config = config
        self.assets = dict(assets or {"modality": "series"})
        self.identity = f"series {config.standardise}"
        self._is_trained = bool(assets)

    def reader_options(self, reading: Reading) -> ReaderOptions:
        return replace(
            self.config.series_options(reading),
            group_column=reading.options.group_column,
            is_trained=self._is_trained,
        )

    def informed(self, options: ReaderOptions) -> ReaderOptions:
        """Add what is known of the training series."""
        return replace(options, **{n: self.assets[n] for n in KNOWN_OF_SERIES if n in self.assets})

    def read(self, source: str | File, options: ReaderOptions) -> dict[str, ExampleSet]:
        parts, found = read_source_of_series(source, self.informed(options))
        if "channels" not in self.assets:
            self.assets |= found.facts
        return parts

    def find(self, source: str, options: ReaderOptions) -> Mapping[str, Any]:
        return self.read(source, options)  # a file's splits are known only once it is read

    def examples_of(self, rows: Any, options: ReaderOptions) -> ExampleSet:
        if not options.class_target:
            return rows
        names = tidy_names(rows.labels, options.reading)
        return ExampleSet(
            replace(example, label={name: 1.0} if name else {})
            for example, name in zip(rows, names, strict=True)
        )

    def read_all(self, source: str, options: ReaderOptions) -> ExampleSet:
        examples = self.read(source, replace(options, keeps_order=True))["train"]
        return self.examples_of(examples, options)

    def read_in_windows(self, source: str, options: ReaderOptions) -> ExampleSet:
        examples = self.read_all(source, options)
        length = self.assets["usual_length"]
        long = {example.name for example in examples if example.length >= LONG_RECORDING * length}
        if options.window or not long:
            return examples
        with quietly():  # of the short ones, which are kept whole
            cut = self.read_all(source, replace(options, window=length, stride=-(-length // 2)))
        whole = (example for example in examples if example.name not in long)
        return ExampleSet([*whole, *(example for example in cut if example.name in long)])

    def read_inputs(self, inputs: Any, options: ReaderOptions) -> Iterator[ExampleSet]:
        yield series_items(inputs, partial(self.read, options=options), self.assets)

    def read_upload(self, file: File, options: ReaderOptions) -> ExampleSet:
        name = file.name
        if file.suffix not in SERIES.suffixes:
            raise WrongInput(f"{name} is no table of series. Send {', '.join(SERIES.suffixes)}.")
        examples = [example for part in self.read(file, options).values() for example in part]
        is_one = len(examples) == 1 and examples[0].name == "0"
        return ExampleSet(
            replace(
                example, name=name if is_one or example.name == name else f"{name}:{example.name}"
            )
            for example in examples
        )

    @property
    def upload_description(self) -> str:
        return WantedTable.of(self.assets).description

    @property
    def example_table(self) -> str:
        return WantedTable.of(self.assets).example

    @property
    def time_unit(self) -> str:
        clock = self.assets.get("clock")
        return f"those of the column {clock}" if clock else "in time steps from 0"

    def misfit(self, file: File, options: ReaderOptions) -> str:
        return WantedTable.of(self.assets).misfit(file, options)

    def _measure(self, train: ExampleSet) -> None:
        lengths = [len(example.values) for example in train]
        names = self.assets.get("channel_names") or list(self.assets.get("columns") or ())
        checks_scale = self.config.standardise == "training"
        profile = SeriesProfile.of([example.values for example in train], names, checks_scale)
        self.assets |= {
            "length": lengths[0] if len(set(lengths)) == 1 else None,
            "channels": train[0].values.shape[1],
            "usual_length": int(np.median(lengths)),
            "halvings": halvings_for(float(np.median(lengths))),
            "profile": asdict(profile),
        }

    def check(self, examples: ExampleSet) -> None:
        if profile := self.assets.get("profile"):
            SeriesProfile(**profile).check(
                [i.values for i in examples], [i.title for i in examples]
            )

    def fixed_features(self, train: ExampleSet | None, seed: int) -> nn.Module:
        if train:
            self._measure(train)
        sizes = self.assets["channels"], self.assets["usual_length"]
        features = FixedFeatures(*sizes, only_rocket=self.config.network == "rocket")
        if train:
            rows = evenly_spaced(len(train), EXAMPLES_TO_DRAW_FROM)
            features.draw([self._level(train[i].values) for i in rows], seed)
        return features

    def sketched_features(self, train: ExampleSet | None, seed: int) -> SketchedFeatures:
        """Make the fixed features, folded into few."""
        features: Any = self.fixed_features(train, seed)
        sketch = SketchedFeatures(features)
        if train:
            rows = evenly_spaced(len(train), EXAMPLES_FOR_STATISTICS)
            sketch.adapt([self._level(train[i].values) for i in rows], seed)
        return sketch

    def networks(self, train: ExampleSet | None) -> tuple[nn.Module, Any]:
        if train:
            self._measure(train)
        config = self.config
        channels = self.assets["channels"]
        standardiser = Standardiser(channels)
        if train:
            standardiser.fit(self._level(train[i].values) for i in evenly_spaced(len(train), 2000))
        kind: Network = "inception" if config.network == "inception" else "residual"
        encoder = SeriesEncoder(kind, 2 * channels, config.width, self.assets["halvings"])
        return standardiser, encoder

    def batch(
        self, examples: ExampleSet, generators: Generators, defer: bool = False
    ) -> TensorDict:
        series = [self._level(example.values) for example in examples]
        if generators and (strength := self.config.distortion):
            series = [distort(s, strength, rng) for s, rng in zip(series, generators, strict=True)]
        return pad_batch(series, coarsely=is_compiled())

    def augments(self, train: ExampleSet) -> bool:
        return bool(self.config.distortion)

    def _level(self, values: np.ndarray) -> np.ndarray:
        if self.config.standardise == "training":
            return values
        std = values.std(axis=0)
        return (values - values.mean(axis=0)) / np.where(std > 0, std, 1)

    def show(self, examples: Sequence[Example], titles: Sequence[str]) -> Sample:
        titled = dict(zip(titles, examples, strict=True))
        period = self.assets.get("period")
        spans = {}
        for title, example in titled.items():
            if example.window and self.assets.get("clock"):
                spans[title] = example.window.start, example.window.end
            elif period:
                spans[title] = "0", str(period * (example.length - 1))
        channels = self.channel_names if self.assets.get("channels", 1) > 1 else ()
        return Traces({title: example.values for title, example in titled.items()}, channels, spans)

    def thumbnail(self, example: Example) -> np.ndarray:
        picture = Image.new("RGB", (THUMBNAIL_SIDE, THUMBNAIL_SIDE), "white")
        values = example.values[evenly_spaced(example.length, 4 * THUMBNAIL_SIDE), :CHANNELS_DRAWN]
        heights = (values.max(0) - values) / np.ptp(values, axis=0).clip(min=1e-12)
        across = np.linspace(0, THUMBNAIL_SIDE - 1, len(values))
        for lane, channel in enumerate(np.nan_to_num(heights).T):
            down = (lane + 0.1 + 0.8 * channel) * THUMBNAIL_SIDE / values.shape[1]
            ImageDraw.Draw(picture).line(list(zip(across, down, strict=True)), "navy")
        return np.asarray(picture)

    @property
    def channel_names(self) -> list[str]:
        names = self.assets.get("channel_names") or list(self.assets.get("columns") or ())
        numbers = [f"channel {i + 1}" for i in range(self.assets["channels"])]
        return names if len(names) == len(numbers) else numbers

    def sizes(self, examples: ExampleSet) -> list[str]:
        lengths, channels = zip(*(example.values.shape for example in examples), strict=True)
        return [describe_range("length", lengths), describe_range("channels", channels)]

    def max_probe_rows(self, effort: str) -> int:
        return 6000 if effort == "quick" else 10_000  # series have ten times as many features

    def graph_input(self, model: nn.Module, options: ReaderOptions) -> GraphInput:
        reading = options.reading
        offsets = np.array(self.assets.get("offsets") or 0.0)
        return GraphInput(
            name="series",
            free_axes={0: "batch", 1: "time"},
            reader="read_series",
            about={
                "reader_options": replace(self.informed(options), keeps_order=True).about,
                "options": {
                    name: getattr(reading.options, name) for name in sorted(reading.inherited)
                },
                "profile": self.assets.get("profile"),
                "suffixes": list(SERIES.suffixes),
            },
            samples=self._sample_series(model),
            of_example=lambda example: example.values[None],
            front=InstanceScale() if self.config.standardise == "series" else nn.Identity(),
            as_inputs=lambda series: series.double().numpy() + offsets,
            precise=[buffer for name, buffer in model.named_buffers() if name.endswith("fourier")],
            has_many_operations=True,
        )

    def _sample_series(self, model: nn.Module) -> list[list[Tensor]]:
        """Generate random walks at the training data's scale, of its length and of others."""
        scale = next(part for part in model.modules() if isinstance(part, Standardiser))
        channels = self.assets["channels"]
        generator = torch.Generator().manual_seed(0)
        length = max(8, self.assets.get("usual_length") or self.assets.get("length") or 100)
        samples = []
        for count, points in ((2, 2 * length + 1), (1, length), (3, length - 3)):
            walks = InstanceScale()(
                torch.randn(count, points, channels, generator=generator).cumsum(1)
            )
            samples.append([scale.mean[:channels] + scale.spread[:channels] * walks])
        return samples

    def explain(self, example: Example, occlude: Callable[[], Occlusion]) -> Explanation:
        """Bridge each segment by a line. What a channel's level decides is shared out."""
        answer = occlude()
        (length, channels) = example.values.shape
        time_steps = int(np.clip(MAX_SERIES_CELLS // channels, 4, TIME_CELLS))
        grid = Grid.over(map(range, example.values.shape), (time_steps, channels))

        def hide(values: np.ndarray, rows: slice, channel: slice) -> None:
            sides = (
                values[max(0, rows.start - 3) : rows.start, channel],
                values[rows.stop : rows.stop + 3, channel],
            )
            ends = [side.mean(0) for side in sides if len(side)] or [values[:, channel].mean(0)]
            values[rows, channel] = np.linspace(ends[0], ends[-1], rows.stop - rows.start)

        importance = answer.importance(grid, (3, 1), hide)
        if channels > 1:
            levels = next(m for m in answer.model.modules() if isinstance(m, Standardiser)).mean
            flat = [
                np.where(np.arange(channels) == c, float(levels[c]), example.values)
                for c in range(channels)
            ]
            rest = answer.falls([values.astype(np.float32) for values in flat]) - importance.sum(0)
            importance += rest.clip(min=0) / len(importance)
        names = self.assets.get("channel_names") or list(self.assets.get("columns") or ())
        names = names if len(names) == channels else [str(c + 1) for c in range(channels)]
        window = example.window
        stamps = (
            [window.source.stamp(row) for row in window.places]
            if window and window.source
            else range(length)
        )

        def draw(figure: Any) -> None:
            drawn = sorted(np.argsort(-importance.sum(0), kind="stable")[:CHANNELS_DRAWN].tolist())
            panels = figure.subplots(len(drawn), 1, sharex=True, squeeze=False)[:, 0]
            for axes, channel in zip(panels, drawn, strict=True):
                axes.plot(example.values[:, channel], color="black", linewidth=1)
                axes.set_ylabel(names[channel][:20], parse_math=False, fontsize=9)
                for span, share in zip(pairwise(grid.down), importance[:, channel], strict=True):
                    axes.axvspan(
                        *span,
                        color="orangered",
                        linewidth=0,
                        alpha=0.6 * share / max(importance.max(), 1e-12),
                    )
            ticks = np.linspace(0, length - 1, 5).astype(int).tolist()
            panels[-1].set_xticks(
                ticks, [str(stamps[i]) for i in ticks], parse_math=False, fontsize=8
            )

        rows = [(stamps[start], stamps[stop - 1]) for start, stop in pairwise(grid.down)]
        inches = 8, 1.4 + 1.1 * min(channels, CHANNELS_DRAWN)
        return Explanation(
            example.title, answer, importance, rows, [(name,) for name in names], draw, inches
        )

    def is_long(self, examples: ExampleSet) -> bool:
        if any(example.window for example in examples):
            return super().is_long(examples)
        return (
            len(examples) == 1
            and examples[0].length >= LONG_RECORDING * self.assets["usual_length"]
        )

    def long_recordings(
        self,
        source: str | File,
        options: ReaderOptions,
        silence_db: float | None = None,
        force: bool = True,
    ) -> Iterator[LongRecording]:
        """Cut series as training did, but into windows that overlap by half or more."""
        window = options.window or self.assets["usual_length"]
        stride = min(options.stride or window, max(1, window // 2))
        options = replace(
            options, window=window, stride=stride, keeps_order=True, keeps_recordings=True
        )
        for examples in self.read(source, options).values():
            if not all(example.window for example in examples):
                where = source if isinstance(source, str) else source.name
                raise UserError(
                    f"{where} has a row for each series, and detect needs a row for each time "
                    "step of a long recording. Use predict."
                )
            if not force:
                self.check(examples)
            for _, windows in groupby(
                examples, lambda example: example.window and id(example.window.source)
            ):
                yield _logged(ExampleSet(windows))


def _logged(examples: ExampleSet) -> LongRecording:
    windows = [example.window for example in examples if example.window]
    recording = windows[0].source
    runs = [[windows[0].places]]
    for before, window in pairwise(windows):
        if window.places.start >= before.places.stop:  # across a gap in time
            runs.append([])
        runs[-1].append(window.places)
    values = recording.values
    scan = Scan(
        runs,
        [[(example, SERIES_MARGIN)] for example in examples],
        len(values),
        values[:: 1 + len(values) // OUTLINE_POINTS],
    )
    labelled = []
    first = 0
    for label, rows in groupby(recording.labels):
        places = range(first, first := first + len(list(rows)))
        labelled.append((places, label))
    return LongRecording(
        examples[0].name, recording.stamp, labelled, lambda: scan, has_label_on_each_row=True
    )
