"""Recordings and their captions, laid out as Clotho, as AudioCaps, or with a metadata table."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from posixpath import normpath

from common.audio.files import AUDIO
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.files import File, list_files, local_file, normalise_path
from common.data.intake import or_default
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS, SPLITS, Splits, file_columns
from common.data.sources import METADATA_NAMES, files_of_kind, open_source
from common.data.tables import as_list, column_key, find_column, read_table

Cells = Mapping[str, str]

CLIP_COLUMNS = (*FILE_COLUMNS, "fname", "audio", "audio_path", "youtube_id")
CAPTION_COLUMNS = ("captions?", "text", "sentence", "description")
TABLES = (".csv", ".tsv", ".jsonl")
CLOTHO_SPLITS = SPLITS | {"development": "train", "evaluation": "test"}


@dataclass(frozen=True)
class Captioned:
    file: File
    name: str
    """As the data's own table names it, else its path relative to the data."""
    captions: list[str] = field(default_factory=list)


def caption_columns(columns: Iterable[str], named: str | None = None) -> list[str]:
    """Return the columns of one name, which may be numbered: `caption_1`, `caption_2`."""
    present = list(columns)
    patterns = (re.escape(column_key(named)),) if named else CAPTION_COLUMNS
    found = ([c for c in present if re.fullmatch(rf"{p}(_?\d+)?", c)] for p in patterns)
    return next(filter(None, found), [])


def captions_in(cells: Cells, columns: Sequence[str]) -> list[str]:
    """Return a row's captions. A cell holds one caption, a list of them, or nothing."""
    texts = []
    for cell in (cells.get(column, "") for column in columns):
        listed = as_list(cell)
        texts += [cell] if listed is None else listed
    return [" ".join(text.split()) for text in texts if text.strip()]


def clip_name(cells: Cells) -> str:
    return cells.get(find_column(cells, file_columns(CLIP_COLUMNS)) or "", "")


def read_rows(table: File) -> list[dict[str, str]]:
    return read_table(table.content(), table.where, file_columns(CLIP_COLUMNS))


def read_captioned(
    source: str, column: str | None = None, reading: Reading | None = None
) -> dict[str, list[Captioned]]:
    """Return each split's recordings, in their tables' order. Some may have no caption."""
    opened = open_source(source, AUDIO, reading)
    if opened.dataset:
        return _from_dataset(opened.dataset, column)
    path = opened.path
    if path.is_file() and path.suffix.lower() in TABLES:
        audio = files_of_kind(path.parent, list_files(path.parent, reading), AUDIO, reading)
        (table,) = opened.files
        return _matched(audio, [(table, read_rows(table))], column, reading, only_listed=True)
    audio = files_of_kind(path, opened.files, AUDIO, reading)
    if (tables := _tables(opened.files, column)) or not path.is_dir():
        return _matched(audio, tables, column, reading)
    # Clotho and AudioCaps keep a split's table beside its folder.
    folder = path.absolute() if path.name not in ("", "..") else path.resolve()
    beside = [
        local_file(file, file.name, reading) for file in sorted(folder.parent.glob("[!.]*.*"))
    ]
    return _matched(audio, _tables(beside, column), column, reading, below=folder.name)


def _from_dataset(dataset: Splits, column: str | None) -> dict[str, list[Captioned]]:
    splits: dict[str, list[Captioned]] = {}
    for split, rows in dataset.items():
        clips = splits.setdefault(CLOTHO_SPLITS.get(split, split), [])
        for row in rows:
            captions = captions_in(row.columns, caption_columns(row.columns, column))
            clips.append(Captioned(row.file, row.listed_name, captions))
    return splits


def _tables(files: Sequence[File], column: str | None) -> list[tuple[File, list[dict[str, str]]]]:
    """Tables about other things, such as Clotho's licences, are passed over."""
    tables = []
    for file in (file for file in files if file.suffix in TABLES):
        name = PurePosixPath(file.name).name.lower()
        try:
            rows = read_rows(file)
        except UserError:
            if name in METADATA_NAMES or "caption" in name or _split_of_table(file):
                raise
            continue
        if name in METADATA_NAMES or any(caption_columns(row, column) for row in rows):
            tables.append((file, rows))
    return tables


def _matched(
    audio: Sequence[File],
    tables: Sequence[tuple[File, list[dict[str, str]]]],
    column: str | None,
    reading: Reading | None,
    below: str = "",
    only_listed: bool = False,
) -> dict[str, list[Captioned]]:
    """`below` is the recordings' folder, where the tables lie beside it and not in it."""
    files = {normalise_path(f"{below}/{file.name}" if below else file.name): file for file in audio}
    index = _Index(files)
    listed: dict[str, tuple[str | None, Captioned]] = {}
    for table, rows in tables:
        or_default(reading).ignored.pop(table.where, None)
        lost, split = [], _split_of_table(table)
        for row in rows:
            if not (path := index.find(row, table, split)):
                lost.append(clip_name(row) or "(no name)")
                continue
            its_split = _split_of(path) or CLOTHO_SPLITS.get(row.get("split", "").lower()) or split
            _, clip = listed.setdefault(path, (its_split, Captioned(files[path], clip_name(row))))
            clip.captions.extend(captions_in(row, caption_columns(row, column)))
        if lost and (not below or (split and split == _split_of(f"{below}/file"))):
            lost = list(dict.fromkeys(lost))
            notice(
                f"Warning: {len(lost):,} clips of {table.where} have no file: {first_few(lost)}."
            )
    if not only_listed:
        for path, file in files.items():
            listed.setdefault(path, (_split_of(path), Captioned(file, file.name)))
    if not listed:
        raise UserError(f"{tables[0][0].where} names no recording in or below its own folder.")
    splits: dict[str, list[Captioned]] = {}
    for split, clip in listed.values():
        splits.setdefault(split or "train", []).append(clip)
    return splits


class _Index:
    """Finds a row's recording by the end of its path, with or without the suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = set(paths)
        self.by_end: dict[str, list[str]] = {}
        for path in sorted(self.paths):
            parts = path.split("/")
            for end in ("/".join(parts[start:]) for start in range(len(parts))):
                for key in (end, _without_suffix(end)):
                    self.by_end.setdefault(key, []).append(path)

    def find(self, row: Cells, table: File, split: str | None) -> str | None:
        folder = PurePosixPath(normalise_path(table.name)).parent
        if (exact := normpath(folder / normalise_path(clip_name(row)))) in self.paths:
            return exact
        for spelling in _spellings(row):
            found = [
                path
                for path in dict.fromkeys(self.by_end.get(spelling, ()))
                if not split or _split_of(path) in (None, split)
            ]
            found = [path for path in found if PurePosixPath(path).is_relative_to(folder)] or found
            if len(found) > 1:
                raise UserError(
                    f"{table.where} names {clip_name(row)}, which could be any of "
                    f"{first_few(found)}. Give its path from the table's folder."
                )
            if found:
                return found[0]
        return None


def _spellings(row: Cells) -> Iterator[str]:
    """The table's own name, then those that AudioCaps' download tools give a clip."""
    name = normalise_path(clip_name(row))
    yield from (name, _without_suffix(name))
    if video := row.get("youtube_id"):
        start = row.get("start_time", "")
        ends = [f"_{start}"]
        if start.isdecimal():
            ends += [f"_{int(start) * 1000}_{int(start) * 1000 + 10_000}", f"_{int(start) * 1000}"]
        yield from (f"{lead}{video}{end}" for end in (*ends, "") for lead in ("", "Y"))
        yield row.get("audiocap_id", "")


def _without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if f"{dot}{suffix.lower()}" in AUDIO.suffixes else name


def _split_of(path: str) -> str | None:
    folders = path.lower().split("/")[:-1]
    return next((CLOTHO_SPLITS[name] for name in reversed(folders) if name in CLOTHO_SPLITS), None)


def _split_of_table(table: File) -> str | None:
    return _split_of(re.sub(r"[^a-z]+", "/", table.name.lower()))
