"""The files or rows that a folder of shards holds, from its index alone."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import count
from pathlib import PurePosixPath

import pyarrow as pa

from common.core.errors import UserError, first_few
from common.data.cache.texts import Texts
from common.data.cells import Header, column_key, find_column
from common.data.files.listing import File, is_litter
from common.data.reading import Reading
from common.data.rows import Kind, Row, Splits, file_columns, split_in_path
from common.data.stream.examples import StreamedContent
from common.data.stream.formats import is_parquet
from common.data.stream.index import read_indexes, refuse_unfinished
from common.data.stream.shards import Shards
from common.data.stream.store import Store, Stored
from common.data.tables.formats import TABLE_SUFFIXES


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
    usual = (column_key(named), kind.name) if named else (kind.name,)
    indexes, index_bytes = read_indexes(store, files, usual)
    if not indexes:
        holds = f"only {first_few([file.name for file in files], 3)}" if files else "nothing"
        raise UserError(
            f"--stream needs Parquet or WebDataset shards, and {source} holds {holds}. Write them "
            "with `lockstep pack --data DATA --output SHARDS`, or leave --stream out."
        )
    reading.used.add("stream")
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
    header, numbers = cache(Header), count()
    for shard, table in indexes.items():
        if column_key(table["column"][0].as_py()) == column_key(reading.options.file_column or ""):
            reading.used.add("file_column")
        rows = splits.setdefault(split_in_path(shard.name) or "train", [])
        cells = json.loads(b"[%b]" % b",".join(table["about"].to_pylist()))
        listed = find_column(map(header, cells[0]), file_columns(reading)) or ""
        for at, (name, own) in enumerate(zip(Texts(table["name"]), cells, strict=True)):
            where = f"{shard.where}, row {at}" + (f" ({name})" if name else "")
            file = File(name or str(len(rows)), where, "", StreamedContent(shards, next(numbers)))
            columns: dict[str, str] = {header(column): cell for column, cell in own.items()}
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
    shards, numbers = shards_of(examples), count()
    for shard, table in indexes.items():
        for name, about in zip(names[shard], table["about"].to_pylist(), strict=True):
            path, where = f"{shard.name}/{name}" if are_many else name, f"{shard.where}/{name}"
            if is_example(name):
                yield File(path, where, "", StreamedContent(shards, next(numbers)))
            elif about is not None and not any(map(is_litter, name.split("/"))):
                yield File(path, where, "", partial(bytes, about))
