"""Things for a person to look at or listen to. Only the main process renders them."""

import io
import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from common.core.console import notice, printable
from common.core.csv_output import to_csv
from common.core.errors import first_line
from common.core.storage import write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_CHANNELS_NAMED = 10
"""There are no more colours."""
MIN_PICTURE_SIDE = 512
"""A smaller picture is enlarged by a whole factor."""
CHANNELS = (1, 3, 4)
IN_A_TABLE = "mistake-"
"""How the names begin of the pictures and sounds in a table of mistakes."""


class Sample(Protocol):
    """Something that can be written as one file of a run's `samples/`."""

    suffix: ClassVar[str]

    def render(self) -> bytes: ...


def _as_array(values: Any) -> np.ndarray:
    if not hasattr(values, "detach"):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.is_floating_point() else values).numpy()


@dataclass(frozen=True)
class Picture:
    """A picture, or several in a grid, which is written as a PNG file."""

    images: Any
    """A PIL image, or an array or a tensor with any channels first or last; or several of those.

    Floats are taken to run from 0 to 1, else from -1 to 1, and else from their least to their most.
    """
    columns: int | None = None
    """By default the grid is about square."""
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        from PIL import Image

        tiles = self._tiles()
        columns = min(len(tiles), self.columns or math.ceil(math.sqrt(len(tiles))))
        gap = int(len(tiles) > 1)
        height, width = (max(tile.shape[axis] for tile in tiles) + gap for axis in (0, 1))
        size = columns * width - gap, math.ceil(len(tiles) / columns) * height - gap
        grid = Image.new("RGB", size, "grey")
        for number, tile in enumerate(tiles):
            row, column = divmod(number, columns)
            grid.paste(Image.fromarray(tile), (column * width, row * height))
        if (zoom := MIN_PICTURE_SIDE // max(size)) > 1:
            grid = grid.resize((zoom * size[0], zoom * size[1]), Image.Resampling.NEAREST)
        grid.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def _tiles(self) -> list[np.ndarray]:
        """Return each picture as uint8 (height, width, 3). All floats share one scale."""
        images = self.images
        shape = list(getattr(images, "shape", ()))
        are_grey_ones = len(shape) == 3 and not {shape[0], shape[2]} & {*CHANNELS}
        if not (isinstance(images, list | tuple) or len(shape) == 4 or are_grey_ones):
            images = [images]
        arrays = [_channels_last(image) for image in images]
        floats = [np.nan_to_num(array) for array in arrays if array.dtype != np.uint8]
        low = min((float(array.min()) for array in floats), default=0)
        high = max((float(array.max()) for array in floats), default=1)
        if low >= -1 and high <= 1:
            low, high = (0, 1) if low >= 0 else (-1, 1)

        def scaled(array: np.ndarray) -> np.ndarray:
            shares = (np.nan_to_num(array).astype(float) - low) / max(high - low, 1e-12)
            return (255 * shares).round().astype(np.uint8)

        return [array if array.dtype == np.uint8 else scaled(array) for array in arrays]


def _channels_last(image: Any) -> np.ndarray:
    array = np.asarray(image.convert("RGB")) if hasattr(image, "convert") else _as_array(image)
    if array.ndim == 3 and array.shape[2] not in CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] not in CHANNELS:
        raise ValueError(
            f"an array of the shape {array.shape} is no picture. Give a wave as (wave, sample rate)"
        )
    array = np.atleast_3d(array)
    return array.repeat(3, axis=2) if array.shape[2] == 1 else array[..., :3]


@dataclass(frozen=True)
class Plot:
    """A matplotlib figure, which is written as a PNG file."""

    figure: "Figure"
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        content = to_png(self.figure)
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(self.figure)  # or it would keep the figure of every validation
        return content


@dataclass(frozen=True)
class Sound:
    """A wave to listen to, which is written as a WAV file."""

    wave: Any
    """An array or a tensor from -1 to 1: (samples,), or with channels on either axis."""
    sample_rate: int
    comment: str = ""
    """For the file's metadata."""
    suffix: ClassVar[str] = ".wav"

    def render(self) -> bytes:
        import soundfile

        file = io.BytesIO()
        wave = np.nan_to_num(_as_array(self.wave)).clip(-1, 1)
        if wave.ndim > 1 and wave.shape[0] < wave.shape[1]:
            wave = wave.T
        channels = wave.shape[1] if wave.ndim > 1 else 1
        with soundfile.SoundFile(
            file, "w", self.sample_rate, channels, "PCM_16", format="WAV"
        ) as sound:
            if self.comment:
                sound.comment = self.comment
            sound.write(wave)
        return file.getvalue()


@dataclass(frozen=True)
class Spectrograms:
    """Titled (frames, mels) arrays, one above the other, on one colour scale."""

    panels: Mapping[str, np.ndarray]
    frames_per_second: float
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        figure = new_figure(7, 1.7 * len(self.panels))
        drawn = {title: panel[:: 1 + len(panel) // 10_000] for title, panel in self.panels.items()}
        everything = np.concatenate(list(drawn.values()), dtype=np.float32)
        low = np.nan_to_num(everything).min()
        high = np.nan_to_num(everything).max()
        for row, (title, mels) in enumerate(self.panels.items(), start=1):
            axes = figure.add_subplot(len(self.panels), 1, row)
            extent = (0, len(mels) / self.frames_per_second, 0, mels.shape[1])
            axes.imshow(
                drawn[title].T,
                "magma",
                origin="lower",
                aspect="auto",
                extent=extent,
                clim=(low, high),
            )
            axes.set_title(fill(title, 80, max_lines=2), loc="left", fontsize=10, parse_math=False)
            axes.set_ylabel("mel")
        figure.supxlabel("seconds", fontsize=10)
        return to_png(figure)


@dataclass(frozen=True)
class Traces:
    """Titled (time, channels) arrays, two to a row."""

    panels: Mapping[str, np.ndarray]
    channels: Sequence[str] = ()
    spans: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """A title -> the times of its first and its last row. Without them, the rows are counted."""
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        rows = -(-len(self.panels) // 2)
        names = [name[:20] for name in self.channels[:MAX_CHANNELS_NAMED]]
        height = 2.0 * rows + (legend := 0.25 * math.ceil(len(names) / 5))
        figure = new_figure(10, height, fit_layout=False)
        figure.subplots_adjust(0.06, 0.42 / height, 0.98, 1 - (0.42 + legend) / height, 0.15, 0.8)
        for place, (title, values) in enumerate(self.panels.items(), start=1):
            axes = figure.add_subplot(rows, 2, place)
            lines = _plot_in_time(axes, values, self.spans.get(title))
            if names and place == 1:
                add_legend(figure, lines[: len(names)], names, 5)
            axes.set_title(fill(title, 64, max_lines=2), loc="left", fontsize=9, parse_math=False)
            axes.tick_params(labelsize=8)
        return to_png(figure)


def _plot_in_time(axes: Any, values: np.ndarray, span: tuple[str, str] | None) -> list[Any]:
    axes.set_xlabel("time" if span else "row", fontsize=8, labelpad=1)
    try:
        first, last = map(float, span or (0, len(values) - 1))
    except ValueError:  # dates
        first = 0
        last = len(values) - 1
        axes.set_xticks([first, last], span, parse_math=False)
        for text, side in zip(axes.get_xticklabels(), ("left", "right"), strict=False):
            text.set_horizontalalignment(side)
    return axes.plot(np.linspace(first, last, len(values)), values, linewidth=1)


def add_legend(figure: "Figure", keys: Sequence[Any], labels: Sequence[str], columns: int) -> None:
    """Add a legend whose labels stay plain text."""
    shown = figure.legend(keys, ["?"] * len(keys), loc="upper center", ncols=columns, frameon=False)
    # Set afterwards, since a legend drops labels that start with an underscore.
    for text, label in zip(shown.get_texts(), labels, strict=True):
        text.set(text=printable(label), parse_math=False)


@dataclass(frozen=True)
class Message:
    """Stands in for a picture that has nothing to show."""

    text: str
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        figure = new_figure(4, 0.6)
        figure.text(0.5, 0.5, self.text, ha="center", va="center", parse_math=False)
        return to_png(figure)


@dataclass(frozen=True)
class Table:
    """Rows of cells. In W&B, a cell that names another sample's file shows that sample."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    suffix: ClassVar[str] = ".csv"

    def render(self) -> bytes:
        rows = ([_plain(cell) for cell in row] for row in self.rows)
        return to_csv(self.header, rows).encode(errors="backslashreplace")


def _plain(cell: Any) -> object:
    """Take the number out of a tensor that has only one."""
    return cell.item() if hasattr(cell, "detach") and cell.numel() == 1 else cell


def as_sample(value: Any) -> Sample:
    """Take a sample as people have it.

    That is a picture as `Picture` takes it, `(wave, sample rate)`, a matplotlib figure, a data
    frame, a list of dicts, or a text.
    """
    if hasattr(value, "render"):
        return value
    if hasattr(value, "savefig"):
        return Plot(value)
    if hasattr(value, "itertuples"):
        return Table(list(value.columns), list(value.itertuples(index=False)))
    if isinstance(value, str):
        return Table(["text"], [[value]])
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], int):
        return Sound(*value)
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        header = list({name: None for row in value for name in row})
        return Table(header, [[row.get(name, "") for name in header] for row in value])
    return Picture(value)


def write_samples(
    folder: Path, samples: Mapping[str, Any], write: Callable[[Path, bytes], None] = write_file
) -> dict[str, Path]:
    """Write each sample, and return the files. One that cannot be rendered is left out."""
    files = {}
    for name, value in samples.items():
        title = name.replace("/", "-")
        try:
            sample = as_sample(value)
            content = sample.render()
        except Exception as error:
            notice(f"Warning: the sample {title} could not be made: {first_line(error)}.")
            continue
        files[title] = folder / f"{title}{sample.suffix}"
        write(files[title], content)
    return files


def optional_samples(make: Callable[[], Mapping[str, Sample]]) -> Mapping[str, Sample]:
    """Return what `make` gives, or nothing if it fails: samples are never worth a run."""
    try:
        return make()
    except Exception as error:
        notice(f"Warning: the samples could not be made: {first_line(error)}.")
        return {}


def new_figure(width_inches: float, height_inches: float, fit_layout: bool = True) -> "Figure":
    """Make a figure that needs no screen and leaves pyplot's state alone."""
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), 100, layout="constrained" if fit_layout else None)


def to_png(figure: "Figure") -> bytes:
    """Render a matplotlib figure as a PNG."""
    file = io.BytesIO()
    with warnings.catch_warnings():  # a class name may be in a script that the font lacks
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png")
    return file.getvalue()
