"""Decoded files, wherever they are held: in the cache, or in shards that are streamed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa

# Many short texts in one block of memory.


class Texts(Sequence[str]):
    """A compact list of texts. Python's own strings would pin the memory that reading used."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        self._column = column

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        """Store the texts as bytes, since a file's name need not be valid Unicode."""
        return cls(pa.array([t.encode(errors="surrogatepass") for t in texts], pa.large_binary()))

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return _text(self._column[index].as_py())

    def __iter__(self) -> Iterator[str]:
        return map(_text, self._column.to_pylist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def _text(value: str | bytes) -> str:
    return value.decode(errors="surrogatepass") if isinstance(value, bytes) else value


# Decoded files, wherever they are held: in the cache, or in shards that are streamed.

Decode = Callable[[bytes], np.ndarray]


def content_digest(content: bytes) -> str:
    """Return the digest by which a file's content is known."""
    return sha256(content).hexdigest()[:16]


class Decoded(ABC):
    """One array for each file."""

    digests: Sequence[str]
    """Of each file's content, so the same for a copy on another machine."""
    places: np.ndarray
    """Where each stands among the files that were asked for."""

    def __len__(self) -> int:
        return len(self.digests)

    @abstractmethod
    def __getitem__(self, index: int) -> np.ndarray: ...

    @abstractmethod
    def extent(self, index: int) -> tuple[int, int]:
        """Return an array's length and size without reading it. A stream's are estimates."""


def extent_of(arrays: Decoded | Sequence[np.ndarray], index: int) -> tuple[int, int]:
    """Return an array's length and size, without reading it where that can be avoided."""
    if isinstance(arrays, Decoded):
        return arrays.extent(index)
    return len(arrays[index]), arrays[index].size
