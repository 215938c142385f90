"""Many short texts in one block of memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa


class Texts(Sequence[str]):
    """A compact list of texts. Python's own strings would pin the memory that reading used."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        self._column = column

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        """Store the texts as bytes, since a file's name need not be valid Unicode."""
        return cls(pa.array([t.encode(errors="surrogatepass") for t in texts], pa.large_binary()))

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        return _text(self._column[index].as_py())

    def __iter__(self) -> Iterator[str]:
        return map(_text, self._column.to_pylist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def _text(value: str | bytes) -> str:
    return value.decode(errors="surrogatepass") if isinstance(value, bytes) else value
