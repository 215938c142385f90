"""How each kind of example is hidden part by part, and how its parts are named and drawn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, ClassVar

import numpy as np

from common.core.errors import UserError
from common.core.samples import new_figure, to_png
from common.methods.classifier.data.items import Item
from common.methods.classifier.explaining.occlusion import Answer, Grid
from common.methods.classifier.modalities.audio import AudioModality
from common.methods.classifier.modalities.images import ImageModality
from common.methods.classifier.predictor import ClassifierPredictor
from common.series.encoders import Standardiser
from common.vision.data.files import open_image

IMAGE_CELLS, SOUND_CELLS, MOMENTS, MOST_SERIES_CELLS = (7, 7), (10, 8), 24, 240
LONGEST_SECONDS, CHANNELS_DRAWN = 60, 8
PLACE_COLUMNS = {
    "images": ("top", "bottom", "left", "right"),
    "audio": ("start", "end", "low_hz", "high_hz"),
    "series": ("start", "end", "channel"),
}


@dataclass(frozen=True)
class Explanation:
    name: str
    answer: Answer
    importance: np.ndarray
    """(rows, columns) of cells."""
    rows: Sequence[Sequence[object]]
    columns: Sequence[Sequence[object]]
    """Where each row and each column of cells lies, as `PLACE_COLUMNS` has it."""
    draw: Callable[[Any], None]
    inches: tuple[float, float]
    suffix: ClassVar[str] = ".png"

    def cells(self) -> Iterator[tuple[object, ...]]:
        """Yield each cell's place and its share of the importance, the highest first."""
        places = list(product(self.rows, self.columns))
        shares = self.importance.ravel() / max(self.importance.sum(), 1e-12)
        for at in np.argsort(-shares, kind="stable"):
            yield *places[at][0], *places[at][1], float(shares[at])

    def render(self, is_titled: bool = True) -> bytes:
        figure = new_figure(*self.inches)
        if is_titled:
            title = f"{self.answer.title[:60]}\n{self.name[-60:]}"
            figure.suptitle(title, fontsize=10, parse_math=False)
        self.draw(figure)
        return to_png(figure)


def explanation_of(predictor: ClassifierPredictor, item: Item) -> Explanation:
    if isinstance(predictor.modality, ImageModality):
        return _of_image(predictor, predictor.modality, item)
    if isinstance(predictor.modality, AudioModality):
        return _of_sound(predictor, predictor.modality, item)
    return _of_series(predictor, item)


def _veil(axes: Any, importance: np.ndarray, extent: Sequence[float], origin: str) -> None:
    """Whiten what did not matter."""
    veil = np.ones((*importance.shape, 4))
    veil[..., 3] = 0.85 * (1 - importance / max(importance.max(), 1e-12))
    axes.imshow(
        veil, extent=extent, origin=origin, aspect=axes.get_aspect(), interpolation="bilinear"
    )


def _of_image(predictor: ClassifierPredictor, modality: ImageModality, item: Item) -> Explanation:
    assert item.file
    answer, fit, frame = (
        Answer(predictor, item),
        modality.framing.fit,
        np.array(item.values.shape[:2]),
    )
    size = np.array(open_image(item.file.content()).size[::-1])
    scales = frame / size if fit == "squash" else {"whole": min, "crop": max}[fit](frame / size)
    margins = (frame - size * scales) / 2
    seen = np.maximum(margins, (frame - modality.framing.shape[:2]) // 2).astype(int)
    grid = Grid.over(map(range, seen, frame - seen), IMAGE_CELLS)
    shown = item.values[grid.down[0] : grid.down[-1], grid.across[0] : grid.across[-1]]
    colour = np.median(shown, axis=(0, 1))

    def hide(values: np.ndarray, down: slice, across: slice) -> None:
        values[down, across] = colour

    importance = answer.importance(grid, (2, 2), hide)
    down, across = (
        ((np.array(edges) - margin) / scale).clip(0, most).round().astype(int).tolist()
        for edges, margin, scale, most in zip(
            (grid.down, grid.across), margins, scales * np.ones(2), size, strict=True
        )
    )

    def draw(figure: Any) -> None:
        extent = across[0], across[-1], down[-1], down[0]
        for axes in (panels := figure.subplots(1, 2)):
            axes.imshow(shown, extent=extent)
            axes.set_axis_off()
        _veil(panels[1], importance, extent, "upper")

    return Explanation(
        item.title, answer, importance, [*pairwise(down)], [*pairwise(across)], draw, (7, 4)
    )


def _of_sound(predictor: ClassifierPredictor, modality: AudioModality, item: Item) -> Explanation:
    mels, rate = item.values, modality.frames_per_second
    if len(mels) > LONGEST_SECONDS * rate / modality.slow_down:
        raise UserError(f"{item.title} is too long to explain at once. Give --window, such as 5.")
    answer, grid = Answer(predictor, item), Grid.over(map(range, mels.shape), SOUND_CELLS)
    quiet = np.percentile(mels.astype(np.float32), 25)

    def hide(values: np.ndarray, frames: slice, bands: slice) -> None:
        values[frames, bands] = np.minimum(values[frames, bands], quiet)

    importance, first = (
        answer.importance(grid, (2, 2), hide),
        item.window.places.start if item.window else 0,
    )
    seconds = ((first + np.array(grid.down)) / rate).round(2).tolist()
    hertz = modality.hertz(np.array(grid.across) / mels.shape[1]).round().astype(int).tolist()

    def draw(figure: Any) -> None:
        extent = seconds[0], seconds[-1], 0, mels.shape[1]
        for axes in (panels := figure.subplots(2, 1, sharex=True)):
            axes.imshow(
                mels.T.astype(np.float32), "magma", origin="lower", aspect="auto", extent=extent
            )
            axes.set_yticks(grid.across[::2], hertz[::2])
            axes.set_ylabel("Hz")
        _veil(panels[1], importance.T, extent, "lower")
        panels[1].set_xlabel("seconds")

    return Explanation(
        item.title, answer, importance, [*pairwise(seconds)], [*pairwise(hertz)], draw, (8, 5)
    )


def _of_series(predictor: ClassifierPredictor, item: Item) -> Explanation:
    """Bridge each stretch by a line. What else a channel decides, as by its level, is spread."""
    answer, (length, channels) = Answer(predictor, item), item.values.shape
    moments = int(np.clip(MOST_SERIES_CELLS // channels, 4, MOMENTS))
    grid = Grid.over(map(range, item.values.shape), (moments, channels))

    def hide(values: np.ndarray, rows: slice, channel: slice) -> None:
        sides = (
            values[max(0, rows.start - 3) : rows.start, channel],
            values[rows.stop : rows.stop + 3, channel],
        )
        ends = [side.mean(0) for side in sides if len(side)] or [values[:, channel].mean(0)]
        values[rows, channel] = np.linspace(ends[0], ends[-1], rows.stop - rows.start)

    importance = answer.importance(grid, (3, 1), hide)
    if channels > 1:
        levels = next(m for m in predictor.model.modules() if isinstance(m, Standardiser)).mean
        flat = [
            np.where(np.arange(channels) == c, float(levels[c]), item.values)
            for c in range(channels)
        ]
        rest = answer.falls([own.astype(np.float32) for own in flat]) - importance.sum(0)
        importance += rest.clip(min=0) / len(importance)
    names = predictor.assets.get("channel_names") or list(predictor.assets.get("columns") or ())
    names = names if len(names) == channels else [str(c + 1) for c in range(channels)]
    window = item.window
    stamps = (
        [window.source.stamp(row) for row in window.places]
        if window and window.source
        else range(length)
    )

    def draw(figure: Any) -> None:
        drawn = sorted(np.argsort(-importance.sum(0), kind="stable")[:CHANNELS_DRAWN].tolist())
        panels = figure.subplots(len(drawn), 1, sharex=True, squeeze=False)[:, 0]
        for axes, channel in zip(panels, drawn, strict=True):
            axes.plot(item.values[:, channel], color="black", linewidth=1)
            axes.set_ylabel(names[channel][:20], parse_math=False, fontsize=9)
            for span, own in zip(pairwise(grid.down), importance[:, channel], strict=True):
                axes.axvspan(
                    *span,
                    color="orangered",
                    linewidth=0,
                    alpha=0.6 * own / max(importance.max(), 1e-12),
                )
        ticks = np.linspace(0, length - 1, 5).astype(int).tolist()
        panels[-1].set_xticks(
            ticks, [str(stamps[at]) for at in ticks], parse_math=False, fontsize=8
        )

    rows = [(stamps[start], stamps[stop - 1]) for start, stop in pairwise(grid.down)]
    inches = 8, 1.4 + 1.1 * min(channels, CHANNELS_DRAWN)
    return Explanation(
        item.title, answer, importance, rows, [(name,) for name in names], draw, inches
    )
