"""Decoding files: once and into the cache, or as a stream asks for them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from common.core.errors import UserError
from common.data.cache.decoded import Decode, Decoded
from common.data.cache.files import cached_files
from common.data.files.listing import File
from common.data.reading import Reading
from common.data.stream.examples import streamed_files

T = TypeVar("T")


def decode_usable(
    items: Sequence[T],
    file_of: Callable[[T], File],
    decode: Decode,
    settings: str,
    reading: Reading,
) -> tuple[list[T], Decoded]:
    """Decode the items' files, or find them in the cache. Return the usable items and the arrays.

    `settings` must name all that the result of `decode` depends on, its version included. Files
    that are streamed are decoded only when they are asked for.
    """
    files, reading = [file_of(item) for item in items], reading
    if streamed := streamed_files(files, decode, reading.options.skip_bad_files):
        if streamed.skips and not reading.is_training:  # training finds the bad ones as it goes
            items = [item for at, item in enumerate(items) if streamed.is_usable(at)]
            streamed = streamed_files([file_of(item) for item in items], decode, skips=False)
        if streamed is None:
            raise UserError("No file of the data can be used.")
        return list(items), streamed
    arrays, problems = cached_files(files, decode, settings, reading.options.cache_bytes)
    reading.set_aside(problems, has_others=arrays is not None)
    assert arrays is not None
    return [items[place] for place in arrays.places.tolist()], arrays
