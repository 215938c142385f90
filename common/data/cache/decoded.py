"""Decoded files, wherever they are held: in the cache, or in shards that are streamed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from hashlib import sha256

import numpy as np

Decode = Callable[[bytes], np.ndarray]


def content_digest(content: bytes) -> str:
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
    if isinstance(arrays, Decoded):
        return arrays.extent(index)
    return len(arrays[index]), arrays[index].size
