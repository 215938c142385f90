"""`lockstep pack`: any data of images or sounds, as shards for `--stream`."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

from typer import Option

from common.audio.files import AUDIO, LONGEST_HOURS, stream_audio
from common.core.batches import chunks
from common.core.console import notice, quietly, shell_command
from common.core.errors import UserError
from common.core.outputs import Outputs
from common.core.progress import progress
from common.data.cells import Header, column_key, find_column
from common.data.files.listing import File, Unreadable
from common.data.layout.captions import caption_target, captions_in
from common.data.layout.targets import SPLIT_COLUMNS, Target, caption_columns
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS, Kind, Row, columns_of
from common.data.sources.opening import open_source
from common.data.sources.rows_by_split import all_rows, choose_split, read_source
from common.data.stream.store import Store
from common.data.stream.writing import PackedExample, check_empty, write_shards
from common.methods.vae.data.speech import SPEAKER_COLUMNS, WORDS_COLUMNS
from common.vision.files import IMAGES, open_image

KINDS = {"images": IMAGES, "audio": AUDIO}
CHECKED_RATE = 8000
CHECKED_SIDE = 32
FILE_BATCH_SIZE = 256


def pack(
    data: Annotated[str, Option(help="Images or sounds, in any form that training takes.")],
    output: Annotated[str, Option(help="A new folder, or a URL such as s3://bucket/shards.")],
    val_data: Annotated[str | None, Option(help="Data for the validation split.")] = None,
    test_data: Annotated[str | None, Option(help="Data for the test split.")] = None,
    modality: Annotated[
        Literal["auto", "images", "audio"], Option(help="By default the files decide.")
    ] = "auto",
    caption_column: Annotated[str | None, Option(help="The captions' column.")] = None,
    shard_mb: Annotated[
        float | None, Option(min=0, help="A shard's size. By default a 64th, and at most 268.")
    ] = None,
    *,
    reading: Reading,
    outputs: Outputs,
) -> None:
    """Write data as shuffled Parquet shards with an index. The files' bytes stay as they are."""
    command = shell_command(["lockstep", "pack", "--data", data, "--output", output])
    reading = replace(reading, is_training=True, command=command)
    store = Store(output, reading.patience_seconds)
    if outputs.overwrite and store.url == Store(data, 0).url:
        raise UserError(f"--output {output} is the data itself. Give a new folder.")
    check_empty(store, outputs.overwrite)
    kind = KINDS.get(modality) or _kind_of(data, reading)
    target = _target_of(data, kind, caption_column, reading)
    found = read_source(data, kind, reading, target)
    splits = {"train": choose_split(found, "train", data)} | (found if len(found) > 1 else {})
    for name, source in (("val", val_data), ("test", test_data)):
        if source:
            splits[name] = choose_split(read_source(source, kind, reading, target), name, source)
    reading.refuse_unused_options()
    for note in reading.report.notes:
        notice(note)
    examples = {name: _examples(rows, kind, target, reading) for name, rows in splits.items()}
    shard_bytes = round(shard_mb * 1e6) if shard_mb else None
    count = write_shards(store, examples, kind.name, shard_bytes, outputs.overwrite)
    sizes = ", ".join(f"{len(example):,} for {name}" for name, example in examples.items())
    flags = shell_command(["--data", output, "--stream"])
    notice(f"Wrote {count:,} shards to {output}: {sizes}. Train on them with {flags}")


def _kind_of(data: str, reading: Reading) -> Kind:
    media = Kind("image", (*IMAGES.suffixes, *AUDIO.suffixes))
    source = open_source(data, media, reading)
    files = [row.file for row in all_rows(source.dataset)] if source.dataset else source.files
    images, sounds = (sum(f.suffix in kind.suffixes for f in files) for kind in (IMAGES, AUDIO))
    if source.dataset and not (images or sounds):
        return AUDIO if isinstance(_checked_size(files[0], IMAGES), str) else IMAGES
    if not (images or sounds):
        raise UserError(f"{data} holds no images or sounds, and only those can be packed.")
    return IMAGES if images > sounds else AUDIO


def _target_of(data: str, kind: Kind, caption_column: str | None, reading: Reading) -> Target:
    """Read sounds for their captions if they have any: those tables have their own rules."""
    captions = caption_target(caption_column, "--caption-column")
    if caption_column:
        return captions
    if kind is AUDIO and not reading.options.label_column:
        with suppress(UserError), quietly():
            rows = all_rows(read_source(data, kind, Reading(reading.options), captions))
            if caption_columns(columns_of(rows)):
                return replace(captions, is_needed=False)
    return Target(named=reading.options.label_column, also=(*SPEAKER_COLUMNS, *WORDS_COLUMNS))


def _examples(
    rows: Sequence[Row], kind: Kind, target: Target, reading: Reading
) -> list[PackedExample]:
    """Check every file, since a stream can tell of a bad one only when it gets there."""
    rows = sorted(rows, key=lambda row: row.place)
    sizes = list[int | str]()
    with (
        ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
        progress("Checking", len(rows)) as show,
    ):
        for run in chunks(len(rows), FILE_BATCH_SIZE):
            sizes += pool.map(lambda i: _checked_size(rows[i].file, kind), run)
            show(run.stop, "files")
    pairs = list(zip(rows, sizes, strict=True))
    problems = {row.file.where: size for row, size in pairs if isinstance(size, str)}
    reading.set_aside(problems, has_others=len(problems) < len(rows))

    columns = columns_of(rows)
    labels = Target(named=reading.options.label_column).columns_in(columns)
    speaker = find_column(columns, SPEAKER_COLUMNS)
    captions = caption_columns(columns, target.named) if target.noun == "caption" else []
    named = (reading.options.file_column, reading.options.split_column)
    dropped = {
        kind.name,
        *FILE_COLUMNS,
        *SPLIT_COLUMNS,
        *captions,
        *(column_key(n or "") for n in named),
    }
    kept = [
        column for column in columns if column not in dropped and column not in ("label", "caption")
    ]

    def example(row: Row, size: int) -> PackedExample:
        cells: dict[str, str | list[str]] = {"file_name": row.listed_name}
        cells |= {Header.typed(column): row.columns.get(column, "") for column in kept}
        label = row.columns.get(labels[0], row.folder) if len(labels) == 1 else row.folder
        if label and len(labels) < 2:
            cells["label"] = label
        if kind is AUDIO and not speaker and row.folder and row.folder != label:
            cells["speaker"] = row.folder
        if captions:
            every = (row.columns, *row.more_columns)
            cells["caption"] = [text for cells in every for text in captions_in(cells, captions)]
        return PackedExample(row.file, size, cells, row.columns.get(speaker or "") or label)

    return [example(row, size) for row, size in pairs if not isinstance(size, str)]


def _checked_size(file: File, kind: Kind) -> int | str:
    """Return a file's size if it can be decoded, and else what is wrong with it."""
    try:
        content = file.read()
        if kind is IMAGES:
            open_image(content, CHECKED_SIDE)
        else:
            for _ in stream_audio(content, CHECKED_RATE, LONGEST_HOURS):
                pass
    except Unreadable as error:
        return f"{file.where} {error}"
    return len(content)
