"""What every reader of series returns, and the usual names of its arrays and columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from common.data.reader_options import Window
from common.data.tables.labels import LABEL_COLUMNS, Label

INPUT_KEYS = ("x", "signals", "signal", "traces", "trace", "series", "data", "inputs", "values")
LABEL_KEYS = (*LABEL_COLUMNS, "targets", "y")
NAME_KEYS = ("name", "names", "id", "ids", "file_name", "sample_id", "trace_id", "series_id")
GROUP_KEYS = ("patient", "patient_id", "subject", "subject_id", "cell", "cell_id", "group")


@dataclass(frozen=True)
class Trace:
    """One series as a file holds it, with its label."""

    where: str
    """How a message names it."""
    values: np.ndarray
    """(channels, time), with NaN where a value is missing."""
    label: Label
    name: str = ""
    group: str = ""
    split: str = ""
    may_turn: bool = False
    """The file does not say which axis is time, so `values` may be (time, channels)."""
    window: Window | None = None
    columns: Mapping[str, Sequence[str]] | None = None
    """The columns that each channel was read from, by their stem."""


def stacked(channels: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    """Stack channels of any lengths into (channels, time), padded with NaN."""
    values = np.full((len(channels), max(map(len, channels), default=0)), np.nan)
    for row, channel in zip(values, channels, strict=True):
        row[: len(channel)] = channel
    return values
