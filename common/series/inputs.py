"""Series as examples: those of a source, and a program's arrays, data frames, paths or bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common.core.cache_folder import digest_of
from common.core.console import notice
from common.core.errors import WrongInput
from common.data.cache.arrow_files import Arrays
from common.data.cache.features import computed_arrays
from common.data.examples import Item, Labelled
from common.data.files.listing import File
from common.data.layout.assembly import MAIN_SPLITS
from common.data.reader_options import Hints
from common.data.sources.opening import open_source
from common.data.tables.numbers import ABSURD
from common.models.prediction import as_array, content_of
from common.series.io.examples import Series, SeriesSource, fill_gaps, read_examples
from common.series.io.files import SERIES

SIGNATURES = {b"\x93NUMPY": ".npy", b"PK": ".npz", b"PAR1": ".parquet"}
MOST_VALUES_HELD = 1 << 24


def read_series(source: str, hints: Hints, channels: int | None = None) -> dict[str, Labelled]:
    """Read each split's series as float32 (time, channels), with `channels` channels if given."""
    return read_source_of_series(source, replace(hints, channels=channels))[0]


def read_source_of_series(
    source: str | File, hints: Hints
) -> tuple[dict[str, Labelled], SeriesSource]:
    """Read what `--data` names, or a file at hand. Return its splits, and the facts about them."""

    def read() -> tuple[dict[str, Labelled], SeriesSource]:
        opened = source if isinstance(source, File) else open_source(source, SERIES, hints.reading)
        found = read_examples(opened, hints)
        parts = _into_parts(found.series, hints)
        if not isinstance(source, File):  # which may be an upload, and must not reach the disk
            parts = {name: _mapped_if_large(part) for name, part in parts.items()}
        return parts, replace(found, series=[])

    return hints.reading.once(("series", source, repr(hints)), read)


def _mapped_if_large(items: Labelled) -> Labelled:
    """Move many series into the cache, whose memory the processes share and the system reclaims."""
    if sum(item.size for item in items) <= MOST_VALUES_HELD:
        return items
    identity = f"series {digest_of([item.length for item in items])}"
    digests = [item.digest for item in items]
    arrays = computed_arrays(identity, digests, lambda: [item.values for item in items])
    arrays = Arrays(arrays.path)  # which does not hold on to the series to make them again
    return Labelled(replace(item, _arrays=arrays, _index=at) for at, item in enumerate(items))


def _into_parts(series: Sequence[Series], hints: Hints) -> dict[str, Labelled]:
    parts: dict[str, Labelled] = {}
    for own in series:
        item = Item(own.name, own.label, own.group, [own.values], 0, window=own.window)
        parts.setdefault("train" if hints.keeps_order else own.split, Labelled()).append(item)
    is_split = hints.reading.is_training and len(parts) > 1
    for name in [name for name in parts if is_split and name not in MAIN_SPLITS]:
        count = len(parts.pop(name))
        notice(f"Left out {count:,} series that are no part of train, val or test ({name}).")
    return parts


def series_items(
    inputs: Any, read: Callable[[str | File], dict[str, Labelled]], assets: Mapping[str, Any]
) -> Labelled:
    """Return every series of one input or many. A file or a data frame may hold several."""
    is_numbers = isinstance(inputs, list | tuple) and bool(inputs) and isinstance(inputs[0], Real)
    is_whole = isinstance(inputs, str | bytes | Path | np.ndarray | Tensor) or hasattr(
        inputs, "iloc"
    )
    items = Labelled()
    for number, source in enumerate([inputs] if is_numbers or is_whole else inputs):
        name = f"Input {number}"
        if hasattr(source, "columns"):
            has_clock = source.index.name or source.index.dtype.kind in "Mm"
            source = source.to_csv(index=bool(has_clock), index_label=source.index.name or "time")
            source = source.encode()
        if isinstance(source, str | Path):
            parts = read(str(source))
        elif (content := content_of(source)) is not None:
            parts = read(_in_memory(content, name))
        else:
            arrays = _from_array(source, assets["channels"], name)
            arrays = [fill_gaps(own, assets.get("offsets", ())) for own in arrays]
            parts = {"": Labelled(Item(name, {}, "", [values], 0) for values in arrays)}
        items += [item for part in parts.values() for item in part]
    return items


def _in_memory(content: bytes, name: str) -> File:
    suffix = next((s for start, s in SIGNATURES.items() if content.startswith(start)), ".csv")
    return File(name + suffix, name, "", lambda: content)


def _from_array(source: Any, channels: int, name: str) -> list[np.ndarray]:
    """Return (time, channels) series. Whichever axis fits the model holds the channels."""
    expected = "(time,) or (series, time)" if channels == 1 else f"(time, {channels})"
    expected += f", or (series, time, {channels}), for the model's {channels} channels"
    try:
        array = np.asarray(as_array(source), float)
    except (TypeError, ValueError):
        raise WrongInput(f"{name} is not an even array of numbers. Expected {expected}.") from None
    shape = array.shape
    if channels == 1 and (array.ndim == 1 or (array.ndim == 2 and shape[1] > 1)):
        array = array[..., None]
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3 or channels not in array.shape[1:] or not all(array.shape[1:]):
        raise WrongInput(f"{name} has the shape {shape}. Expected {expected}.")
    if (np.abs(array) >= ABSURD).any() or np.isnan(array).all((1, 2)).any():
        raise WrongInput(
            f"{name} has infinite values, or none. Expected numbers, with NaN for gaps."
        )
    return [own if own.shape[1] == channels else own.T for own in array]
