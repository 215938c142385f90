"""Contact sheets: rows of small pictures, each perhaps marked right or wrong."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import wrap
from typing import ClassVar

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from common.core.console import printable

TILE = 72
GAP = 6
FRAME = 4
LABELLED_WIDTH = 112
LINE = 13
NOTED_TILE = 196
NOTED_COLUMNS = 4
NOTE_LINES = 6
NOTE_LINE = 15
LETTER_WIDTH = 7
BACKGROUND = "#dddddd"
RIGHT = "#1a9850"
WRONG = "#d73027"


@dataclass(frozen=True)
class Tile:
    """One picture of a contact sheet."""

    pixels: np.ndarray
    """uint8 (height, width, channels), of which the first three are drawn."""
    right: bool | None = None
    lines: Sequence[str] = ()
    """Text below it."""


@dataclass(frozen=True)
class Sheet:
    """A contact sheet: rows of small pictures."""

    rows: Sequence[Sequence[Tile]]
    group: int | None = None
    """A wider gap follows each run of this many tiles. By default it follows the first alone."""
    notes: Sequence[str] = ()
    """Text for each row. Such rows are drawn larger, side by side, each above its text."""
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        file = io.BytesIO()
        (self._with_notes() if self.notes else self._plain()).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _with_notes(self) -> Image.Image:
        tiles = max(map(len, self.rows))
        columns = min(max(1, NOTED_COLUMNS // tiles), len(self.rows))
        letters = tiles * NOTED_TILE // LETTER_WIDTH
        notes = [
            [line for part in printable(note).splitlines() for line in wrap(part, letters)][
                :NOTE_LINES
            ]
            for note in self.notes
        ]
        wide = tiles * (NOTED_TILE + GAP) + 2 * GAP
        high = NOTED_TILE + max(map(len, notes)) * NOTE_LINE + 3 * GAP
        size = GAP + columns * wide, GAP + math.ceil(len(self.rows) / columns) * high
        sheet = Image.new("RGB", size, BACKGROUND)
        pen = ImageDraw.Draw(sheet)
        for number, (row, note) in enumerate(zip(self.rows, notes, strict=False)):
            left = 2 * GAP + number % columns * wide
            top = 2 * GAP + number // columns * high
            for place, tile in enumerate(row):
                sheet.paste(_drawn(tile, NOTED_TILE), (left + place * (NOTED_TILE + GAP), top))
            for line, text in enumerate(note):
                pen.text((left, top + NOTED_TILE + 3 + line * NOTE_LINE), text, "black", _font(12))
        return sheet

    def _plain(self) -> Image.Image:
        lines = max(len(tile.lines) for tiles in self.rows for tile in tiles)
        wide = (LABELLED_WIDTH if lines else TILE) + GAP
        high = TILE + lines * LINE + GAP

        def left(column: int) -> int:
            wide_gaps = column // self.group if self.group else min(column, 1)
            return GAP + column * wide + 3 * GAP * wide_gaps

        width = left(max(map(len, self.rows)) - 1) + wide
        sheet = Image.new("RGB", (width, GAP + len(self.rows) * high), BACKGROUND)
        pen = ImageDraw.Draw(sheet)
        for row, tiles in enumerate(self.rows):
            for column, tile in enumerate(tiles):
                sheet.paste(_drawn(tile), (left(column), GAP + row * high))
                for number, line in enumerate(tile.lines):
                    place = left(column), GAP + row * high + TILE + number * LINE
                    pen.text(place, _shortened(line), "black", _font(10))
        return sheet


def _drawn(tile: Tile, side: int = TILE) -> Image.Image:
    picture = ImageOps.pad(Image.fromarray(tile.pixels[..., :3]), (side, side), color=BACKGROUND)
    if tile.right is not None:
        pen = ImageDraw.Draw(picture)
        pen.rectangle((0, 0, side - 1, side - 1), None, RIGHT if tile.right else WRONG, FRAME)
        if not tile.right:  # a cross too, for eyes that confuse the two colours
            pen.rectangle((0, 0, 17, 17), WRONG)
            pen.line((4, 4, 13, 13), "white", 2)
            pen.line((4, 13, 13, 4), "white", 2)
    return picture


def _shortened(text: str) -> str:
    """Cut the middle out of a line until it fits below a tile."""
    whole = text = " ".join(printable(text).split())
    kept = min(len(whole) // 2, 20)
    while _font(10).getlength(text) > LABELLED_WIDTH and kept > 1:
        kept -= 1
        text = f"{whole[:kept]}\N{HORIZONTAL ELLIPSIS}{whole[-kept:]}"
    return text


@cache
def _font(size: int = 13) -> ImageFont.FreeTypeFont:
    """Return DejaVu Sans, which matplotlib ships. Pillow's own font has little beyond ASCII."""
    from matplotlib import get_data_path

    return ImageFont.truetype(str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")), size)
