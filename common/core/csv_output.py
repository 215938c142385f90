"""Writing CSV in which users' text stays text, even in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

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
    """Return rows as CSV text, in which a spreadsheet runs no cell as a formula."""
    file = io.StringIO()
    write_rows(file, header, rows)
    return file.getvalue()


def write_rows(file: io.TextIOBase, header: Cells, rows: Iterable[Cells]) -> None:
    """Write a header and rows, with each cell escaped."""
    writer = csv.writer(file)
    writer.writerow(map(escape_cell, header))
    writer.writerows(map(escape_cell, row) for row in rows)
