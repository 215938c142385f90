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
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.layout.assembly import MAIN_SPLITS
from common.data.reader_options import ReaderOptions
from common.data.sources.opening import open_source
from common.data.tables.numbers import ABSURD
from common.models.prediction import as_array, content_of
from common.series.io.examples import Series, SeriesSource, fill_gaps, read_examples
from common.series.io.files import SERIES

SIGNATURES = {b"\x93NUMPY": ".npy", b"PK": ".npz", b"PAR1": ".parquet"}
MAX_VALUES_HELD = 1 << 24


def read_series(
    source: str, options: ReaderOptions, channels: int | None = None
) -> dict[str, ExampleSet]:
    """Read each split's series as float32 (time, channels), with `channels` channels if given."""
    return read_source_of_series(source, replace(options, channels=channels))[0]


def read_source_of_series(
    source: str | File, options: ReaderOptions
) -> tuple[dict[str, ExampleSet], SeriesSource]:
    """Read what `--data` names, or a file at hand. Return its splits, and the facts about them."""

    def read() -> tuple[dict[str, ExampleSet], SeriesSource]:
        opened = (
            source if isinstance(source, File) else open_source(source, SERIES, options.reading)
        )
        found = read_examples(opened, options)
        parts = _into_parts(found.series, options)
        if not isinstance(source, File):  # which may be an upload, and must not reach the disk
            parts = {name: _mapped_if_large(part) for name, part in parts.items()}
        return parts, replace(found, series=[])

    return options.reading.once(("series", source, repr(options)), read)


def _mapped_if_large(examples: ExampleSet) -> ExampleSet:
    """Move many series into the cache, whose memory the processes share and the system reclaims."""
    if sum(example.size for example in examples) <= MAX_VALUES_HELD:
        return examples
    identity = f"series {digest_of([example.length for example in examples])}"
    digests = [example.digest for example in examples]
    arrays = computed_arrays(identity, digests, lambda: [example.values for example in examples])
    arrays = Arrays(arrays.path)  # which does not hold on to the series to make them again
    return ExampleSet(
        replace(example, _arrays=arrays, _index=i) for i, example in enumerate(examples)
    )


def _into_parts(series: Sequence[Series], options: ReaderOptions) -> dict[str, ExampleSet]:
    parts: dict[str, ExampleSet] = {}
    for trace in series:
        example = Example(
            trace.name, trace.label, trace.group, [trace.values], 0, window=trace.window
        )
        parts.setdefault("train" if options.keeps_order else trace.split, ExampleSet()).append(
            example
        )
    is_split = options.reading.is_training and len(parts) > 1
    for name in [name for name in parts if is_split and name not in MAIN_SPLITS]:
        count = len(parts.pop(name))
        notice(f"Left out {count:,} series that are no part of train, val or test ({name}).")
    return parts


def series_items(
    inputs: Any, read: Callable[[str | File], dict[str, ExampleSet]], assets: Mapping[str, Any]
) -> ExampleSet:
    """Return every series of one input or many. A file or a data frame may hold several."""
    is_numbers = isinstance(inputs, list | tuple) and bool(inputs) and isinstance(inputs[0], Real)
    is_whole = isinstance(inputs, str | bytes | Path | np.ndarray | Tensor) or hasattr(
        inputs, "iloc"
    )
    examples = ExampleSet()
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
            arrays = [fill_gaps(array, assets.get("offsets", ())) for array in arrays]
            parts = {"": ExampleSet(Example(name, {}, "", [values], 0) for values in arrays)}
        examples += [example for part in parts.values() for example in part]
    return examples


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
    return [values if values.shape[1] == channels else values.T for values in array]
