"""The two formats of shards, Parquet and WebDataset's tar: indexing one, and reading a part."""

import io
import json
import tarfile
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from common.core.cache_folder import digest_of
from common.core.errors import UserError, first_few, first_line
from common.data.cache.decoded import content_digest
from common.data.cells import Header, find_column
from common.data.files.archives import TAR_ERRORS, TAR_SUFFIXES
from common.data.stream.store import BYTES_IN_A_REQUEST, RangeReader, Store, Stored
from common.data.tables.arrow import class_names, text_columns
from common.data.tables.formats import TABLE_SUFFIXES

INDEX = pa.schema(
    {
        "name": pa.binary(),
        "part": pa.int32(),  # a Parquet file's row group
        "start": pa.int64(),  # with `size`: a tar's member, or the column chunk that holds a row
        "size": pa.int64(),
        "digest": pa.string(),
        "is_verified": pa.bool_(),  # whether the digest is of the content
        "column": pa.string(),
        "about": pa.large_binary(),  # a row's other cells as JSON, or a member that is a label
    }
)
ABOUT_SUFFIXES = (".cls", *TABLE_SUFFIXES)
FOOTERS_HELD = 512

Read = Callable[[int, int], bytes]


def is_parquet(name: str) -> bool:
    """Whether a name is that of a Parquet file."""
    return name.lower().endswith(".parquet")


def is_tar(name: str) -> bool:
    """Whether a name is that of a tar, compressed or not."""
    return name.lower().endswith(TAR_SUFFIXES)


def is_plain_tar(name: str) -> bool:
    """Whether a name is that of an uncompressed tar, which can be read in parts."""
    return name.lower().endswith(".tar")


def index_parquet(read: Read, shard: Stored, default_columns: tuple[str, ...]) -> pa.Table:
    """Read the footer and the small columns. `usual` are the likely names of the files' column."""
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(RangeReader(read, shard.size), pre_buffer=True)
        schema = file.schema_arrow
        embedded = {Header(f.name): f for f in schema if _has_field(f.type, "bytes")}
        if not (key := find_column(embedded, (*default_columns, *embedded))):
            raise UserError(
                f"{shard.where} has no column of images or sounds to stream, only "
                f"{first_few(schema.names, 10)}. Store them as datasets.Image() or Audio()."
            )
        column = embedded[Header(key)]
        small = [field.name for field in schema if _is_small(field.type)]
        has_paths = _has_field(column.type, "path")
        table = file.read([*small, f"{column.name}.path"] if has_paths else small)
        cells = text_columns(table.select(small), class_names(schema))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"{shard.where} is not whole Parquet ({first_line(error)}). Write it again."
        ) from None
    paths = table[column.name].to_pylist() if has_paths else None
    # Without reading the files, only the shard's version can stand for their content.
    version = digest_of(shard.size, shard.version, file.metadata.to_dict())
    rows: list[dict[str, Any]] = []
    for part in range(file.num_row_groups):
        group = file.metadata.row_group(part)
        chunk = _chunk_of(group, f"{column.name}.bytes")
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        for row in range(len(rows), len(rows) + group.num_rows):
            about = {Header.typed(name): values[row] for name, values in cells.items()}
            name = (paths[row] or {}).get("path") if paths else None
            digest = digest_of(version, row)
            size = chunk.total_compressed_size
            values = name or "", part, start, size, digest, False, column.name, json.dumps(about)
            rows.append(dict(zip(INDEX.names, values, strict=True)))
    return pa.Table.from_pylist(rows, INDEX)


def _has_field(kind: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(kind) and name in kind.names


def _is_small(kind: pa.DataType) -> bool:
    kind = getattr(kind, "value_type", kind)
    return not (
        pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    )


def _chunk_of(group: Any, path: str) -> Any:
    return next(c for c in map(group.column, range(group.num_columns)) if c.path_in_schema == path)


def index_tar(store: Store, shard: Stored) -> pa.Table:
    """Read a tar through once, since it has no index of its own. Only its labels are kept."""
    rows = []
    try:
        for member, content in _members(store, shard):
            name = member.name.removeprefix("./")
            about = content if PurePosixPath(name).suffix.lower() in ABOUT_SUFFIXES else None
            place = 0, member.offset_data, member.size
            values = name.encode(errors="surrogatepass"), *place, content_digest(content), True, ""
            rows.append(dict(zip(INDEX.names, (*values, about), strict=True)))
    except TAR_ERRORS as error:
        raise UserError(
            f"{shard.where} is not a whole tar file ({first_line(error)}). Copy it again."
        ) from None
    return pa.Table.from_pylist(rows, INDEX)


def _members(store: Store, shard: Stored) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    raw = RangeReader(partial(store.read, shard), shard.size)
    with tarfile.open(fileobj=io.BufferedReader(raw, BYTES_IN_A_REQUEST), mode="r|*") as archive:
        for member in archive:
            if member.isreg() and (file := archive.extractfile(member)):
                yield member, file.read()


def read_members(store: Store, shard: Stored, spans: list[list[int]]) -> list[bytes]:
    """Return a tar's members, by the start and size of each."""
    if is_plain_tar(shard.name):
        first = spans[0][0]
        content = store.read(shard, first, sum(spans[-1]))
        return [content[start - first : start - first + size] for start, size in spans]
    found = {}
    wanted = {start for start, _ in spans}
    for member, content in _members(store, shard):
        if member.offset_data in wanted:
            found[member.offset_data] = content
        if len(found) == len(wanted):
            break
    return [found.get(start, b"") for start, _ in spans]


def read_row_group(
    store: Store, shard: Stored, part: int, column: str, start: int, size: int
) -> list[bytes]:
    """Return the files of a row group. One that is missing is empty."""
    from pyarrow import parquet

    footer = _footer(store, shard)
    chunk = store.read(shard, start, start + size)

    def read(first: int, end: int) -> bytes:
        return chunk[first - start : end - start].ljust(end - first, b"\0")

    file = parquet.ParquetFile(RangeReader(read, shard.size), metadata=footer, pre_buffer=False)
    (cells,) = file.read_row_group(part, [f"{column}.bytes"], use_threads=False).columns
    return [(cell or {}).get("bytes") or b"" for cell in cells.to_pylist()]


@lru_cache(FOOTERS_HELD)
def _footer(store: Store, shard: Stored) -> Any:
    from pyarrow import parquet

    tail = store.read(shard, max(0, shard.size - (1 << 14)))
    if (needed := int.from_bytes(tail[-8:-4], "little") + 8) > len(tail):
        tail = store.read(shard, max(0, shard.size - needed))
    return parquet.read_metadata(pa.BufferReader(tail))
