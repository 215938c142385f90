"""A recipe of the user's own, as `lockstep serve` offers it."""

import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import replace
from mimetypes import guess_type
from typing import Any

from common.core.samples import Table, as_sample
from common.data.files.listing import File
from common.data.service import Answer, Answered, Card, Field, Item, Medium, Service, Uploads
from common.models.own_network import FilePredictor

LONGEST_SHOWN = 300


class OwnService(Service):
    """Serves what a `FilePredictor` says of each uploaded file."""

    def __init__(self, predictor: FilePredictor) -> None:
        self.predictor = predictor
        self.title = f"Try {predictor.saved.config.recipe}"
        self.about = "It takes files like those that it was trained on, or a zip of them."
        if predictor.reads_arrays:
            self.about = f"It takes a .npy or .npz with the arrays {predictor.arrays_in_words}."
        self.fields = [Field("file", "Files")]
        self.answer_fields = {"...": "The recipe's own values. A picture or sound is a data URL"}

    def reader(self, uploads: Uploads) -> Callable[[File], Sequence[Item]]:
        def read(file: File) -> list[Item]:
            example = self.predictor.read(file.read(), file.name)
            return [Item(file.name, file.name, example, uploads)]

        return read

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        results = (self.predictor.answer(item.value) for item in items)
        return [
            {"name": item.name} | {name: _as_json(value) for name, value in result.items()}
            for item, result in zip(items, results, strict=True)
        ]

    def cards(self, name: str, answered: Answered) -> list[Card]:
        return [_card(name, answer) for _, answer in answered]

    def results(self, answered: Answered) -> dict[str, Table]:
        rows = [{n: v for n, v in answer.items() if not _is_medium(v)} for _, answer in answered]
        return {"predictions.csv": Table(list(rows[0]), [list(row.values()) for row in rows])}


class _DataUrl(str):
    """A picture or a sound in an answer, which the page can tell from a text that looks so."""

    medium: Medium


def _as_json(value: Any) -> Any:
    """Keep numbers, texts and their lists. Turn any other sample into a data URL."""
    if getattr(value, "ndim", 2) < 2:
        return value.tolist()
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        sample = as_sample(value)
    medium = Medium(guess_type(f"file{sample.suffix}")[0] or "", sample.render())
    url = _DataUrl(f"data:{medium.kind};base64,{b64encode(medium.content).decode()}")
    url.medium = medium
    return url


def _is_medium(value: Any) -> bool:
    return isinstance(value, _DataUrl)


def _card(name: str, answer: Answer) -> Card:
    """Show the first plain value as the headline, and the others in a table."""
    values = {title: value for title, value in answer.items() if title != "name"}
    media = [replace(v.medium, title=title) for title, v in values.items() if _is_medium(v)]
    rows = [(title, _shown(value)) for title, value in values.items() if not _is_medium(value)]
    headline = ": ".join(rows[0]) if rows else ""
    return Card(name, headline, media=media, table=Table(("", ""), rows[1:]))


def _shown(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= LONGEST_SHOWN else f"{text[:LONGEST_SHOWN]}…"
