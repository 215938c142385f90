"""Reading a CSV or JSON Lines file as people and spreadsheets write it. Every cell stays text."""

import ast
import codecs
import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from common.core.errors import UserError

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null", "none")


class NoSuchColumn(UserError):
    """The table may be sound, but about something else."""


class Header(str):
    """A column's key, which remembers how the table spells it."""

    spelling: str

    def __new__(cls, spelling: str) -> "Header":
        header = super().__new__(cls, column_key(spelling))
        header.spelling = spelling.strip()
        return header

    @staticmethod
    def typed(column: str) -> str:
        return column.spelling if isinstance(column, Header) else column


def column_key(name: str) -> str:
    """Normalise a column's name, so that `File Name ` and `file_name` are one column."""
    name = name.strip()
    if name[:2].lower() == "p_":  # a class's name follows, and -1 is not 1, nor A a
        return "p_" + name[2:]
    return re.sub(r"[\s_-]+", "_", name.lower())


def find_column(columns: Iterable[str], usual_names: Sequence[str]) -> str | None:
    present = set(columns)
    return next((name for name in usual_names if name in present), None)


def is_number(cell: str) -> bool:
    """Whether a cell is a number or a missing value."""
    with suppress(UserError):
        to_number(cell, "")
        return True
    return False


def to_number(cell: str, where: str) -> float:
    """Read a cell as a number, or as NaN if it is missing. A decimal comma works."""
    try:
        return float(cell.replace(",", ".", 1))
    except ValueError:
        if cell.strip().lower() in MISSING:
            return math.nan
        raise UserError(f"{where} has {cell[:40]!r} where a number belongs. Correct it.") from None


def read_table(content: bytes, where: str, key_names: Sequence[str]) -> list[dict[str, str]]:
    """Read the rows under the first line that has one of `key_names`."""
    text = decode_text(content, where)
    if where.lower().endswith(".jsonl"):
        return _json_lines(text, where, key_names)
    for delimiter in ",;\t|":
        lines = read_lines(text, delimiter, where)
        for _, cells in lines:
            if find_column(map(column_key, cells), key_names):
                return [row for _, row in under_header(cells, lines, delimiter, where)]
    raise NoSuchColumn(
        f"{where} has no header with a {key_names[0]} column. Add one, or give --file-column."
    )


def read_lines(text: str, delimiter: str, where: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each line that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            if any(cells := [cell.strip() for cell in raw]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{where}, line {reader.line_num}, is not CSV: {error}.") from None


def under_header(
    names: Sequence[str], lines: Iterable[tuple[int, list[str]]], delimiter: str, where: str
) -> Iterator[tuple[int, dict[str, str]]]:
    header: list[str] = [Header(name) for name in names]
    if twice := [key for key, count in Counter(header).items() if key and count > 1]:
        raise UserError(f"{where} has two columns named {twice[0]}. Rename one.")
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise UserError(
                f"{where}, line {number}, has more cells than the header. Put quotes around a cell "
                f"that holds {delimiter!r}."
            )
        yield number, dict(zip(header, cells + [""] * len(header), strict=False))


def as_text(value: object) -> str:
    """Turn a cell of a typed table into text. A list becomes JSON."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip()


def as_list(cell: str) -> list[str] | None:
    """Return the items of a cell that holds a list in JSON's or Python's notation, else None."""
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := parse(cell), list):
                    return [as_text(item) for item in items]
    return None


def decode_text(content: bytes, where: str) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encodings = ("utf-16",) if is_wide else ("utf-8-sig", "cp1252")
    for encoding in encodings:
        try:
            return content.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise UserError(f"{where} is not text in a known encoding. Save it as UTF-8.")


def _json_lines(text: str, where: str, key_names: Sequence[str]) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        if not line.strip():
            continue
        try:
            rows.append({Header(name): as_text(value) for name, value in json.loads(line).items()})
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"{where}, line {number}, is not a JSON object. Correct it.") from None
        if not find_column(rows[-1], key_names):
            raise UserError(f"{where}, line {number}, has no {key_names[0]}. Add it.")
    return rows
