"""A table's column names and cells. Every cell stays text until a reader wants a number."""

import ast
import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal

from common.core.errors import UserError

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null", "none")
GROUPED = re.compile(r"([+-]?\d{1,3}([,.'\s])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?")
"""A number with thousands, as `3,120.5`: its whole part, the separator, and any decimals."""


UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003ffff"
)
"""The scripts that put no spaces between words: Thai, Lao, Burmese, Khmer, Japanese and Chinese."""


class Header(str):
    """A column's key, which remembers how the table spells it."""

    spelling: str

    def __new__(cls, spelling: str) -> "Header":
        header = super().__new__(cls, column_key(spelling))
        header.spelling = spelling.strip()
        return header

    @staticmethod
    def typed(column: str) -> str:
        """Return a column's name as the table spells it."""
        return column.spelling if isinstance(column, Header) else column


class Padded(str):
    """A cell without the spaces at its ends, which a file's name may really have."""

    whole: str


def stripped(cell: str) -> str:
    """Return a cell without the white space around it."""
    text = cell.strip()
    if not text or len(text) == len(cell):
        return text
    padded = Padded(text)
    padded.whole = cell
    return padded


def column_key(name: str) -> str:
    """Normalise a column's name, so that `File Name ` and `file_name` are one column."""
    name = name.strip()
    if name[:2].lower() == "p_":  # a class's name follows, and -1 is not 1, nor A a
        return "p_" + name[2:]
    return re.sub(r"[\s_-]+", "_", name.lower())


def label_key(name: str) -> str:
    """Return a label without what is only spelling: case, spaces, and the zeros of 1.0."""
    key = " ".join(name.casefold().split())
    return str(Decimal(key).normalize()) if re.fullmatch(r"[+-]?\d{1,25}(\.\d*)?", key) else key


def find_column(columns: Iterable[str], default_names: Sequence[str]) -> str | None:
    """Return the first of these names that is a column, or None."""
    present = set(columns)
    return next((name for name in default_names if name in present), None)


def is_number(cell: str) -> bool:
    """Whether a cell is a number or a missing value."""
    try:
        float(cell.replace(",", ".", 1).replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return cell.strip().lower() in MISSING or bool(GROUPED.fullmatch(cell))
    return "_" not in cell  # Python would read 1_000


def to_number(cell: str, where: str) -> float:
    """Read a cell as a number, or as NaN if it is missing. A decimal comma works."""
    try:
        return float(cell.replace(",", ".", 1).replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        if cell.strip().lower() in MISSING:
            return math.nan
        if grouped := GROUPED.fullmatch(cell):
            return to_number(grouped[1].replace(grouped[2], "") + (grouped[3] or ""), where)
        remedy = "Correct it"
        if re.fullmatch(r"[+-]?\d[\d.,]*", cell):
            remedy += ", or name the decimal mark with --decimal"
        raise UserError(f"{where} has {cell[:40]!r} where a number belongs. {remedy}.") from None


def as_text(value: object) -> str:
    """Turn a cell of a typed table into text. A list or an object becomes JSON."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else stripped(str(value))


def as_list(cell: str) -> list[str] | None:
    """Return the items of a cell that holds a list in JSON's or Python's notation, else None."""
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := parse(cell), list):
                    return [as_text(item) for item in items]
    return None
