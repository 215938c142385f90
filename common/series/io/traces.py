"""What every reader of series returns, and the usual names of its arrays and columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from common.core.errors import UserError
from common.data.reader_options import Window
from common.data.reading import RowLog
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


def each_usable(
    rows: Iterable[tuple[str, Callable[[], Trace]]], log: RowLog | None
) -> Iterator[Trace]:
    """Read each row, which comes with its place. With a log, the bad ones are passed over."""
    for number, (here, read) in enumerate(rows):
        if log is None:
            yield read()
            continue
        try:
            trace = read()
            check_values(trace.values, here)
        except UserError as error:
            log.problems.setdefault(here, str(error))
            continue
        log.are_named |= bool(trace.name)
        trace = replace(trace, name=trace.name or str(number))
        log.places[trace.name] = here.rstrip(",").rpartition(", ")[2]
        yield trace


def check_values(values: np.ndarray, where: str) -> None:
    """Refuse a series without values, or with an infinite one."""
    if np.isnan(values).all():
        raise UserError(f"{where} has no values. Remove it.")
    if (peak := max(-float(np.nanmin(values)), float(np.nanmax(values)))) > np.finfo(
        np.float32
    ).max:
        raise UserError(f"{where} has an infinite value, {peak:.3g}. Write NaN for a missing one.")
