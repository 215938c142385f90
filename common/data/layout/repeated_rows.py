"""Several rows for one file: the votes of several people, or several classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from common.core.console import notice
from common.core.errors import UserError
from common.data.cells import GROUPED, Header, as_text, label_key, to_number
from common.data.layout.file_tables import FileTable
from common.data.layout.segments import span_of
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.tables.corrections import is_audit_table
from common.data.tables.labels import TRUTHS
from common.data.tables.tool_exports import Cells
from common.data.tables.votes import Answers

PERSON = re.compile(
    r"(.*[_.:])?(labell?er|annotator|rater|worker|coder|judge|reviewer|voter|user|contributor)"
    r"_?(id|name)?"
)
BOX = re.compile(r"(b_?box_?)?([xy]_?(min|max|[12])|left|top)|b_?box")
NUMBERS = re.compile(r"\d+( \d+)*")


def person_column(table: FileTable) -> str | None:
    """Return the column that tells the rows of one file apart by who wrote them."""
    for column in filter(PERSON.fullmatch, table.table.columns):
        if any(len({row.get(column) for row in rows}) > 1 for rows in _by_file(table).values()):
            return column
    return None


def without_rejected(table: FileTable) -> FileTable:
    """Leave out the answers that the owner of a crowd's batch has rejected, and say so."""
    status = next(
        (c for c in ("assignmentstatus", "assignment:status") if c in table.rows[0][1]), ""
    )
    rows = [(path, row) for path, row in table.rows if row.get(status, "").lower() != "rejected"]
    if not 0 < len(rows) < len(table.rows):
        return table
    notice(f"Left out {len(table.rows) - len(rows):,} rejected answers of {table.where}.")
    return replace(table, rows=rows)


def with_one_row_each(
    table: FileTable, target: Target, reading: Reading
) -> list[tuple[str, Cells]]:
    """Return the table's rows. Those of one file become one, where their labels differ."""
    columns = target.columns_in(list(table.rows[0][1]))
    is_segments = target.takes_segments and any(span_of(row) for _, row in table.rows)
    if target.noun == "caption" or is_segments or not columns or is_audit_table(table.rows[0][1]):
        return table.rows
    by_file = _by_file(table)
    disputed = [path for path, rows in by_file.items() if any(_differ(rows, c) for c in columns)]
    if not disputed:
        return table.rows
    person = person_column(table)
    has_boxes = any(map(BOX.fullmatch, table.table.columns))
    if len(columns) == 1 and person:
        reading.note(f"Votes: a row for each {Header.typed(person)}, in {table.where}.")
        return [(path, _voted(rows, columns[0], person)) for path, rows in by_file.items()]
    if len(columns) == 1 and (target.are_several or has_boxes):
        reading.note(f"Labels: the rows of one file in {table.where} are its several classes.")
        return [
            (path, rows[0] | {columns[0]: _listed(rows, columns[0])})
            for path, rows in by_file.items()
        ]
    if len(columns) > 1 and person:
        reading.note(f"Votes: a row for each {Header.typed(person)}, in {table.where}.")
        return [(path, _averaged(rows, columns, person)) for path, rows in by_file.items()]
    if not (target.is_needed or target.named or target.may_be_number):  # as for an embedding
        reading.note(f"Not used: {table.where}, whose rows for one file differ.")
        return [(path, rows[0] | dict.fromkeys(columns, "")) for path, rows in by_file.items()]
    name = by_file[disputed[0]][0][table.file_column]
    meanings = ["If they are votes, add a column `annotator` that tells them apart."]
    if target.may_be_number:
        meanings.append("If they are its several classes, give --labels multi.")
    if target.takes_segments:
        meanings.append(
            "If they are segments, name the columns of their seconds `start` and `end`."
        )
    raise UserError(
        f"{table.where} has different rows for {name}, and for {len(disputed) - 1:,} more files. "
        f"{' '.join(meanings)} If one is a mistake, correct it."
    )


def _by_file(table: FileTable) -> dict[str, list[Cells]]:
    by_file = defaultdict(list)
    for path, row in table.rows:
        by_file[path].append(row)
    return by_file


def _differ(rows: Sequence[Cells], column: str) -> bool:
    return len(rows) > 1 and len({label_key(row.get(column, "")) for row in rows} - {""}) > 1


def _listed(rows: Sequence[Cells], column: str) -> str:
    names = sorted({row.get(column, "") for row in rows} - {""})
    return as_text(names) if len(names) > 1 else "".join(names)


def _voted(rows: Sequence[Cells], column: str, person: str) -> Cells:
    """One person's several rows are their several classes."""
    by_person = defaultdict(list)
    for row in rows:
        by_person[row.get(person, "")].append(row)
    answers = Answers.of({name: _listed(given, column) for name, given in by_person.items()})
    return rows[0] | {column: answers, person: ""}


def _averaged(rows: Sequence[Cells], columns: Sequence[str], person: str) -> Cells:
    """Where each class has a column, return the share of people who marked it."""
    means = {}
    for column in columns:
        cells = [row[column].lower() for row in rows if row.get(column)]
        numbers = [to_number(TRUTHS.get(c, c), f"The column {Header.typed(column)}") for c in cells]
        means[column] = f"{fmean(numbers):.6g}" if numbers else ""
    return rows[0] | means | {person: ""}


# Several class numbers in one row.


def list_class_numbers(table: FileTable, target: Target) -> None:
    """Rewrite `1 2`, or `0 1 0`, as a list. So too the further cells of a list without a header."""
    rows = [row for _, row in table.rows]
    others = [column for column in table.table.columns if column != table.file_column]
    if not table.table.has_header and not target.named and _is_ragged_list(rows, others):
        for row in rows:
            row[others[0]] = " ".join(filter(None, [row.pop(column, "") for column in others]))
    for column in others if not table.table.has_header else target.columns_in(others):
        cells = {row.get(column, "") for row in rows} - {""}
        lists = {cell for cell in cells if " " in cell}
        if all(map(NUMBERS.fullmatch, cells)) and not all(map(GROUPED.fullmatch, lists)):
            for row in rows:
                if row.get(column) in lists:
                    row[column] = as_text(row[column].split())


def _is_ragged_list(rows: Sequence[Cells], columns: Sequence[str]) -> bool:
    if len(columns) < 2:
        return False
    cells = [[row[column] for column in columns if row.get(column)] for row in rows]
    are_numbers = all(cell.isdecimal() for of_row in cells for cell in of_row)
    return are_numbers and len({len(of_row) for of_row in cells} - {0}) > 1
