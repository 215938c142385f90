"""`metrics.jsonl`, and the curves drawn from it."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.core.console import printable
from common.core.samples import Sample, add_legend, new_figure, to_png
from common.core.storage import json_numbers, replacing, write_file, writing

# Drawing logged metrics against the step.

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NOT_DRAWN = ("step", "train/epoch", "train/skipped_steps", "train/data_wait")
MAX_POINTS = 1000
MAX_HELD = 10_000
LINES_IN_A_PANEL = 10

Points = list[tuple[int, float]]
Panels = dict[str, dict[str, Points]]
"""A panel's title -> a curve's label -> its points."""


class Curves:
    """Each metric's points. A long curve is subsampled as it grows, so its cost stays the same."""

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.points: dict[str, Points] = {}
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        """Add a row of metrics."""
        for key, value in row.items():
            if key not in NOT_DRAWN and not key.startswith("test/") and value is not None:
                points = self.points.setdefault(key, [])
                points.append((row["step"], value))
                if len(points) > MAX_HELD:
                    points[:] = [(int(step), value) for step, value in _subsampled(points).tolist()]

    def by_split(self) -> Panels:
        """Return a panel for each metric, with training and validation together."""
        panels: Panels = {}
        for key, points in self.points.items():
            split, _, name = key.partition("/")
            panels.setdefault(name, {})[split] = points
        return panels


def curves_of(rows: Iterable[Mapping[str, Any]]) -> dict[str, Points]:
    """Return each metric's steps and values."""
    return Curves(rows).points


def panels_by_split(rows: Iterable[Mapping[str, Any]]) -> Panels:
    """Return the curves as panels, each with a line for every split."""
    return Curves(rows).by_split()


def draw(panels: Panels) -> bytes:
    """Draw the panels as a PNG, with the losses first and one colour for each label.

    A metric that was measured only once makes no curve, and is written out instead.
    """
    labels = sorted({label for curves in panels.values() for label in curves})
    titles = sorted(panels, key=lambda title: title.split("/")[-1] != "loss")
    once = [t for t in titles if all(len(points) == 1 for points in panels[t].values())]
    values = [
        (title, label, points[0][1]) for title in once for label, points in panels[title].items()
    ]
    lists = [values[i : i + LINES_IN_A_PANEL] for i in range(0, len(values), LINES_IN_A_PANEL)]
    drawn = [title for title in titles if title not in once]

    count = len(drawn) + len(lists)
    columns = min(4, count)
    rows = math.ceil(count / columns)
    legend = 0.25 * math.ceil(len(labels) / columns)
    height = 2.3 * rows + legend
    figure = new_figure(3.4 * columns, height, fit_layout=False)  # fitting takes seconds
    bottom = 0.46 / height
    top = 1 - (0.36 + legend) / height
    figure.subplots_adjust(0.2 / columns, bottom, 0.98, top, 0.3, 0.55)
    colours = {label: f"C{number % 10}" for number, label in enumerate(labels)}
    styles = {label: ("-", "--", ":")[number // 10 % 3] for number, label in enumerate(labels)}
    for place, title in enumerate(drawn, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for label, points in panels[title].items():
            marker = "o" if len(points) < 15 else ""
            style = f"{colours[label]}{marker}{styles[label]}"
            axes.plot(*_subsampled(points).T, style, markersize=4)
        axes.set_title(printable(title), fontsize=10, parse_math=False)
        axes.set_xlabel("step", fontsize=8, labelpad=1)
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.3)
    for place, entries in enumerate(lists, start=len(drawn) + 1):
        _write_values(figure.add_subplot(rows, columns, place), entries, colours)

    keys = [figure.axes[0].plot([], [], colours[label] + styles[label])[0] for label in labels]
    add_legend(figure, keys, labels, columns)
    return to_png(figure)


def _subsampled(points: Points) -> np.ndarray:
    """Return (points, 2). A long curve keeps the lowest and the highest point of each segment."""
    array = np.array(points, float)
    if len(array) <= MAX_POINTS:
        return array
    steps = array[:, 0] - array[:, 0].min()
    segments = (steps * (MAX_POINTS // 2) / (steps.max() + 1)).astype(int)
    order = np.lexsort((array[:, 1], segments))
    lasts = np.flatnonzero(np.diff(segments[order]))
    return array[np.unique([0, len(array) - 1, *order[[0, -1, *lasts, *(lasts + 1)]]])]


def _write_values(
    axes: "Axes", entries: list[tuple[str, str, float]], colours: Mapping[str, str]
) -> None:
    axes.set_axis_off()
    axes.set_title("measured once", fontsize=10)
    for line, (title, label, value) in enumerate(entries):
        height = 0.93 - 1.15 * line / LINES_IN_A_PANEL
        name = (
            printable(title)
            if len(title) <= 32
            else f"{printable(title[:31])}\N{HORIZONTAL ELLIPSIS}"
        )
        for left, side, text in ((-0.12, "left", name), (1.0, "right", f"{value:.4g}")):
            where = {"ha": side, "transform": axes.transAxes, "color": colours[label]}
            axes.text(left, height, text, where, fontsize=9, parse_math=False)


# `metrics.jsonl`, and the curves drawn from it.


class History:
    """The log of metrics. Opening it drops what a killed run logged after its checkpoint."""

    def __init__(self, run: Path, last_step: int) -> None:
        self.run = run
        self.path = run / "metrics.jsonl"
        self._curves = Curves()
        self._untrained: Mapping[str, Any] = {}
        with replacing(self.path) as partial, partial.open("wb") as file:
            for line, row in _lines(self.path):
                if last_step and row["step"] <= last_step:
                    file.write(line.rstrip() + b"\n")
                    self._note(row)
            file.flush()
            os.fsync(file.fileno())

    def _note(self, row: Mapping[str, Any]) -> None:
        self._curves.add(row)
        if row["step"] == 0 and not self._untrained:
            self._untrained = row

    def append(self, row: Mapping[str, float]) -> None:
        """Add a row to metrics.jsonl."""
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(json_numbers(row)) + "\n")
        self._note(json_numbers(row))

    def sync(self) -> None:
        """Flush the rows to the disk, so that a checkpoint is never ahead of them."""
        with writing(self.path), self.path.open("a") as file:
            os.fsync(file.fileno())

    def untrained(self) -> dict[str, float]:
        """Return what was measured before the first step, if anything."""
        row = self._untrained
        return {name: value for name, value in row.items() if "/" in name and value is not None}

    def draw(self, overview: Callable[[], Sample] | None = None) -> None:
        """Draw a panel for each metric, with training and validation together, or the overview."""
        if panels := self._curves.by_split():
            picture = overview().render() if overview else draw(panels)
            write_file(self.run / "samples" / "curves.png", picture)


def read_history(path: Path) -> list[dict[str, Any]]:
    """Read the whole rows of a file whose last line may be torn."""
    return list(each_row(path))


def each_row(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a metrics.jsonl."""
    return (row for _, row in _lines(path))


def _lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            yield line, row
