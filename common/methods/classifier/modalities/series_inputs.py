"""Series as a program has them: arrays, data frames, paths or the bytes of a file."""

from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common.core.errors import WrongInput
from common.data.files.listing import File
from common.data.tables.outliers import ABSURD
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.modalities.series import SeriesModality
from common.models.prediction import as_array, content_of
from common.series.io.examples import fill_gaps
from common.series.io.hints import Hints

SIGNATURES = {b"\x93NUMPY": ".npy", b"PK": ".npz", b"PAR1": ".parquet"}


def series_items(inputs: Any, modality: SeriesModality, hints: Hints) -> Labelled:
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
            parts = modality.read(str(source), hints)
        elif (content := content_of(source)) is not None:
            parts = modality.read(_in_memory(content, name), hints)
        else:
            arrays = _from_array(source, modality.assets["channels"], name)
            arrays = [fill_gaps(own, modality.assets.get("offsets", ())) for own in arrays]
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
