"""Drawing logged metrics against the step."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from common.core.samples import new_figure, to_png

NOT_DRAWN = ("step", "train/epoch", "train/skipped_steps", "train/data_wait")

Points = list[tuple[int, float]]
Panels = dict[str, dict[str, Points]]
"""A panel's title -> a curve's label -> its points."""


def curves_of(rows: Iterable[Mapping[str, Any]]) -> dict[str, Points]:
    curves: dict[str, Points] = {}
    for row in rows:
        for key, value in row.items():
            if key not in NOT_DRAWN and not key.startswith("test/") and value is not None:
                curves.setdefault(key, []).append((row["step"], value))
    return curves


def draw(panels: Panels) -> bytes:
    """Draw the panels as a PNG, with the losses first and one colour for each label."""
    labels = sorted({label for curves in panels.values() for label in curves})
    columns = min(4, len(panels))
    rows, legend = math.ceil(len(panels) / columns), 0.25 * math.ceil(len(labels) / columns)
    height = 2.3 * rows + legend
    figure = new_figure(3.4 * columns, height, fit_layout=False)  # fitting takes seconds
    bottom, top = 0.46 / height, 1 - (0.36 + legend) / height
    figure.subplots_adjust(0.2 / columns, bottom, 0.98, top, 0.3, 0.55)
    lines, titles = {}, sorted(panels, key=lambda title: title.split("/")[-1] != "loss")
    for place, title in enumerate(titles, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for label, points in panels[title].items():
            marker = "o" if len(points) < 15 else ""
            style = f"C{labels.index(label) % 10}{marker}-"
            (lines[label],) = axes.plot(*zip(*points, strict=True), style, markersize=4)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_xlabel("step", fontsize=8, labelpad=1)
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.3)
    keys = [lines[label] for label in labels]
    shown = figure.legend(keys, ["?"] * len(keys), loc="upper center", ncols=columns, frameon=False)
    # Set afterwards, since a legend drops labels that start with an underscore.
    for text, label in zip(shown.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return to_png(figure)
