"""Answering a request file by file, in parts small enough that other requests get their turns."""

import io
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from common.core.batches import chunks
from common.core.errors import UnlikeTraining, UserError
from common.data.files.listing import Unreadable, zip_members
from common.data.reading import Reading
from common.data.service import Answer, Answered, Failure, Item, Service, Source, Uploads
from common.tools.serving.workers import Workers

ITEMS_IN_A_TURN = 32


@dataclass
class Part:
    """One file or text of a request, and what becomes of it."""

    upload: int
    """Which of the request's files it is or, if that is a zip, lies in."""
    name: str
    source: Source | Failure
    entries: Sequence[Item | Failure] = ()
    outcomes: list[Answer | Failure] = field(default_factory=list)
    """One for each entry."""

    @property
    def answered(self) -> Answered:
        pairs = zip(self.entries, self.outcomes, strict=True)
        return [(e, o) for e, o in pairs if isinstance(e, Item) and not isinstance(o, Failure)]

    @property
    def failures(self) -> list[Failure]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Failure)]


def parts_of(service: Service, uploads: Uploads) -> list[Part]:
    """List a request's files and texts, with the members of a zip in its place."""
    return [
        Part(number, source if isinstance(source, str) else source.name, source)
        for number, upload in enumerate(service.sources(uploads))
        for source in _unpacked(upload)
    ]


def _unpacked(source: Source) -> Sequence[Source | Failure]:
    if isinstance(source, str) or source.suffix != ".zip":
        return [source]
    try:
        members = list(zip_members(io.BytesIO(source.content()), source.name, Reading()))
    except UserError as error:
        return [Failure(source.name, str(error))]
    files = [replace(file, where=file.name, stamp="") for file in members]
    return sorted(files, key=lambda file: file.name) or [
        Failure(source.name, f"{source.name} is empty.")
    ]


async def answer_parts(
    workers: Workers, uploads: Uploads, parts: Sequence[Part], only: str | None = None
) -> AsyncIterator[Part]:
    """Yield each part once it has its outcomes. With `only`, just the item of that title has."""
    read = await workers.aside(workers.service.reader, uploads)
    unread = iter(parts)
    while some := await workers.aside(_read_some, read, unread, only):
        items = [entry for part in some for entry in part.entries if isinstance(entry, Item)]
        found = []
        for is_slow, alike in groupby(items, lambda item: item.is_slow):
            run = list(alike)
            for turn in chunks(len(run), 1 if is_slow else ITEMS_IN_A_TURN):
                found += await workers.answer(run[turn.start : turn.stop])
        in_turn = iter(found)
        for part in some:
            outcomes = [next(in_turn) if isinstance(e, Item) else e for e in part.entries]
            yield replace(part, outcomes=outcomes)


def _read_some(
    read: Callable[[Source], Sequence[Item | Failure]], parts: Iterator[Part], only: str | None
) -> list[Part]:
    """Read parts until they make a turn's work."""
    some = []
    count = 0
    for part in parts:
        entries = _entries(read, part)
        if only is not None:
            entries = [
                entry for entry in entries if isinstance(entry, Item) and entry.title == only
            ]
        some.append(replace(part, entries=entries))
        count += len(entries)
        if count >= ITEMS_IN_A_TURN or any(isinstance(e, Item) and e.is_slow for e in entries):
            break
    return some


def _entries(
    read: Callable[[Source], Sequence[Item | Failure]], part: Part
) -> Sequence[Item | Failure]:
    if isinstance(part.source, Failure):
        return [part.source]
    try:
        return read(part.source)
    except Unreadable as error:
        return [Failure(part.name, f"{part.name} {error}.")]
    except UserError as error:
        return [Failure(part.name, str(error), isinstance(error, UnlikeTraining))]
