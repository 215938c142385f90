"""Recordings with their captions, from any layout that `--data` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from common.audio.files import AUDIO
from common.data.dialect import read_table
from common.data.files import File
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS, file_columns
from common.data.sources import read_source
from common.data.split_names import split_of_word
from common.data.tables import as_list, find_column
from common.data.targets import Target, caption_columns

Cells = Mapping[str, str]

CLIP_COLUMNS = (*FILE_COLUMNS, "fname", "audio", "audio_path", "youtube_id")


@dataclass(frozen=True)
class Captioned:
    file: File
    name: str
    """As the data's own table names it, else its path relative to the data."""
    captions: list[str] = field(default_factory=list)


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
    target = Target("caption", "--caption-column", ("caption",), column, is_needed=True)
    splits: dict[str, list[Captioned]] = {}
    for split, rows in read_source(source, AUDIO, reading, target).items():
        clips = splits.setdefault(split_of_word(split) or split, [])
        for row in sorted(rows, key=lambda row: row.place):
            captions = [
                caption
                for cells in (row.columns, *row.more_columns)
                for caption in captions_in(cells, caption_columns(cells, column))
            ]
            clips.append(Captioned(row.file, row.listed_name, captions))
    return splits
