"""Recordings with their captions, from any layout that `--data` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from common.audio.files import AUDIO
from common.data.cells import as_list
from common.data.files.listing import File
from common.data.layout.targets import Target, caption_columns
from common.data.reading import Reading
from common.data.sources.rows_by_split import read_source
from common.data.splits.names import split_of_word

Cells = Mapping[str, str]


@dataclass(frozen=True)
class Captioned:
    file: File
    name: str
    """As the data's own table names it, else its path relative to the data."""
    captions: list[str] = field(default_factory=list)
    group: str = ""


def captions_in(cells: Cells, columns: Sequence[str]) -> list[str]:
    """Return a row's captions. A cell holds one caption, a list of them, or nothing."""
    texts = []
    for cell in (cells.get(column, "") for column in columns):
        listed = as_list(cell)
        texts += [cell] if listed is None else listed
    return [" ".join(text.split()) for text in texts if text.strip()]


def read_captioned(source: str, column: str | None, reading: Reading) -> dict[str, list[Captioned]]:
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
            clips.append(Captioned(row.file, row.listed_name, captions, row.group))
    return splits
