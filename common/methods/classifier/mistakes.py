"""The table of mistakes, with a picture or a sound in each row."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from PIL import Image

from common.core.samples import IN_A_TABLE, Sample, Table
from common.data.examples import Example
from common.encoding.modality import Modality

MISTAKES_LISTED = 50
MAX_SIDE = 128
FILES = [
    f"{IN_A_TABLE}{rank:02}{suffix}"
    for rank in range(1, MISTAKES_LISTED + 1)
    for suffix in (".png", ".ogg")
]


@dataclass(frozen=True)
class _Thumbnail:
    modality: Modality
    example: Example
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        picture = Image.fromarray(self.modality.thumbnail(self.example))
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()


@dataclass(frozen=True)
class _Excerpt:
    excerpts: Callable[[], dict[int, bytes]]
    index: int
    suffix: ClassVar[str] = ".ogg"

    def render(self) -> bytes:
        return self.excerpts()[self.index]


def table_of_mistakes(
    modality: Modality,
    examples: Sequence[Example],
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
) -> dict[str, Sample]:
    """Return the table, and the samples that its last column names. Each row is of one example."""

    @cache
    def excerpts() -> dict[int, bytes]:
        """Decode each file once, however many of its windows are mistakes."""
        by_file = sorted(range(len(examples)), key=lambda index: examples[index].name)
        return dict(zip(by_file, modality.excerpts([examples[i] for i in by_file]), strict=True))

    can_play = modality.is_sound and all(example.file for example in examples)
    shown: dict[str, Sample] = {
        f"{IN_A_TABLE}{index + 1:02}": _Excerpt(excerpts, index)
        if can_play
        else _Thumbnail(modality, example)
        for index, example in enumerate(examples)
    }
    files = [name + sample.suffix for name, sample in shown.items()]
    cells = [[*row, file] for row, file in zip(rows, files, strict=True)]
    return shown | {"mistakes": Table([*header, "input"], cells)}
