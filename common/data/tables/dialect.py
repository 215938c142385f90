"""How a table is written: its encoding, delimiter, quotes and header.

Every reader of tables decides these here, once for a whole file.
"""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat

import numpy as np
from charset_normalizer import from_bytes

from common.core.console import notice
from common.core.errors import UserError
from common.data.cells import (
    Header,
    as_text,
    column_key,
    is_number,
    stripped,
    to_number,
)
from common.data.reading import DELIMITER_NAMES, Reading
from common.data.tables.large import Line, Lines, WideLine, WideRow

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
DELIMITERS = "\t;|, "
QUOTED_CELL = re.compile(r'(?<![^\t;|,\n])"(?:[^"\t]|"")*+"(?![^\t;|,\r\n])')
LINES_SAMPLED = 200
LARGE_TABLE, WIDE_TABLE = 1_000_000, 16
"""In characters, and in columns."""


def decode(content: bytes, where: str, encoding: str | None = None) -> tuple[str, str]:
    """Return a file's text, and a notice if its encoding is a guess other than UTF-8."""
    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff"), ""
        except UnicodeError:
            raise UserError(f"{where} is not {encoding} text. Check --encoding.") from None
    matches = from_bytes(
        content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise UserError(
            f"{where} is not text in a known encoding. Save it as UTF-8, or give --encoding."
        )
    # Not `best()`, which takes some short, valid UTF-8 for Windows-1252.
    best = min(matches, key=lambda match: ENCODINGS.index(match.encoding))
    text = str(best).removeprefix("\ufeff")
    if best.encoding == "utf_8":
        return text, ""
    word = re.search(r"\w*[^\x00-\x7f]+\w*", text)
    example = f", as in {word[0][:30]}" if word else ""
    return text, (
        f"{where} is not UTF-8, and is read as {best.encoding.replace('_', '-')}{example}. If that "
        "is wrong, name its encoding with --encoding, such as cp1251."
    )


def decode_text(content: bytes, where: str, reading: Reading) -> str:
    """Return the text of a file that is certain to be used."""
    text, guess = decode(content, where, reading.options.encoding)
    reading.report.used.add("encoding")
    if guess:
        notice(guess)
    return text


def split_lines(
    text: str, where: str, delimiter: str | None = None, is_numbers: bool = False
) -> Sequence[Line]:
    """Split a text's lines that are not empty, at the given delimiter or the one it shows.

    A large table that is wide, or `is_numbers`, is held by Arrow.
    """
    if declared := re.match(r'"?sep=(.)"?\r?\n', text):  # Excel's hint
        text = "\n" + text[declared.end() :]
        delimiter = delimiter or declared[1]
    delimiter = DELIMITER_NAMES.get(delimiter or "", delimiter) or find_delimiter(text)
    if delimiter == " ":
        text = "\n".join(" ".join(line.split()) for line in _physical_lines(text))
    is_wide = text.count(delimiter) >= WIDE_TABLE * (text.count("\n") + 1)
    if len(text) < LARGE_TABLE or not (is_wide or is_numbers):
        return list(read_lines(text, delimiter, where))
    ends = re.escape(delimiter) + r"\r\n"
    bare = re.sub(rf'"(?<![^{ends}]")([^"{ends}]*)"(?![^{ends}])', r"\1", text)  # needless quotes
    if '"' in bare:
        return Lines.of(read_lines(text, delimiter, where))
    return Lines.split(bare, delimiter)


def find_delimiter(text: str) -> str:
    """Choose the delimiter that gives every line as many cells, and else the most numbers."""
    start = QUOTED_CELL.sub(lambda cell: " ".join(cell[0].splitlines()), text[:1_000_000])
    lines = [line.strip(" ") for line in _physical_lines(start) if line.strip()]
    digits = [sum(map(str.isdigit, line[:80])) / len(line[:80]) for line in lines[:LINES_SAMPLED]]
    first = next((i for i in range(len(digits)) if min(digits[i:]) > 0.5), 0)
    if len(digits) - first > 3:  # a block of text above the numbers has no say, but for its header
        lines = lines[max(0, first - 1) :]
    sample = re.sub(r'"[^"\n]*"', "x", "\n".join(lines[:LINES_SAMPLED])).split("\n")

    def score(mark: str) -> tuple[bool, bool, float, float]:
        rows = [line.split(None if mark == " " else mark) for line in sample]
        parted = [row for row in rows if len(row) > 1]
        if 2 * len(parted) < len(rows):
            return False, False, 0, 0
        cells = [cell.strip() for row in parted for cell in row[:50]]
        numbers = sum(not cell.endswith(",") and is_number(cell) for cell in cells) / len(cells)
        evenness = max(Counter(map(len, parted)).values()) / len(rows)
        numbers = round(numbers, 1) if numbers > 0.5 else 0
        if mark == " " and not numbers:  # any sentence has spaces
            return False, False, 0, evenness
        return True, evenness == 1, numbers, evenness

    scores = {mark: score(mark) for mark in DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else ","


def read_lines(text: str, delimiter: str, where: str) -> Iterator[Line]:
    """Yield the number and the cells of each row that is not empty, as RFC 4180 defines them.

    Where a quote breaks that standard, it is a plain character, and its row ends with its line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text) + 2, 2**31 - 1)))
    physical = _physical_lines(text)
    spaced = f'{delimiter} "' in text
    start = 0
    while start < len(physical):
        rest = (f"{physical[index]}\n" for index in range(start, len(physical)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        first = start
        with suppress(csv.Error):
            for cells in reader:
                is_several_lines = first + reader.line_num > start + 1
                if is_several_lines and delimiter == "\t" and any("\t" in cell for cell in cells):
                    break  # no cell of a TSV holds a tab
                if any(cells := [stripped(cell) for cell in cells]):
                    yield start + 1, cells
                start = first + reader.line_num
        if start < len(physical):
            cells = [stripped(cell) for cell in _unquoted(physical[start], delimiter)]
            start += 1
            if any(cells):
                yield start, cells


def _physical_lines(text: str) -> list[str]:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.split("\n")


def _unquoted(line: str, delimiter: str) -> list[str]:
    """Split a line in which one quote is a plain character. Quotes that pair up still count."""
    cell = rf' *"((?:[^"]|"")*)" *(?={re.escape(delimiter)})|([^{re.escape(delimiter)}]*)'
    found = re.findall(rf"(?:{cell}){re.escape(delimiter)}", line + delimiter)
    return [quoted.replace('""', '"') or plain for quoted, plain in found]


def find_header(
    lines: Sequence[Line],
    known: Collection[str] = (),
    is_data: Callable[[Sequence[str]], bool] | None = None,
) -> tuple[list[str] | None, list[Line]]:
    """Return the header, if there is one, and the lines below it. Titles above it are dropped.

    `known` are names that show a header. `is_data` tells a line of data in a table of text.
    """
    lines = list(lines)
    if is_data and len(lines) > 1 and list(lines[0][1]) == [str(len(lines) - 2)]:
        lines.pop(0)  # the count of the rows, above their header
    while len(lines) > 1 and not (is_data and is_data(lines[0][1])) and _is_title(lines, known):
        lines.pop(0)
    if lines and _is_header(lines[0][1], lines[1:], known, is_data):
        return list(lines[0][1]), lines[1:]
    return None, lines


def _names_known(cells: Sequence[str], known: Collection[str]) -> bool:
    return any(column_key(cell) in known or cell[:2].lower() == "p_" for cell in cells if cell)


def _is_title(lines: Sequence[Line], known: Collection[str]) -> bool:
    first = lines[0][1]
    below = [cells for _, cells in lines[1:LINES_SAMPLED]]
    filled = [cell for cell in first if cell]
    numbers = sum(map(is_number, filled))
    if numbers >= max(2, len(filled) - 1) or numbers == len(filled):
        return False  # a short series
    if first[0].startswith("#") and not _names_known(first, known):
        return True
    typical = np.median([sum(map(bool, cells)) for cells in below])
    has_header_below = any(_names_known(c, known) and len(c) > len(filled) for c in below[:10])
    is_index_header = not first[0] and len(filled) == len(first) - 1
    if _names_known(first, known) or is_index_header:
        return False
    return bool(len(filled) == 1 < typical or 2 * len(filled) < typical or has_header_below)


def _is_header(
    cells: Sequence[str],
    below: Sequence[Line],
    known: Collection[str],
    is_data: Callable[[Sequence[str]], bool] | None,
) -> bool:
    if is_data:
        return not is_data(cells) and not all(map(is_number, cells))
    if _names_known(cells, known):
        return True
    numbers = cells[1:] if not cells[0] else cells  # pandas leaves its index without a name
    if len(numbers) > 2 and list(numbers) == [str(n) for n in range(len(numbers))]:
        return True
    texts = [i for i, cell in enumerate(cells) if not is_number(cell)]
    if texts in ([0], [len(cells) - 1]) and len(cells) > 2:
        # One name beside numbers is a label, unless it is the only one beside a time axis.
        (index,) = texts
        steps = np.diff([to_number(cell, "") for cell in cells if is_number(cell)])
        is_axis = len(steps) > 2 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.02)
        return len(below) > 2 and is_axis and all(cells[index] not in row for _, row in below)
    # One odd cell among numbers is a mistake in a series, not a header.
    return 2 * len(texts) > len(cells)


def under_header(
    names: Sequence[str], lines: Iterable[Line], delimiter: str, where: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each line's number, and its cells by their columns."""
    split = ((number, list(cells)) for number, cells in lines)
    return ((number, dict(row)) for number, row in rows_under(names, split, delimiter, where))


def rows_under(
    names: Sequence[str], lines: Iterable[Line], delimiter: str, where: str
) -> Iterator[tuple[int, Mapping[str, str]]]:
    """Like `under_header`, but a wide line stays as it is until its cells are asked for."""
    header: list[str] = [Header(name) for name in names]
    if twice := [key for key, count in Counter(header).items() if key and count > 1]:
        raise UserError(f"{where} has two columns named {twice[0]}. Rename one.")
    places = {column: place for place, column in enumerate(header)}
    for number, cells in lines:
        if any(cells[len(header) :]):
            mark = repr(delimiter) if delimiter else "the delimiter"
            raise UserError(
                f"{where}, line {number}, has more cells than the header. Put quotes around a cell "
                f"that holds {mark}."
            )
        if isinstance(cells, WideLine):
            yield number, WideRow(places, cells)
        else:
            yield number, dict(zip(header, chain(cells, repeat("")), strict=False))


def json_lines(text: str, where: str) -> list[dict[str, str]]:
    """Read a file with a JSON object on each line as rows of text."""
    rows: list[dict[str, str]] = []
    for number, line in enumerate(_physical_lines(text), start=1):
        if not line.strip():
            continue
        try:
            rows.append({Header(name): as_text(value) for name, value in json.loads(line).items()})
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"{where}, line {number}, is not a JSON object. Correct it.") from None
    return rows
