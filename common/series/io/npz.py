"""Series in NumPy's `.npz` and `.npy` files: many to a file, or one."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tokenize import TokenError
from typing import Any

import numpy as np

from common.core.errors import UserError, first_few, first_line
from common.data.cells import column_key, find_column
from common.data.files.archives import ZIP_ERRORS, check_unpacked_size
from common.data.reader_options import ReaderOptions
from common.data.rows import SPLITS
from common.data.tables.labels import Label, from_cell, from_weights
from common.series.io.traces import (
    GROUP_KEYS,
    INPUT_KEYS,
    LABEL_KEYS,
    NAME_KEYS,
    Trace,
)

CLASS_KEYS = ("class_names", "label_names", "classes")

NamedArrays = dict[str, np.ndarray]


def read_npz(content: bytes, where: str, options: ReaderOptions) -> Iterator[Trace]:
    """Yield an NPZ's series. Keys such as `x_train` are splits, unless `--input-key` names one."""
    return read_arrays(_arrays(content, where), where, options)


def read_npy(content: bytes, where: str, options: ReaderOptions) -> Iterator[Trace]:
    """Read the series in a .npy file."""
    return read_arrays({"x": load_npy(content, where)}, where, options)


def load_npy(content: bytes, where: str) -> np.ndarray:
    """Load a .npy file's array, without running any pickle."""
    with _loading(where, "NPY"):
        return np.lib.format.read_array(io.BytesIO(content))


def read_arrays(arrays: NamedArrays, where: str, options: ReaderOptions) -> Iterator[Trace]:
    """Yield the series of named arrays, sorted into splits by the words of their names."""
    splits: dict[str, NamedArrays] = {}
    if column_key(options.input_key or "") in arrays:
        yield from _traces(arrays, where, options, "")
        return
    for key in list(arrays):
        words = key.split("_")
        if len(words) > 1 and (word := next((w for w in words if w in SPLITS), None)):
            words.remove(word)
            splits.setdefault(SPLITS[word], {})["_".join(words)] = arrays.pop(key)
    for split, split_arrays in (splits or {"": {}}).items():
        yield from _traces(arrays | split_arrays, where, options, split)


def _arrays(content: bytes, where: str) -> NamedArrays:
    with _loading(where, "NPZ"), np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
        assert archive.zip is not None
        check_unpacked_size(archive.zip, len(content), where)
        return {column_key(key): np.asarray(archive[key]) for key in archive.files}


@contextmanager
def _loading(where: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, SyntaxError, TokenError, *ZIP_ERRORS) as error:
        if "pickle" in str(error):
            raise UserError(
                f"{where} holds Python objects, and loading those could run code. Save labels as "
                "an array of str, and pad series of unequal length with NaN."
            ) from None
        raise UserError(
            f"{where} is not a whole {kind} file ({first_line(error)}). Save it again."
        ) from None


def _traces(arrays: NamedArrays, where: str, options: ReaderOptions, split: str) -> Iterator[Trace]:
    keys = list(arrays)
    default_keys = [key for key in LABEL_KEYS if key != "classes" or "y" not in keys]
    label = options.key("--label-key", options.label_key, keys, default_keys, where)
    group = options.group(keys, [label], lambda key: arrays[key].ravel().tolist(), where)
    naming = find_column((key for key in keys if key != label), CLASS_KEYS)
    name = find_column(keys, (*NAME_KEYS, "file_names"))
    rest = [key for key in keys if key not in (group, label, naming, name, *GROUP_KEYS)]
    signal = options.key("--input-key", options.input_key, keys, INPUT_KEYS, where)
    signal = signal or _only_signal(arrays, rest, where)
    x = arrays[signal]
    if x.dtype.kind not in "fiub" or not 1 <= x.ndim <= 3:
        raise UserError(
            f"{signal} in {where} is {x.dtype} of shape {x.shape}. It must hold numbers, as "
            "(series, time) or (series, channels, time). Check --input-key."
        )
    beside = [key for key in rest if key != signal and arrays[key].shape[:1] == x.shape[:1]]
    if not label and not options.is_trained and x.ndim > 1 and len(beside) == 1:
        label = beside[0]

    if unused := [key for key in keys if key not in (signal, label, group, name, naming)]:
        options.reading.note(f"Not used: the arrays {first_few(unused, 12)}.")
    if label:
        options.reading.report.label_name = options.reading.report.label_name or label
        options.reading.note(f"Classes: the array {label}; series: the array {signal}.")
    is_single = x.ndim == 1 or bool(label and x.ndim == 2 and not arrays[label].ndim)
    count = 1 if is_single else len(x)
    rows = NamedArrays()
    for key in filter(None, (signal, label, group, name)):
        array = arrays[key][None] if is_single else arrays[key]
        rows[key] = array if array.ndim else np.broadcast_to(array, count)
        if len(rows[key]) != count:
            raise UserError(
                f"{where} has {count} series in {signal}, but {len(array)} rows in {key}. Give "
                "each series one, along the first axis."
            )
    classes = [_text(value) for value in arrays[naming].flat] if naming else None
    for index, values in enumerate(rows[signal]):
        here = f"{where}, row {index},"
        yield Trace(
            here,
            np.atleast_2d(values),
            _label(rows[label][index], classes, here, options) if label else {},
            _text(rows[name][index]) if name else "",
            _text(rows[group][index]) if group else "",
            split,
            may_turn=values.ndim == 2,
        )


def _only_signal(arrays: NamedArrays, keys: Sequence[str], where: str) -> str:
    numeric = [key for key in keys if arrays[key].dtype.kind in "fiu" and arrays[key].ndim]
    found = [key for key in numeric if arrays[key].ndim > 1] or numeric
    if len(found) != 1:
        held = [f"{key} {array.shape}" for key, array in arrays.items()]
        raise UserError(
            f"{where} holds {first_few(held, 10) or 'nothing'}. Name the signals with --input-key "
            f"and the labels with --label-key."
        )
    return found[0]


def _label(
    value: np.ndarray, classes: Sequence[str] | None, where: str, options: ReaderOptions
) -> Label:
    if value.dtype.kind in "US":
        cells = (from_cell(_text(cell), options.certain_separators) for cell in np.ravel(value))
        return {name: 1.0 for cell in cells for name in cell}
    if value.dtype.kind not in "fiub" or value.ndim > 1:
        raise UserError(f"{where} has labels that are not classes or weights. Check --label-key.")
    if value.size != 1:
        if classes and len(classes) != value.size:
            raise UserError(f"{where} has {value.size} labels for {len(classes)} class names.")
        names = classes or [str(n) for n in range(value.size)]
        return from_weights(names, value.tolist(), where, options.are_numbers)
    name = _text(np.ravel(value)[0])
    if classes and name and name not in classes:
        if not name.isdecimal() or int(name) >= len(classes):
            raise UserError(f"{where} has the label {name}, but {len(classes)} class names.")
        name = classes[int(name)]
    return {name: 1.0} if name else {}


def _text(value: Any) -> str:
    value = np.asarray(value).tolist()
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.15g}"
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
