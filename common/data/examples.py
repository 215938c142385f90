"""What all sets of decoded examples share, whether they lie in the cache or are streamed."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence, Sized
from functools import cached_property
from hashlib import sha256
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from common.core.cache_folder import digest_of
from common.data.cache.decoded import Decoded, extent_of
from common.data.stream import examples as stream


class Example:
    """One of some decoded arrays. A subclass is a dataclass with these two fields."""

    _arrays: Decoded | Sequence[np.ndarray]
    _index: int

    @property
    def values(self) -> np.ndarray:
        return self._arrays[self._index]

    @property
    def length(self) -> int:
        """Like `size`, it is known without reading the values, and for a stream is an estimate."""
        return extent_of(self._arrays, self._index)[0]

    @property
    def size(self) -> int:
        return extent_of(self._arrays, self._index)[1]

    @property
    def digest(self) -> str:
        if isinstance(self._arrays, Decoded):
            return self._arrays.digests[self._index]
        return sha256(self.values.tobytes()).hexdigest()[:16]


E = TypeVar("E", bound=Example)


class ExampleSet(Sized):
    noun: ClassVar[str]
    """What its examples are called."""

    @abstractmethod
    def _storage(self) -> tuple[object, Iterable[int]]:
        """Return the decoded arrays, and each example's place among them."""

    @abstractmethod
    def _content(self) -> tuple[Any, ...]:
        """Return all that training depends on: the examples' digests, and their labels."""

    @cached_property
    def streamed(self) -> stream.StreamedExamples | None:
        return stream.streamed(*self._storage()) if len(self) else None

    def fingerprint(self) -> str:
        return f"{len(self)} {self.noun}, {digest_of(*self._content())}"


class ExampleList(list[E], ExampleSet):
    def _storage(self) -> tuple[object, Iterable[int]]:
        return self[0]._arrays, (example._index for example in self)

    def take(self, indices: Iterable[int]) -> Self:
        kind: Any = type(self)
        return kind(self[index] for index in indices)

    def sample(self, most: int) -> Self:
        """Return evenly spaced examples, for statistics that need not read them all."""
        return self.take(stream.sample_indices(self.streamed, len(self), most))


def fingerprints(train: ExampleSet, val: ExampleSet | None) -> dict[str, str]:
    """Return a task's fingerprint. Test data shapes no run, so it is left out and may change."""
    return {"training": train.fingerprint(), "validation": val.fingerprint() if val else "none"}
