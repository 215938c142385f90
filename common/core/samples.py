"""Things for a person to look at or listen to. Only the main process renders them."""

import io
import math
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


class Sample(Protocol):
    """Something that can be written as one file of a run's `samples/`."""

    suffix: ClassVar[str]

    def render(self) -> bytes: ...


@dataclass(frozen=True)
class Sound:
    """A wave to listen to, which is written as a WAV file."""

    wave: np.ndarray
    sample_rate: int
    comment: str = ""
    """For the file's metadata."""
    suffix: ClassVar[str] = ".wav"

    def render(self) -> bytes:
        import soundfile

        file = io.BytesIO()
        wave = np.nan_to_num(self.wave).clip(-1, 1)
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
        return to_csv(self.header, self.rows).encode(errors="backslashreplace")


def write_samples(
    folder: Path, samples: Mapping[str, Sample], write: Callable[[Path, bytes], None] = write_file
) -> dict[str, Path]:
    """Write each sample, and return the files. One that cannot be rendered is left out."""
    files = {}
    for title, sample in samples.items():
        try:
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
