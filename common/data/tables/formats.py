"""Reading a table of any format into rows of text: delimited text, JSON, Parquet or Excel."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from common.core.csv_output import unescape_cell
from common.core.errors import UserError, first_line
from common.data.cells import Header, as_text, column_key, find_column
from common.data.files.archives import check_unpacked_size
from common.data.files.listing import File
from common.data.reading import Reading, ReadingFlags
from common.data.rows import FILE_COLUMNS
from common.data.splits.names import split_of_word
from common.data.tables.arrow import check_parquet_size, class_names, text_columns
from common.data.tables.dialect import (
    LINES_SAMPLED,
    decode,
    decode_text,
    find_delimiter,
    find_header,
    json_lines,
    split_lines,
    under_header,
)
from common.data.tables.labels import LABEL_COLUMNS
from common.data.tables.large import Line
from common.data.tables.tool_exports import (
    Cells,
    coco_rows,
    cvat_rows,
    flat_tasks,
    is_coco,
    tidy_export,
)

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".psv", ".lst", ".list")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
CELLS_SAMPLED = 50


@dataclass
class Table:
    """A table's rows, in which every cell is text."""

    file: File
    rows: list[Cells]
    has_header: bool = True
    """Without one, the columns are named 1, 2, 3 and so on."""
    guess: str = ""
    """A notice about its encoding, to be given if the table is used."""
    line_numbers: Sequence[int] = ()
    """Where each row starts in the file, if it has lines."""
    is_of_tool: bool = False
    """Whether it is COCO's JSON or CVAT's XML."""

    def row_name(self, index: int) -> str:
        """Name a row for a message."""
        if len(self.line_numbers) == len(self.rows):
            return f"{self.file.where}, line {self.line_numbers[index]},"
        return f"{self.file.where}, entry {index + 1},"

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.rows)))

    def values(self, column: str) -> list[str]:
        """Return a column's cells."""
        return [row.get(column, "") for row in self.rows]


def read_any_table(file: File, options: ReadingFlags, is_file_name: Callable[[str], bool]) -> Table:
    """Read a table that may name files. A first line with such a name is no header."""
    content = file.content()
    if file.suffix == ".parquet":
        return Table(file, _parquet_rows(content, file.where))
    if file.suffix == ".xml":
        return Table(file, cvat_rows(content, file.where), is_of_tool=True)
    guess = ""
    lines: Sequence[Line]
    if file.suffix == ".xlsx":
        lines = excel_lines(content, file.where)[0]
    else:
        text, guess = decode(content, file.where, options.encoding)
        if file.suffix in (".json", ".jsonl", ".ndjson"):
            return replace(_json_table(text, file), guess=guess)
        lines = _text_lines(text, file, options.delimiter, is_file_name)
        if '"' in text:
            _refuse_swallowed_rows(lines, file, is_file_name)
    if file.suffix == ".xlsx" or "'" in text:
        lines = [(number, list(map(unescape_cell, cells))) for number, cells in lines]
    known = (*FILE_COLUMNS, *LABEL_COLUMNS, column_key(options.file_column or "file"))

    def is_data(cells: Sequence[str]) -> bool:
        names = {column_key(cell) for cell in cells}
        return any(map(is_file_name, cells)) and not names & set(known)

    header, body = find_header(lines, known, is_data)
    if header and _is_like_its_rows(header, body, known):
        body.insert(0, (body[0][0] - 1 if body else 1, header))
        header = None
    if header is None:
        rows = [{str(n): cell for n, cell in enumerate(cells, start=1)} for _, cells in body]
        return Table(file, rows, False, guess, [number for number, _ in body])
    body = [line for line in body if [c.lstrip("\ufeff") for c in line[1]] != header]
    rows = [row for _, row in under_header(header, body, "", file.where)]
    return Table(file, tidy_export(rows), True, guess, [number for number, _ in body])


def _refuse_swallowed_rows(
    lines: Sequence[Line], file: File, is_file_name: Callable[[str], bool]
) -> None:
    """Refuse a cell of several lines if those are whole rows, which two stray quotes enclose."""
    for number, cells in lines:
        later = [line for cell in cells if "\n" in cell for line in cell.split("\n")[1:]]
        starts = [re.split("[,;|]", line, maxsplit=1) for line in later if line]
        if starts and all(len(start) > 1 and is_file_name(start[0]) for start in starts):
            raise UserError(
                f"{file.where}, line {number}, opens a quote that takes in the row of "
                f'{starts[0][0]}. Close the quote on its line, or write it twice, as "".'
            )


def _is_like_its_rows(first: Sequence[str], body: Sequence[Line], known: Sequence[str]) -> bool:
    """Whether a first line is data though it names no file, as in a list of numbered classes."""
    if {column_key(cell) for cell in first} & set(known):
        return False
    last = max((i for i, cell in enumerate(first) if cell), default=0)  # before a trailing mark
    return first[0].isdecimal() or any(first[last] in cells[last : last + 1] for _, cells in body)


def _text_lines(
    text: str, file: File, delimiter: str | None, is_file_name: Callable[[str], bool]
) -> Sequence[Line]:
    """Split the lines. In a list of names, or of a name and a text, not every space parts cells."""
    plain = [(n, line.strip()) for n, line in enumerate(text.splitlines(), start=1) if line.strip()]
    plain = [(n, line) for n, line in plain if not line.startswith("#")]
    sample = [line for _, line in plain[:LINES_SAMPLED]]
    if delimiter or not sample:
        return split_lines(text, file.where, delimiter)

    def shows_names(split: Callable[[str], list[str]]) -> bool:
        rows = [[cell.strip(' "') for cell in split(line)[:CELLS_SAMPLED]] for line in sample]
        return 2 * sum(any(map(is_file_name, cells)) for cells in rows) > len(rows)

    if shows_names(lambda line: [line]):
        return [(n, [line.strip('"')]) for n, line in plain]
    mark = find_delimiter(text)
    if mark != " " and shows_names(lambda line: line.split(mark)):
        return split_lines(text, file.where)
    is_even = len({len(line.split()) for line in sample[2:]}) < 2
    if is_even and shows_names(str.split):
        return split_lines(text, file.where, " ")
    if shows_names(lambda line: line.split(None, 1)):
        return [(n, line.split(None, 1)) for n, line in plain]
    if shows_names(lambda line: line.rsplit(None, 1)):
        return [(n, line.rsplit(None, 1)) for n, line in plain]
    return split_lines(text, file.where)


def lines_of(content: bytes, where: str, reading: Reading) -> Sequence[Line]:
    """Return the lines of a text or Excel file of numbers that is certain to be used."""
    if where.lower().endswith(".xlsx"):
        lines, others = excel_lines(content, where)
        reading.report.ignored |= {
            f"{where}, sheet {name}": "sheets after the first" for name in others
        }
        return lines
    reading.report.used.add("delimiter")
    text = decode_text(content, where, reading)
    return split_lines(text, where, reading.options.delimiter, is_numbers=True)


def excel_lines(content: bytes, where: str) -> tuple[list[Line], list[str]]:
    """Return the rows of a workbook's first sheet that holds anything, and the names of others."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_unpacked_size(archive, len(content), where)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions
            book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = [s for s in book.worksheets if any(map(any, s.iter_rows(values_only=True)))]
            rows = list(sheets[0].iter_rows(values_only=True)) if sheets else []
    except UserError:
        raise
    except Exception as error:  # openpyxl lets through those of zip and XML
        raise UserError(
            f"{where} is not a whole Excel file ({first_line(error)}). Save it again."
        ) from None
    lines = ((number, [as_text(value) for value in row]) for number, row in enumerate(rows, 1))
    filled: list[Line] = [(number, cells) for number, cells in lines if any(cells)]
    return filled, [sheet.title for sheet in sheets[1:]]


def _parquet_rows(content: bytes, where: str) -> list[Cells]:
    from pyarrow import parquet

    check_parquet_size(content, where)
    try:
        table = parquet.read_table(pa.BufferReader(content))
        cells = text_columns(table, class_names(table.schema))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"{where} is not whole Parquet ({first_line(error)}). Write it again."
        ) from None
    for name in table.column_names:  # a column of files that holds only their paths
        kind = table.schema.field(name).type
        if pa.types.is_struct(kind) and "path" in kind.names:
            cells[Header(name)] = [
                as_text((cell or {}).get("path")) for cell in table[name].to_pylist()
            ]
    return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


def _json_table(text: str, file: File) -> Table:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Table(file, tidy_export(json_lines(text, file.where)))
    if is_coco(value):
        return Table(file, coco_rows(value, file.where), is_of_tool=True)
    is_one_line = file.suffix != ".json" and isinstance(value, dict)
    records = [value] if is_one_line else _records(value)
    rows: list[Cells] = [
        {Header(name): as_text(cell) for name, cell in record.items()} for record in records
    ]
    return Table(file, tidy_export(rows))


def _records(value: Any) -> list[dict[str, Any]]:
    """Find the rows in the shapes that JSON files of labels come in."""
    if isinstance(value, list):
        return flat_tasks([_record(item) for item in value])
    if not isinstance(value, dict) or not value:
        return []
    lists = {key: item for key, item in value.items() if isinstance(item, list)}
    if lists and all(split_of_word(key) for key in lists):  # {"train": [...], "test": [...]}
        return [_record(item) | {"split": key} for key, items in lists.items() for item in items]
    if of_records := [items for items in lists.values() if items and isinstance(items[0], dict)]:
        return max(of_records, key=len)  # {"data": [{...}, ...]}
    if len(lists) == len(value):
        if find_column(map(column_key, value), (*FILE_COLUMNS, *LABEL_COLUMNS)):  # by columns
            return [
                dict(zip(value, row, strict=False)) for row in zip(*lists.values(), strict=False)
            ]
        # {"a.jpg": ["cat", "dog"]} or {"cat": ["a.jpg", "b.jpg"]}
        if not any(PurePosixPath(key).suffix for key in value):
            return [{"1": item, "2": key} for key, items in lists.items() for item in items]
    return [
        {"1": key, **(item if isinstance(item, dict) else {"2": item})}
        for key, item in value.items()
    ]


def _record(item: Any) -> dict[str, Any]:
    if isinstance(item, dict):
        return item
    cells = item if isinstance(item, list) else [item]
    return {str(number): cell for number, cell in enumerate(cells, start=1)}
