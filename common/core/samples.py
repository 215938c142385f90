"""Things for a person to look at or listen to. Only the main process renders them."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from common.core.console import notice
from common.core.csv_output import to_csv
from common.core.errors import first_line
from common.core.storage import write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sample(Protocol):
    """Something that can be written as one file of a run's `samples/`."""

    suffix: ClassVar[str]

    def render(self) -> bytes: ...


@dataclass(frozen=True)
class Sound:
    wave: np.ndarray
    sample_rate: int
    suffix: ClassVar[str] = ".wav"

    def render(self) -> bytes:
        import soundfile

        file = io.BytesIO()
        wave = np.nan_to_num(self.wave).clip(-1, 1)
        soundfile.write(file, wave, self.sample_rate, "PCM_16", format="WAV")
        return file.getvalue()


@dataclass(frozen=True)
class Spectrograms:
    """Titled (frames, mels) arrays, one above the other, on one colour scale."""

    panels: Mapping[str, np.ndarray]
    frames_per_second: float
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        figure = new_figure(7, 1.7 * len(self.panels))
        drawn = {title: own[:: 1 + len(own) // 10_000] for title, own in self.panels.items()}
        everything = np.concatenate(list(drawn.values()), dtype=np.float32)
        low, high = np.nan_to_num(everything).min(), np.nan_to_num(everything).max()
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
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        rows = -(-len(self.panels) // 2)
        figure = new_figure(10, 1.9 * rows, fit_layout=False)
        figure.subplots_adjust(0.06, 0.15 / rows, 0.98, 1 - 0.22 / rows, 0.15, 0.65)
        for place, (title, values) in enumerate(self.panels.items(), start=1):
            axes = figure.add_subplot(rows, 2, place)
            axes.plot(values, linewidth=1)
            axes.set_title(fill(title, 64, max_lines=2), loc="left", fontsize=9, parse_math=False)
            axes.tick_params(labelsize=8)
        return to_png(figure)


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


def write_samples(folder: Path, samples: Mapping[str, Sample]) -> dict[str, Path]:
    """Write each sample, and return the files. One that cannot be rendered is left out."""
    files = {}
    for title, sample in samples.items():
        try:
            content = sample.render()
        except Exception as error:
            notice(f"Warning: the sample {title} could not be made: {first_line(error)}.")
            continue
        files[title] = folder / f"{title}{sample.suffix}"
        write_file(files[title], content)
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
    file = io.BytesIO()
    with warnings.catch_warnings():  # a class name may be in a script that the font lacks
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png")
    return file.getvalue()
