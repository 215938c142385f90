"""Writing files and their labels as Parquet shards, in an order and with an index for streaming."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from common.core.errors import UserError, first_few
from common.core.progress import progress
from common.core.randomness import generator
from common.data.cache.decoded import content_digest
from common.data.files.listing import File
from common.data.stream.formats import index_parquet, is_parquet
from common.data.stream.index import PACKED_INDEX, UNFINISHED, packed_index
from common.data.stream.shards import MIN_IN_A_BLOCK, block_bytes
from common.data.stream.store import Store, Stored

SHARDS_WANTED = 64
LARGEST_SHARD_BYTES = 1 << 28
SPLIT_NAMES = {"val": "validation"}


@dataclass(frozen=True)
class PackedExample:
    """A file on its way into a shard, with its cells."""

    file: File
    size: int
    cells: Mapping[str, str | list[str]]
    kin: str = ""
    """Its class or speaker, of which a few examples are stored side by side."""


def check_empty(store: Store, overwrite: bool = False) -> list[str]:
    """Refuse an output that holds anything but what a cut-off `pack` left, and return that.

    With `overwrite`, the shards of a finished `pack` may be there too.
    """
    names = [file.name for file in store.files()]
    is_ours = all(is_parquet(name) or name in (PACKED_INDEX, UNFINISHED) for name in names)
    may_go = UNFINISHED in names or (overwrite and PACKED_INDEX in names)
    if names and not (is_ours and may_go):
        raise UserError(f"{store.url} holds {first_few(names, 3)}. Give --output a new folder.")
    return [name for name in names if name != UNFINISHED]


def write_shards(
    store: Store,
    splits: Mapping[str, Sequence[PackedExample]],
    column: str,
    shard_bytes: int | None,
    overwrite: bool = False,
) -> int:
    """Write each split's shards and then the index, and return the number of shards."""
    total = sum(example.size for examples in splits.values() for example in examples)
    shard_bytes = shard_bytes or min(LARGEST_SHARD_BYTES, total // SHARDS_WANTED)
    leftovers = check_empty(store, overwrite)
    store.write(UNFINISHED, b"`lockstep pack` has not finished.\n")
    for name in leftovers:
        store.remove(name)
    schema = _schema([example for examples in splits.values() for example in examples], column)
    indexes = {}
    done = 0
    with progress("Packing", sum(map(len, splits.values()))) as show:
        for split, examples in splits.items():
            runs = (
                _shuffled_runs(examples)
                if split == "train"
                else [[example] for example in examples]
            )
            groups = [
                list(chain(*block)) for block in _gathered(runs, block_bytes(total), MIN_IN_A_BLOCK)
            ]
            shards = list(_gathered(groups, max(shard_bytes, 4 * block_bytes(total)), 1))
            for number, blocks in enumerate(shards):
                name = f"{SPLIT_NAMES.get(split, split)}-{number:05d}-of-{len(shards):05d}.parquet"
                shard, indexes_own = _write_shard(store, name, blocks, schema, column)
                indexes[shard] = indexes_own
                show(done := done + len(indexes_own), "files")
    store.write(PACKED_INDEX, packed_index(indexes))
    store.remove(UNFINISHED)
    return len(indexes)


def _shuffled_runs(examples: Sequence[PackedExample]) -> list[list[PackedExample]]:
    """Shuffle runs of four to seven examples of a class, which a batch may need together."""
    rng = generator(0, "packing")
    classes = dict[str | int, list[PackedExample]]()
    for index in rng.permutation(len(examples)).tolist():
        classes.setdefault(examples[index].kin or index, []).append(examples[index])
    runs = [
        [members[i] for i in part]
        for members in classes.values()
        for part in np.array_split(range(len(members)), max(1, len(members) // MIN_IN_A_BLOCK))
    ]
    return [runs[i] for i in rng.permutation(len(runs))]


def _gathered(
    runs: Sequence[list[PackedExample]], size: int, minimum: int
) -> Iterator[list[list[PackedExample]]]:
    """Gather consecutive runs until they hold `size` bytes and `fewest` examples."""
    taken = []
    taken_bytes = 0
    count = 0
    for run in runs:
        taken.append(run)
        taken_bytes = taken_bytes + sum(example.size for example in run)
        count = count + len(run)
        if taken_bytes >= size and count >= minimum:
            yield taken
            taken = []
            taken_bytes = 0
            count = 0
    if taken:
        yield taken


def _schema(examples: Sequence[PackedExample], column: str) -> pa.Schema:
    import datasets

    features: dict[str, Any] = {column: datasets.Image() if column == "image" else datasets.Audio()}
    text = datasets.Value("string")
    for example in examples:
        for name, cell in example.cells.items():
            if name not in features:
                features[name] = datasets.List(text) if isinstance(cell, list) else text
    return datasets.Features(features).arrow_schema


def _write_shard(
    store: Store,
    name: str,
    groups: Sequence[Sequence[PackedExample]],
    schema: pa.Schema,
    column: str,
) -> tuple[Stored, pa.Table]:
    from pyarrow import parquet

    sink = pa.BufferOutputStream()
    digests = list[str]()
    plain = {"use_dictionary": False, "write_statistics": False}
    with parquet.ParquetWriter(sink, schema, compression="none", **plain) as writer:
        for group in groups:
            contents = [example.file.content() for example in group]
            digests += map(content_digest, contents)
            rows = [
                {name: _as_unicode(cell) for name, cell in example.cells.items()}
                | {column: {"bytes": content, "path": _as_unicode(example.file.name)}}
                for example, content in zip(group, contents, strict=True)
            ]
            writer.write_table(pa.Table.from_pylist(rows, schema))
    content = sink.getvalue().to_pybytes()
    store.write(name, content)
    shard = Stored(name, name, name, len(content), "")
    index = index_parquet(lambda start, end: content[start:end], shard, (column,))
    for field, values in (("digest", digests), ("is_verified", [True] * len(digests))):
        index = index.set_column(index.schema.get_field_index(field), field, pa.array(values))
    return shard, index


def _as_unicode(cell: str | list[str]) -> str | list[str]:
    """Spell out the bytes of a file's name that are not text."""
    return cell if isinstance(cell, list) else cell.encode(errors="backslashreplace").decode()
