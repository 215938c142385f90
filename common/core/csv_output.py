"""Writing CSV in which users' text stays text, even in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from common.core.errors import UserError
from common.core.storage import replacing

FORMULA = re.compile(r"'*[=+\-@\t\r]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")

Cells = Sequence[object]


def escape_cell(cell: object) -> str:
    """Put an apostrophe before text that a spreadsheet would run. Numbers such as -1 stay."""
    text = f"{cell:.7g}" if isinstance(cell, float) else str(cell)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def unescape_cell(text: str) -> str:
    """Undo `escape_cell`."""
    return text[1:] if text.startswith("'") and escape_cell(text[1:]) == text else text


def to_csv(header: Cells, rows: Iterable[Cells]) -> str:
    file = io.StringIO()
    _write(file, header, rows)
    return file.getvalue()


def write_csv(path: Path, header: Cells, rows: Iterable[Cells]) -> None:
    with (
        replacing(path, UserError) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        _write(file, header, rows)


def _write(file: io.TextIOBase, header: Cells, rows: Iterable[Cells]) -> None:
    writer = csv.writer(file)
    writer.writerow(map(escape_cell, header))
    writer.writerows(map(escape_cell, row) for row in rows)
