"""What a predictor hands to `lockstep serve`: how uploads are read, answered and shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from common.core.errors import WrongInput
from common.core.samples import Table
from common.data.files.listing import File, Unreadable

T = TypeVar("T")

Answer = dict[str, Any]
"""What an export's `predict.py` prints of one example."""
MAX_SHOWN = 8


@dataclass(frozen=True)
class Uploads:
    """One request's files. Their names are only text, and no path is ever made of them."""

    files: Sequence[File]
    targets: Sequence[File] = ()
    force: bool = False
    texts: Sequence[str] = ()


@dataclass(frozen=True)
class Field:
    """A place on the page to drop files into, or to type in."""

    name: str
    title: str
    is_sound: bool = False
    is_text: bool = False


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
    table: Table | None = None
    text: str = ""


class Service(Protocol):
    """What `lockstep serve` needs of a model."""

    @property
    def about(self) -> str: ...

    @property
    def fields(self) -> Sequence[Field]: ...

    def read(self, uploads: Uploads) -> list[Any]:
        """Decode and check the files, and return their examples."""

    def answer(self, examples: Sequence[Any]) -> list[Answer]:
        """Answer the examples of one request or of several, together."""

    def show(self, uploads: Uploads) -> list[Card]: ...


def decoded(file: File, decode: Callable[[bytes], T]) -> T:
    """Decode an upload, or raise an error that names it."""
    try:
        return decode(file.read())
    except Unreadable as error:
        raise WrongInput(f"{file.name} {error}.") from None
