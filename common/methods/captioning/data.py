"""Recordings or pictures with their captions: found, decoded and listed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from common.audio.files import AUDIO
from common.audio.windows import SoundWindow, even_parts
from common.data.cache.decoded import Decoded, extent_of
from common.data.examples import DecodedExample, Example, ExampleList
from common.data.files.listing import File
from common.data.layout.captions import caption_target, captions_of
from common.data.reading import Reading
from common.data.rows import Kind
from common.data.sources.rows_by_split import read_source
from common.data.splits.names import split_of_word


@dataclass(frozen=True)
class Captioned:
    """A recording's or a picture's file, with its captions."""

    file: File
    name: str
    """As the data's own table names it, else its path relative to the data."""
    captions: list[str] = field(default_factory=list)
    group: str = ""


def read_captioned(
    source: str, column: str | None, reading: Reading, kind: Kind = AUDIO
) -> dict[str, list[Captioned]]:
    """Return each split's files, in their tables' order. Some may have no caption."""
    target = caption_target(column, "--caption-column")
    splits: dict[str, list[Captioned]] = {}
    for split, rows in read_source(source, kind, reading, target).items():
        clips = splits.setdefault(split_of_word(split) or split, [])
        for row in sorted(rows, key=lambda row: row.place):
            captions = captions_of(row, column)
            clips.append(Captioned(row.file, row.listed_name, captions, row.group))
    return splits


@dataclass(frozen=True)
class Clip(DecodedExample):
    """A decoded picture, recording or part of a recording, with its captions."""

    name: str
    captions: Sequence[str]
    file: File
    _arrays: Decoded | Sequence[np.ndarray]
    _index: int
    group: str = ""
    window: SoundWindow | None = None
    frames: slice = field(default_factory=lambda: slice(None))
    """The part of the recording that this clip is."""

    @classmethod
    def of(cls, example: Example) -> "Clip":
        """Return an example that a modality has decoded as a clip without captions."""
        file = example.file or File(example.name, example.name, "", bytes)
        return cls(example.name, (), file, [example.values], 0)

    @property
    def values(self) -> np.ndarray:
        """(time, mels), or uint8 (height, width, 3)."""
        return self._arrays[self._index][self.frames]

    @property
    def length(self) -> int:
        """Like `size`, it is known without reading the values, and for a stream is an estimate."""
        return len(range(extent_of(self._arrays, self._index)[0])[self.frames])

    @property
    def size(self) -> int:
        length, size = extent_of(self._arrays, self._index)
        return self.length * (size // length)

    @property
    def cache_key(self) -> str:
        return self.digest if self.frames == slice(None) else f"{self.digest} {self.frames}"

    def parts(self, max_frames: int) -> list["Clip"]:
        """Cut a long clip into even parts."""
        if self.length <= max_frames:
            return [self]
        first = self.frames.start or 0
        runs = even_parts(self.length, max_frames)
        return [replace(self, frames=slice(first + run.start, first + run.stop)) for run in runs]


class Clips(ExampleList[Clip]):
    """A set of captioned recordings or pictures."""

    noun = "clips"

    def _supervision(self, example: Clip) -> Any:
        return list(example.captions)
