"""The limit on what a Parquet file unpacks to, checked before it is unpacked."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from common.core.errors import UserError
from common.data.files.archives import ALWAYS_UNPACKED_BYTES, MOST_EXPANSION

VALUE_BYTES = 8
MOST_DICTIONARY_BYTES = 1 << 22
"""Writers give up on a dictionary at about 1 MB."""


def check_parquet_size(source: str | bytes, where: str, remedy: str = "") -> None:
    """Refuse a file, given by its path or its content. A damaged one is left to its reader."""
    size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
    most, unpacked = max(ALWAYS_UNPACKED_BYTES, MOST_EXPANSION * size), 0
    with suppress(pa.ArrowException, OSError, ValueError):
        unpacked = _unpacked_size(source, most)
    if unpacked > most:
        raise UserError(
            f"{where} unpacks to {unpacked / 1e9:,.1f} GB or more. The limit is {MOST_EXPANSION} "
            f"times its own size, or {ALWAYS_UNPACKED_BYTES / 1e9:g} GB. If you trust it, save it "
            f"in parts{remedy}."
        )


def _unpacked_size(source: str | bytes, most: int) -> int:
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
        and chunk.total_uncompressed_size <= MOST_DICTIONARY_BYTES
    ]
    if size > most or sum(c.num_values * c.total_uncompressed_size for _, c in suspects) <= most:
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
