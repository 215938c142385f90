"""Recordings with their events, drawn along time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from common.core.samples import new_figure, to_png
from common.methods.classifier.events.smoothing import UNKNOWN, Event

MOST_RECORDINGS, MOST_LABELS, TICKS = 8, 30, 7


@dataclass(frozen=True)
class Detected:
    """One recording's events."""

    name: str
    stamp: Callable[[int], str]
    events: Sequence[Event]
    length: int
    outline: np.ndarray
    scanned: int
    """How much of its length the model has been asked about."""

    def times(self, event: Event) -> tuple[str, str]:
        return self.stamp(event.places.start), self.stamp(event.places[-1])

    @property
    def labels(self) -> list[str]:
        return sorted({event.label for event in self.events})[:MOST_LABELS]


def coverage(recordings: Sequence[Detected]) -> str:
    """Say how much of the recordings has no class."""
    length = max(1, sum(recording.length for recording in recordings))
    skipped = 1 - sum(recording.scanned for recording in recordings) / length
    events = (event for recording in recordings for event in recording.events)
    unknown = sum(len(event.places) for event in events if event.label == UNKNOWN) / length
    return (
        f"Of the whole length, {max(0, skipped):.0%} was left out as silence or gaps, and "
        f"{unknown:.0%} is listed as {UNKNOWN}."
    )


@dataclass(frozen=True)
class Timeline:
    recordings: Sequence[Detected]
    unit: str
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        shown = self.recordings[:MOST_RECORDINGS]
        heights = [h for own in shown for h in (1.0, 0.3 + 0.22 * len(own.labels))]
        figure = new_figure(13, sum(heights) + 0.8 * len(shown))
        panels = figure.subplots(len(heights), 1, height_ratios=heights)
        for recording, signal, lanes in zip(shown, panels[::2], panels[1::2], strict=True):
            length, outline = max(1, recording.length), recording.outline
            signal.plot(np.linspace(0, length, len(outline)), outline, linewidth=0.6)
            signal.set(xlim=(0, length), xticks=[], ylabel=self.unit)
            signal.set_title(recording.name[-100:], loc="left", fontsize=10, parse_math=False)
            _draw_events(lanes, recording)
        return to_png(figure)


def _draw_events(axes: Any, recording: Detected) -> None:
    labels, length = recording.labels, max(1, recording.length)
    for lane, label in enumerate(labels):
        spans = [(e.places.start, len(e.places)) for e in recording.events if e.label == label]
        axes.broken_barh(spans, (lane - 0.4, 0.8), color=f"C{lane % 10}")
    ticks = np.linspace(0, length - 1, TICKS).astype(int).tolist()
    axes.set(xlim=(0, length), ylim=(max(1, len(labels)) - 0.4, -0.6))
    axes.set_xticks(ticks, map(recording.stamp, ticks), parse_math=False, fontsize=8)
    axes.set_yticks(
        range(len(labels)), [name[:30] for name in labels], parse_math=False, fontsize=8
    )
    axes.grid(axis="y", alpha=0.2)
