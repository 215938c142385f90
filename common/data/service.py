"""What a predictor hands to `lockstep serve`: how uploads are read, answered and shown."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from common.core.errors import WrongInput
from common.core.samples import Table
from common.data.files.listing import File, Unreadable

T = TypeVar("T")

Answer = dict[str, Any]
"""What the API says of one example. An export's `predict.py` prints the same."""
Source = File | str
"""An uploaded file, or a text to search by."""
MAX_SHOWN = 8
"""A file with more examples gets a table on the page, and not a card for each."""
MAX_ROWS = 200


@dataclass(frozen=True)
class Field:
    """A parameter of the API, and its control on the page."""

    name: str
    title: str
    kind: Literal["files", "text", "number", "switch"] = "files"
    is_sound: bool = False
    is_on_page: bool = True
    """The page sets the others by a button on a card, or by itself."""


FORCE = Field("force", "Take series that are unlike the training data too", "switch", False, False)


@dataclass(frozen=True)
class Uploads:
    """One request's parameters. A file's name is only text, and no path is ever made of it."""

    values: Mapping[str, Any]
    """Of the fields that were given: a list of files or texts, a number, or a switch."""
    is_for_page: bool = False

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)


@dataclass(frozen=True)
class Item:
    """One thing to answer, such as a picture or a row of a table."""

    name: str
    title: str
    """How the page names it."""
    value: Any
    uploads: Uploads
    is_slow: bool = False
    """Slow work has a thread of its own, so that it holds up no other answer."""


@dataclass(frozen=True)
class Failure:
    """Why a file or a row has no answer."""

    name: str
    message: str
    can_force: bool = False


Answered = Sequence[tuple[Item, Answer]]


@dataclass(frozen=True)
class Medium:
    """A picture, a sound or a download on a card."""

    kind: str
    """Such as image/png."""
    content: bytes
    title: str = ""
    file_name: str = ""
    """Given one, it is offered for download."""


@dataclass(frozen=True)
class Card:
    """One answer, for a person."""

    name: str
    headline: str
    warning: str = ""
    bars: Mapping[str, float] = field(default_factory=dict)
    media: Sequence[Medium] = ()
    hits: Sequence[Medium] = ()
    table: Table | None = None
    row_sounds: Sequence[Medium] = ()
    """What a click on each row of the table plays."""
    text: str = ""
    can_explain: bool = False


class Service(ABC):
    """What `lockstep serve` needs of a model."""

    title: str
    """What the model does."""
    about: str
    """What it takes, and what it knows."""
    fields: Sequence[Field]
    answer_fields: Mapping[str, str]
    """The keys of an answer besides `name`, each with its meaning, for `/docs`."""
    example_table: str = ""
    """An empty CSV with the columns that it takes."""

    def sources(self, uploads: Uploads) -> list[Source]:
        """Return what is to be answered."""
        return [*uploads.get("file", ()), *uploads.get("text", ())]

    @abstractmethod
    def reader(self, uploads: Uploads) -> Callable[[Any], Sequence[Item | Failure]]:
        """Return what decodes and checks one of this request's sources."""

    @abstractmethod
    def answer(self, items: Sequence[Item]) -> list[Answer]:
        """Answer the items of one request or of several, together."""

    @abstractmethod
    def cards(self, name: str, answered: Answered) -> list[Card]:
        """Show the answers for the source with this name."""

    def results(self, answered: Answered) -> dict[str, Table]:
        """Return those answers as the CSV that the recipe's command writes, by its file's name."""
        return {}


def decoded(file: File, decode: Callable[[bytes], T]) -> T:
    """Decode an upload, or raise an error that names it."""
    try:
        return decode(file.read())
    except Unreadable as error:
        raise WrongInput(f"{file.name} {error}.") from None
