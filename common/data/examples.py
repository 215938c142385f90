"""Examples of any kind and sets of them, whether they lie in the cache or are streamed."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from itertools import pairwise
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch

from common.core.cache_folder import digest_of
from common.core.errors import UserError
from common.data.cache.decoded import Decode, Decoded, extent_of
from common.data.cache.files import cached_files
from common.data.files.listing import File
from common.data.reader_options import Window, title_of
from common.data.reading import Listing, Reading
from common.data.splits.copies import united
from common.data.splits.related import families_of
from common.data.stream import examples as stream
from common.data.stream.examples import streamed_files
from common.data.tables.corrections import Correction
from common.data.tables.labels import Label

# Decoding files: once and into the cache, or as a stream asks for them.

T = TypeVar("T")


def decode_usable(
    examples: Sequence[T],
    file_of: Callable[[T], File],
    decode: Decode,
    settings: str,
    reading: Reading,
) -> tuple[list[T], Decoded]:
    """Decode the items' files, or find them in the cache. Return the usable items and the arrays.

    `settings` must name all that the result of `decode` depends on, its version included. Files
    that are streamed are decoded only when they are asked for.
    """
    files = [file_of(example) for example in examples]
    reading = reading
    if streamed := streamed_files(files, decode, reading.options.skip_bad_files):
        if streamed.skips and not reading.is_training:  # training finds the bad ones as it goes
            examples = [example for i, example in enumerate(examples) if streamed.is_usable(i)]
            streamed = streamed_files(
                [file_of(example) for example in examples], decode, skips=False
            )
        if streamed is None:
            raise UserError("No file of the data can be used.")
        return list(examples), streamed
    arrays, problems = cached_files(files, decode, settings, reading.options.cache_bytes)
    reading.set_aside(problems, has_others=arrays is not None)
    assert arrays is not None
    return [examples[place] for place in arrays.places.tolist()], arrays


# Examples of any kind and sets of them, whether they lie in the cache or are streamed.


class DecodedExample:
    """One of some decoded arrays. A subclass is a dataclass with these two fields."""

    __slots__ = ()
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

    @property
    def cache_key(self) -> str:
        """Names the values, for the cache of their features."""
        return self.digest


@dataclass(frozen=True, slots=True)
class Example(DecodedExample):
    """One example, with its label and its group."""

    name: str
    label: Label
    group: str
    _arrays: Decoded | Sequence[np.ndarray]
    _index: int
    file: File | None = None
    """Held only for `inspect`, and for a sound, to play it."""
    window: Window | None = None
    first_label: Label | None = None
    """The label as first written, where `label` follows a suggestion of `audit`."""
    is_withheld: bool = False
    """Whether `audit` flagged it and the user then left it out. It is still scored."""

    def corrected(self, correction: Correction | None) -> "Example":
        """Return the example as a row of `audit`'s table has it."""
        return replace(self, **vars(correction)) if correction else self

    @property
    def title(self) -> str:
        """Its name and, for a part of a recording, its start and end."""
        return title_of(self.name, self.window)


E = TypeVar("E", bound=DecodedExample)


class ExampleList(list[E]):
    """What a set of examples answers for, whatever its examples are labelled with."""

    noun: ClassVar[str] = "examples"

    def take(self, indices: Iterable[int]) -> Self:
        """Return the examples at these indices."""
        kind: Any = type(self)
        return kind(self[index] for index in indices)

    def sample(self, limit: int) -> Self:
        """Return evenly spaced examples, for statistics that need not read them all."""
        return self.take(stream.sample_indices(self.streamed, len(self), limit))

    def stacked(self, indices: Iterable[int] | None = None) -> np.ndarray:
        """Stack the values of these examples, or of all. They must have one shape."""
        examples = self if indices is None else [self[index] for index in indices]
        threads = torch.get_num_threads()
        if threads == 1 or not isinstance(self[0]._arrays, stream.StreamedFiles):
            return np.stack([example.values for example in examples])
        with ThreadPoolExecutor(threads) as pool:  # a stream is decoded now, while torch waits
            return np.stack(list(pool.map(lambda example: example.values, examples)))

    def digests(self) -> list[str]:
        """Return the digest of each example's content."""
        return [example.digest for example in self]

    @cached_property
    def streamed(self) -> stream.StreamedExamples | None:
        """Where the examples lie in shards, if they are streamed."""
        if not self:
            return None
        return stream.streamed(self[0]._arrays, (example._index for example in self))

    def fingerprint(self) -> str:
        """Digest all that training depends on: the examples' content, and their labels."""
        pairs = [(example.digest, self._supervision(example)) for example in self]
        return f"{len(self)} {self.noun}, {digest_of(pairs)}"

    def _supervision(self, example: E) -> Any:
        raise NotImplementedError


class ExampleSet(ExampleList[Example]):
    """Pictures, sounds or series, with any labels."""

    @classmethod
    def of_arrays(cls, arrays: Any) -> "ExampleSet":
        """Return an example without a label for each of some decoded arrays."""
        return cls(Example(str(index), {}, "", arrays, index) for index in range(len(arrays)))

    def _supervision(self, example: Example) -> Any:
        return sorted(pair for pair in example.label.items() if pair[0])

    @cached_property
    def names(self) -> list[str]:
        return [example.name for example in self]

    @cached_property
    def labels(self) -> list[str]:
        """Each example's class, where there is at most one. Empty where it is not known."""
        return [next(iter(example.label), "") for example in self]

    @cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.labels) - {""})

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each example's index in `classes`, or -1."""
        number = {name: index for index, name in enumerate(self.classes)}
        return np.array([number.get(label, -1) for label in self.labels], np.int64)

    @property
    def groups(self) -> list[str]:
        """Each example's camera, patient or the like. Empty where the data has none."""
        groups = [example.group for example in self]
        return groups if any(groups) else []

    @cached_property
    def families(self) -> np.ndarray:
        """A number for each example, which its copies and near-copies share.

        Windows of one class that touch or overlap show one event, and so count as copies.
        """
        families = families_of(self.listing())
        events = np.arange(len(self))
        for index, (before, example) in enumerate(pairwise(self), start=1):
            if before.window and example.window and before.label == example.label:
                is_next = before.window.recording == example.window.recording
                if is_next and example.window.places.start <= before.window.places.stop:
                    events[index] = events[index - 1]
        return united(families, events) if any(self.windows) else families

    @property
    def windows(self) -> list[Window | None]:
        return [example.window for example in self]

    def labelled(self) -> "ExampleSet":
        """Return the examples that have a class."""
        return ExampleSet(example for example in self if example.label)

    def listing(self) -> Listing:
        """List examples of one class each, to look for copies and groups among them."""
        classes = [(label,) for label in self.labels]
        values = None if self.streamed or any(self.windows) else lambda index: self[index].values
        return Listing(
            "",
            [example.title for example in self],
            self.digests(),
            classes,
            groups=self.groups,
            values=values,
        )

    def describe(self, noun: str) -> str:
        """Count the examples, which are called `noun`, and their classes."""
        unknown = self.labels.count("")
        classes = f", {len(self.classes):,} classes" if self.classes else ", no classes"
        rest = f" ({unknown:,} without a class)" if unknown and self.classes else ""
        return f"{len(self):,} {noun}{rest}{classes}"


def fingerprints(train: ExampleList[Any], val: ExampleList[Any] | None) -> dict[str, str]:
    """Return a task's fingerprint. Test data shapes no run, so it is left out and may change."""
    return {"training": train.fingerprint(), "validation": val.fingerprint() if val else "none"}
