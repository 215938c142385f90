"""Parquet files and Arrow tables: the limit on what they unpack to, and their cells as text."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from common.core.errors import UserError
from common.data.cells import Header, as_text
from common.data.files.archives import ALWAYS_UNPACKED_BYTES, MAX_EXPANSION

# The limit on what a Parquet file unpacks to, checked before it is unpacked.

VALUE_BYTES = 8
MAX_DICTIONARY_BYTES = 1 << 22
"""Writers give up on a dictionary at about 1 MB."""


def check_parquet_size(source: str | bytes, where: str, remedy: str = "") -> None:
    """Refuse a file, given by its path or its content. A damaged one is left to its reader."""
    size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
    limit = max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * size)
    unpacked = 0
    with suppress(pa.ArrowException, OSError, ValueError):
        unpacked = _unpacked_size(source, limit)
    if unpacked > limit:
        raise UserError(
            f"{where} unpacks to {unpacked / 1e9:,.1f} GB or more. The limit is {MAX_EXPANSION} "
            f"times its own size, or {ALWAYS_UNPACKED_BYTES / 1e9:g} GB. If you trust it, save it "
            f"in parts{remedy}."
        )


def _unpacked_size(source: str | bytes, limit: int) -> int:
    from pyarrow import parquet

    file = pa.BufferReader(source) if isinstance(source, bytes) else source
    about = parquet.read_metadata(file)
    chunks = [
        (group, about.row_group(group).column(column))
        for group in range(about.num_row_groups)
        for column in range(about.num_columns)
    ]
    size = sum(max(c.total_uncompressed_size, VALUE_BYTES * c.num_values) for _, c in chunks)
    # A dictionary holds a text once, however often it occurs. The footer does not say how often.
    suspects = [
        (group, chunk)
        for group, chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.total_uncompressed_size <= MAX_DICTIONARY_BYTES
    ]
    if size > limit or sum(c.num_values * c.total_uncompressed_size for _, c in suspects) <= limit:
        return size
    paths = {chunk.path_in_schema for _, chunk in suspects}
    with parquet.ParquetFile(file, metadata=about, read_dictionary=paths) as reader:
        for group, chunk in suspects:
            (column,) = reader.read_row_group(group, [chunk.path_in_schema]).columns
            size += sum(map(_text_bytes, column.chunks)) - chunk.total_uncompressed_size
    return size


def _text_bytes(array: Any) -> int:
    from pyarrow import compute

    while not pa.types.is_dictionary(array.type):
        if not pa.types.is_nested(array.type):
            return array.nbytes
        array = array.field(0) if pa.types.is_struct(array.type) else array.flatten()
    lengths = compute.binary_length(array.dictionary).cast(pa.int64())
    return compute.sum(lengths.take(array.indices)).as_py() or 0


# The cells of an Arrow table, such as a Parquet file's, as text.

LONGEST_LIST = 1000
"""A column of longer lists holds features, not labels or captions, and is not read."""


def class_names(schema: pa.Schema) -> dict[str, Sequence[str]]:
    """Return the names behind the numbers of each column that `datasets` wrote as classes."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    found = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature
        feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[column] = feature["names"]
    return found


def text_columns(table: pa.Table, classes_of: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return the columns that hold text, numbers or short lists, with classes by their names."""
    cells: dict[str, list[str]] = {}
    for name in table.column_names:
        of = table.schema.field(name).type
        if pa.types.is_list(of) or pa.types.is_large_list(of) or pa.types.is_fixed_size_list(of):
            of = of.value_type
            if len(table) and len(table[name][0].as_py() or ()) > LONGEST_LIST:
                continue
        if is_text(of) or pa.types.is_primitive(of) or pa.types.is_dictionary(of):
            classes = classes_of.get(name)
            cells[Header(name)] = [_text(value, classes) for value in table[name].to_pylist()]
    return cells


def is_text(of: pa.DataType) -> bool:
    """Whether an Arrow type is text."""
    return pa.types.is_string(of) or pa.types.is_large_string(of)


def _text(value: Any, classes: Sequence[str] | None) -> str:
    if isinstance(value, list):
        return as_text([_text(item, classes) if classes else item for item in value])
    if value is None or (classes and value < 0):
        return ""
    return classes[value] if classes and value < len(classes) else str(value)
