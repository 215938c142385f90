"""What the services of all kinds of data share: reading an upload, and showing an example."""

import io
import re
from collections.abc import Callable
from dataclasses import replace

from PIL import Image

from common.core.errors import UserError
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions
from common.data.reading import RowLog
from common.data.service import FORCE, Failure, Field, Item, Medium, Uploads
from common.encoding.modality import Modality

SHOWN_SIDE = 160


def upload_fields(modality: Modality) -> list[Field]:
    """Return the fields that every model of this kind of data has."""
    files = Field("file", modality.upload_title, is_sound=modality.is_sound)
    return [files, FORCE] if modality.name == "series" else [files]


def read_items(
    modality: Modality, file: File, options: ReaderOptions, uploads: Uploads
) -> list[Item | Failure]:
    """Decode an upload. A row that cannot be read fails alone, in its place."""
    log = RowLog()
    options = replace(options, reading=replace(options.reading, row_log=log))
    entries: list[tuple[str, Item | Failure]] = []
    try:
        examples = modality.read_upload(file, options)
    except UserError as error:
        message = f"{error} {modality.misfit(file, options)}".strip()
        entries.append(("", Failure(file.name, message)))
        examples = ExampleSet()
    for example in examples:
        place = log.places.get(example.name.removeprefix(f"{file.name}:"), "")
        title = _as_rows(f"{example.name if log.are_named else file.name}, {place}")
        entries.append(
            (place, Item(example.name, title if place else example.title, example, uploads))
        )
    entries += [(here, Failure(file.name, _as_rows(text))) for here, text in log.problems.items()]
    return [entry for _, entry in sorted(entries, key=lambda pair: _line_of(pair[0]))]


def _line_of(place: str) -> int:
    found = re.search(r"(\d+),?$", place)
    return int(found[1]) if found else 0


def _as_rows(text: str) -> str:
    """Call the lines of a table what a spreadsheet calls them."""
    return re.sub(r", line (\d+)", r", row \1", text)


def checked(
    entries: list[Item | Failure], check: Callable[[ExampleSet], None], misfit: Callable[[], str]
) -> list[Item | Failure]:
    """Put a failure in the place of each item that is unlike the training data."""

    def problem(some: list[Item]) -> str:
        try:
            check(ExampleSet(replace(item.value, name=item.title) for item in some))
        except UserError as error:
            return str(error)
        return ""

    items = [entry for entry in entries if isinstance(entry, Item)]
    if not items or items[0].uploads.get("force") or not (of_all := problem(items)):
        return entries
    problems = [problem([entry]) if isinstance(entry, Item) else "" for entry in entries]
    if all(problems):
        return [Failure(items[0].name, f"{of_all} {misfit()}".strip(), can_force=True)]
    return [
        Failure(entry.name, found, can_force=True) if found else entry
        for entry, found in zip(entries, problems, strict=True)
    ]


def shown(modality: Modality, example: Example) -> list[Medium]:
    """Return an uploaded example as a person can look at it, or listen to it."""
    if modality.is_sound and example.window:
        return [Medium("audio/ogg", sound) for sound in modality.excerpts([example])]
    if example.file and modality.is_sound:
        return modality.media(example.file)
    picture = Image.fromarray(modality.thumbnail(example))
    picture.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    picture.save(file := io.BytesIO(), "PNG")
    return [Medium("image/png", file.getvalue(), f"Your {modality.singular}")]
