"""Series as the classifier's examples, sorted into splits."""

from collections.abc import Sequence
from dataclasses import replace

from common.core.cache_folder import digest_of
from common.core.console import notice
from common.data.cache.arrays import computed_arrays
from common.data.cache.arrow_files import Arrays
from common.data.files.listing import File
from common.data.layout.assembly import MAIN_SPLITS
from common.data.sources.opening import open_source
from common.methods.classifier.data.items import Item, Labelled
from common.series.io.examples import Series, SeriesSource, read_examples
from common.series.io.files import SERIES
from common.series.io.hints import Hints

MOST_VALUES_HELD = 1 << 24


def read_series(source: str, hints: Hints, channels: int | None = None) -> dict[str, Labelled]:
    """Read each split's series as float32 (time, channels), with `channels` channels if given."""
    return read_source_of_series(source, replace(hints, channels=channels))[0]


def read_source_of_series(
    source: str | File, hints: Hints
) -> tuple[dict[str, Labelled], SeriesSource]:
    """Read what `--data` names, or a file at hand. Return its splits, and the facts about them."""

    def read() -> tuple[dict[str, Labelled], SeriesSource]:
        opened = source if isinstance(source, File) else open_source(source, SERIES, hints.reading)
        found = read_examples(opened, hints)
        parts = _into_parts(found.series, hints)
        if not isinstance(source, File):  # which may be an upload, and must not reach the disk
            parts = {name: _mapped_if_large(part) for name, part in parts.items()}
        return parts, replace(found, series=[])

    return hints.reading.once(("series", source, repr(hints)), read)


def _mapped_if_large(items: Labelled) -> Labelled:
    """Move many series into the cache, whose memory the processes share and the system reclaims."""
    if sum(item.size for item in items) <= MOST_VALUES_HELD:
        return items
    identity = f"series {digest_of([item.length for item in items])}"
    digests = [item.digest for item in items]
    arrays = computed_arrays(identity, digests, lambda: [item.values for item in items])
    arrays = Arrays(arrays.path)  # which does not hold on to the series to make them again
    return Labelled(replace(item, _arrays=arrays, _index=at) for at, item in enumerate(items))


def _into_parts(series: Sequence[Series], hints: Hints) -> dict[str, Labelled]:
    parts: dict[str, Labelled] = {}
    for own in series:
        item = Item(own.name, own.label, own.group, [own.values], 0, window=own.window)
        parts.setdefault("train" if hints.keeps_order else own.split, Labelled()).append(item)
    is_split = hints.reading.is_training and len(parts) > 1
    for name in [name for name in parts if is_split and name not in MAIN_SPLITS]:
        count = len(parts.pop(name))
        notice(f"Left out {count:,} series that are no part of train, val or test ({name}).")
    return parts
