"""The index of a folder of shards: the one that `lockstep pack` wrote, or else made and kept."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import count
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa

from common.core.cache_folder import cache_folder, digest_of, use
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.progress import progress
from common.data.cache.arrow_files import CHECKSUM_BYTES, checksummed, is_intact
from common.data.cache.decoded import Texts
from common.data.cells import Header, column_key, find_column
from common.data.files.listing import File, is_litter
from common.data.reading import Reading
from common.data.rows import Kind, Row, Splits, file_columns, split_in_path
from common.data.stream.examples import StreamedContent
from common.data.stream.formats import INDEX, index_parquet, index_tar, is_parquet, is_tar
from common.data.stream.shards import Shards
from common.data.stream.store import Store, Stored
from common.data.tables.formats import TABLE_SUFFIXES

PACKED_INDEX, UNFINISHED = "_index.arrow", "_unfinished"
"""Files beside packed shards. Readers of Parquet folders pass over names with an underscore."""
CONCURRENT_SHARDS = 8


def read_indexes(
    store: Store, files: Sequence[Stored], default_columns: tuple[str, ...]
) -> tuple[dict[Stored, pa.Table], int]:
    """Return each shard's index, and the bytes that they take in the cache."""
    shards = [file for file in files if is_tar(file.name)]
    shards = shards or [file for file in files if is_parquet(file.name)]
    paths: list[Path] = []
    indexes = _packed(store, files, paths)
    others = [shard for shard in shards if shard not in indexes]
    paths += (
        index_paths := [
            _path_of(shard, default_columns if is_parquet(shard.name) else ()) for shard in others
        ]
    )
    if tars := [
        s
        for s, path in zip(others, index_paths, strict=True)
        if is_tar(s.name) and not path.exists()
    ]:
        notice(
            f"Tar files have no index, so {sum(shard.size for shard in tars) / 1e6:,.0f} MB are "
            "read once to make one. The shards of `lockstep pack` need no such pass."
        )

    def index(shard: Stored, path: Path) -> pa.Table:
        make = partial(index_parquet, partial(store.read, shard), shard, default_columns)
        if is_tar(shard.name):
            make = partial(index_tar, store, shard)
        return from_bytes(_kept(path, lambda: to_bytes(make())))

    pool = ThreadPoolExecutor(CONCURRENT_SHARDS)
    try:
        with progress("Indexing", len(others), transient=True) as show:
            for done, (shard, table) in enumerate(
                zip(others, pool.map(index, others, index_paths), strict=True)
            ):
                indexes[shard] = table
                show(done + 1, "shards")
    finally:
        pool.shutdown(cancel_futures=True)
    size = sum(path.stat().st_size for path in paths)
    return {shard: indexes[shard] for shard in shards if len(indexes[shard])}, size


def _packed(store: Store, files: Sequence[Stored], paths: list[Path]) -> dict[Stored, pa.Table]:
    """Return the indexes of those shards that are as `lockstep pack` wrote them."""
    by_name = {file.name: file for file in files}
    indexes = {}
    for file in files:
        if file.name.rpartition("/")[2] != PACKED_INDEX:
            continue
        paths.append(_path_of(file, ()))
        try:
            table = from_bytes(_kept(paths[-1], partial(store.read, file)))
            names, firsts, counts = np.unique(
                table["shard"].to_numpy(), return_index=True, return_counts=True
            )
        except (pa.ArrowException, OSError, KeyError):
            raise UserError(f"{file.where} is damaged. Restore it, or remove it.") from None
        folder = file.name.removesuffix(PACKED_INDEX)
        if missing := [name for name in names if folder + name not in by_name]:
            raise UserError(
                f"{file.where} lists shards that are not there: {first_few(missing)}. Restore "
                "them, or remove the index."
            )
        for name, first, rows in zip(names, firsts, counts, strict=True):
            if (shard := by_name[folder + name]).size == table["shard_size"][first].as_py():
                indexes[shard] = table.slice(first, rows).select(INDEX.names)
    return indexes


def packed_index(indexes: Mapping[Stored, pa.Table]) -> bytes:
    """Join the shards' indexes into the one that `lockstep pack` writes."""
    tables = (
        table.append_column("shard", pa.repeat(shard.name, len(table))).append_column(
            "shard_size", pa.repeat(shard.size, len(table))
        )
        for shard, table in indexes.items()
    )
    return to_bytes(pa.concat_tables(tables).combine_chunks())


def refuse_unfinished(names: Sequence[str], source: str) -> None:
    """Refuse a folder that `lockstep pack` has not finished."""
    if any(name.rpartition("/")[2] == UNFINISHED for name in names):
        raise UserError(f"`lockstep pack` has not finished writing {source}. Run it again.")


def _path_of(file: Stored, default_columns: tuple[str, ...]) -> Path:
    name = digest_of(1, file.where, file.size, file.version, default_columns)
    return use(cache_folder() / "stream" / f"index-{name}.arrow")


def _kept(path: Path, make: Callable[[], bytes]) -> bytes:
    if is_intact(path):
        return path.read_bytes()[:-CHECKSUM_BYTES]
    content = make()
    with checksummed(path) as file:
        file.write(content)
    return content


def to_bytes(table: pa.Table) -> bytes:
    """Serialise an index as a compressed Arrow file."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table, 1 << 16)
    return sink.getvalue().to_pybytes()


def from_bytes(content: bytes) -> pa.Table:
    """Read an index that `to_bytes` has written, and check it."""
    table = pa.ipc.open_file(content).read_all()
    table.validate(full=True)
    return table


# The files or rows that a folder of shards holds, from its index alone.


def open_shards(source: str, kind: Kind, reading: Reading) -> tuple[list[File], Splits | None]:
    """Return the members of tar shards with any tables beside them, or the rows of Parquet ones."""
    if not kind.is_on_hub:
        raise UserError(
            f"--stream is for images and sounds, and not for {kind.name}. Leave it out."
        )
    store = Store(source, reading.patience_seconds)
    files = store.files()
    refuse_unfinished([file.name for file in files], source)
    named = reading.options.file_column
    default_columns = (column_key(named), kind.name) if named else (kind.name,)
    indexes, index_bytes = read_indexes(store, files, default_columns)
    if not indexes:
        holds = f"only {first_few([file.name for file in files], 3)}" if files else "nothing"
        raise UserError(
            f"--stream needs Parquet or WebDataset shards, and {source} holds {holds}. Write them "
            "with `lockstep pack --data DATA --output SHARDS`, or leave --stream out."
        )
    reading.report.used.add("stream")
    shards_of = partial(
        Shards, store, cache_bytes=reading.options.cache_bytes, index_bytes=index_bytes
    )
    if is_parquet(next(iter(indexes)).name):
        return [], _rows(shards_of(indexes), indexes, reading)
    tables = [
        File(file.name, file.where, file.version, partial(store.read, file))
        for file in files
        if PurePosixPath(file.name).suffix.lower() in TABLE_SUFFIXES
    ]
    return [*_members(indexes, kind, shards_of, len(files) > 1), *tables], None


def _rows(shards: Shards, indexes: Mapping[Stored, pa.Table], reading: Reading) -> Splits:
    splits: Splits = {}
    header = cache(Header)
    numbers = count()
    for shard, table in indexes.items():
        if column_key(table["column"][0].as_py()) == column_key(reading.options.file_column or ""):
            reading.report.used.add("file_column")
        rows = splits.setdefault(split_in_path(shard.name) or "train", [])
        cells = json.loads(b"[%b]" % b",".join(table["about"].to_pylist()))
        listed = find_column(map(header, cells[0]), file_columns(reading)) or ""
        for index, (name, row_cells) in enumerate(zip(Texts(table["name"]), cells, strict=True)):
            where = f"{shard.where}, row {index}" + (f" ({name})" if name else "")
            file = File(name or str(len(rows)), where, "", StreamedContent(shards, next(numbers)))
            columns: dict[str, str] = {header(column): cell for column, cell in row_cells.items()}
            rows.append(Row(file, columns, columns.get("label", ""), 0, columns.get(listed, "")))
    return splits


def _members(
    indexes: Mapping[Stored, pa.Table], kind: Kind, shards_of: Callable[..., Shards], are_many: bool
) -> Iterator[File]:
    def is_example(name: str) -> bool:
        is_hidden = any(map(is_litter, name.split("/")))
        return f".{name.rpartition('.')[2].lower()}" in kind.suffixes and not is_hidden

    names = {shard: list(Texts(table["name"])) for shard, table in indexes.items()}
    examples = {s: table.filter(list(map(is_example, names[s]))) for s, table in indexes.items()}
    if not (examples := {shard: table for shard, table in examples.items() if len(table)}):
        some: Sequence[str] = next(iter(names.values()))
        raise UserError(f"The shards hold no {kind.name} files, only {first_few(some, 3)}.")
    shards = shards_of(examples)
    numbers = count()
    for shard, table in indexes.items():
        for name, about in zip(names[shard], table["about"].to_pylist(), strict=True):
            path = f"{shard.name}/{name}" if are_many else name
            where = f"{shard.where}/{name}"
            if is_example(name):
                yield File(path, where, "", StreamedContent(shards, next(numbers)))
            elif about is not None and not any(map(is_litter, name.split("/"))):
                yield File(path, where, "", partial(bytes, about))
