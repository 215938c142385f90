"""What the tables that name a data set's files say of each: its label, split and group."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PurePosixPath

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import Header, column_key, label_key
from common.data.layout.file_tables import FileTable
from common.data.layout.folders import Pattern
from common.data.layout.repeated_rows import (
    list_class_numbers,
    person_column,
    with_one_row_each,
    without_rejected,
)
from common.data.layout.segments import name_times, span_columns, span_of
from common.data.layout.targets import (
    SPLIT_COLUMNS,
    Target,
    candidate_columns,
    guess_columns,
    measured_columns,
    one_hot_columns,
)
from common.data.reading import Reading
from common.data.splits.names import are_split_names, group_columns, split_of_name, splits_of_column
from common.data.tables.corrections import is_audit_table
from common.data.tables.tool_exports import Cells

SPLIT_RANK = {"": 0, "train": 1, "dev": 2, "val": 2, "test": 3}
"""A file that several lists name goes to the highest, so test data is never trained on."""


@dataclass
class FileRecord:
    """All that the tables say of one file."""

    place: int
    name: str
    cells: Cells
    table: str
    more_cells: list[Cells] = field(default_factory=list)
    split: str = ""


def read_entries(
    tables: Sequence[FileTable],
    target: Target,
    reading: Reading,
    classes: Collection[str],
    is_chosen: bool,
) -> dict[str, FileRecord]:
    """Merge the tables that say anything of use, and warn of those that say nothing.

    `classes` are those that the folders give. With `is_chosen`, the user has named the table.
    """
    entries: dict[str, FileRecord] = {}
    unused = []
    tables = _first_fold(tables, reading)
    if reading.checks_labels:
        tables = [_tidied(table, target) for table in tables]
    labelled = [table for table in tables if target.columns_in(table.table.columns)]
    covered = {(path, table.split) for table in labelled for path, _ in table.rows}
    for table in tables:
        rows = [row for _, row in table.rows]
        taken = [table.file_column, *table.joined, column_key(reading.options.group_column or "")]
        taken += span_columns(list(rows[0])) if target.takes_segments else []
        taken += filter(None, [person_column(table)])
        labels = False
        if not labelled or target.columns_in(table.table.columns):
            is_segments = reading.checks_labels and _has_segments(table, target)
            of_folders = () if is_segments else classes  # which are then sites or days
            labels = name_target(rows, taken, target, reading, of_folders, table.where)
            if is_segments and not labels and reading.report.doubts:
                raise UserError(reading.report.doubts[0])
        splits = read_splits_of(rows, table.joined, target, reading, table.where)
        wanted = (reading.options.group_column, *group_columns(reading), *target.also)
        has_other = any(column_key(name) in rows[0] for name in wanted if name)
        is_metadata = PurePosixPath(table.table.file.name).stem.lower() == "metadata"
        is_list = split_of_name(PurePosixPath(table.table.file.name).stem)
        adds_files = any((path, table.split) not in covered for path, _ in table.rows)
        is_of_use = labels or splits or has_other or is_chosen
        if not (is_of_use or ((is_list or is_metadata) and adds_files)):
            unused.append(table)
            continue
        _note_use(table, reading)
        _note_unused_columns(table, [*taken, *filter(None, wanted)], target, reading)
        if is_list and not splits:
            reading.note(f"Splits: {table.where} lists {_split_name(table.split)}.")
        for path, row in with_one_row_each(table, target, reading):
            _add(entries, path, row, table, target)
        for number, (path, _) in enumerate(table.rows):
            split = (splits[number] if splits else "") or (table.split if is_list else "")
            if SPLIT_RANK.get(split, 1) > SPLIT_RANK.get(entries[path].split, 1):
                entries[path].split = split
    if reading.is_training and not entries:
        for table in unused[:3]:
            _warn_of_unused(table, target, reading)
    return entries


def _has_segments(table: FileTable, target: Target) -> bool:
    timed = [path for path, row in table.rows if target.takes_segments and span_of(row)]
    return len(set(timed)) < len(timed)


def _tidied(table: FileTable, target: Target) -> FileTable:
    """Give a table's segments and lists of classes the one form that the readers know."""
    if not table.rows or is_audit_table(table.table.columns):
        return table
    if target.takes_segments:
        name_times(table.table, table.file_column)
    if target.may_be_number:
        list_class_numbers(table, target)
    return without_rejected(table)


def name_target(
    rows: Sequence[Cells],
    taken: Sequence[str],
    target: Target,
    reading: Reading,
    classes: Collection[str],
    where: str,
) -> bool:
    """Find the target's columns, give them a usual name in each row, and say if there are any."""
    columns = target.columns_in(list(dict.fromkeys(chain.from_iterable(rows))))
    is_overruled = (
        reading.options.pattern
        and "pattern" not in reading.inherited
        and Pattern(reading.options.pattern).gives("label")
        and not (rows and is_audit_table(rows[0]))
    )
    if columns and not is_overruled:
        reading.report.used.add("label_column")
    elif target.named or is_overruled:
        return False
    else:
        names = _unusual_columns(rows, taken, target, reading, classes, where)
        for row in rows:
            row.update(
                {default_name: row.get(column, "") for column, default_name in names.items()}
            )
        columns = list(names)
    if columns:
        reading.report.label_name = reading.report.label_name or columns[0]
        reading.report.label_columns.update(columns)
        spelled = first_few([Header.typed(column) for column in columns], 3)
        kind = "column" if len(columns) == 1 else "columns"
        reading.note(
            f"{plural(target.noun)}: the {kind} {spelled} of "
            f"{where}{_examples(rows, columns, target)}."
        )
    return bool(columns)


def plural(noun: str) -> str:
    """Return a noun in the plural, with a capital."""
    return "Classes" if noun == "class" else f"{noun.capitalize()}s"


def _unusual_columns(
    rows: Sequence[Cells],
    taken: Sequence[str],
    target: Target,
    reading: Reading,
    classes: Collection[str],
    where: str,
) -> dict[str, str]:
    if target.noun == "class" and not classes and (names := one_hot_columns(rows, taken)):
        return names
    candidates = candidate_columns(rows, taken, target.noun)
    if target.may_be_number and not candidates:
        candidates = measured_columns(rows, taken)
    known = {*classes, *reading.report.known_classes}
    if names := guess_columns(rows, [] if classes else candidates, target, known):
        return names
    if candidates and reading.is_training and not classes:
        lines = "".join(reading.advice(target.flag, Header.typed(c)) for c in candidates[:5])
        text = f"{where} does not show which column is the {target.noun}. Choose one:{lines}"
        reading.report.doubts.append(text)
    return {}


def _examples(rows: Sequence[Cells], columns: Sequence[str], target: Target) -> str:
    if len(columns) > 1 or target.noun == "caption":
        return ""
    values = dict.fromkeys(row[columns[0]][:30] for row in rows if row.get(columns[0]))
    return f" ({first_few(list(values), 3)})" if values else ""


def read_splits_of(
    rows: Sequence[Cells], joined: Collection[str], target: Target, reading: Reading, where: str
) -> list[str]:
    """Return each row's split, if a column gives it."""
    column, meanings = find_split_column(rows, joined, target, reading)
    if not column:
        return []
    if column == column_key(reading.options.split_column or ""):
        reading.report.used.add("split_column")
    told = [f"{value} is {split}" for value, split in meanings.items() if value.isdecimal()]
    reading.note(
        f"Splits: the column {Header.typed(column)} of {where} "
        f"({first_few(sorted(told or meanings))})."
    )
    return [meanings.get(row.get(column, ""), "") for row in rows]


def find_split_column(
    rows: Sequence[Cells], joined: Collection[str], target: Target, reading: Reading
) -> tuple[str, Mapping[str, str]]:
    """Return the column that gives the splits, or none, and the split that each value means."""
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    named = column_key(reading.options.split_column or "")
    guessed = [c for c in joined if "split" in c and not target.holds_out_classes]
    guessed += [c for c in columns if are_split_names({row.get(c, "") for row in rows})]
    target_columns = target.columns_in(columns)
    for column in [named] if named and named in columns else [*SPLIT_COLUMNS, *guessed]:
        if column not in columns or (column in target_columns and column != named):
            continue
        meanings = splits_of_column(column, [row.get(column, "") for row in rows])
        if set(meanings.values()) & set(SPLIT_RANK):
            return column, meanings
        if column == named:
            raise UserError(
                f"--split-column cannot be {reading.options.split_column}: it holds "
                f"{first_few(sorted(meanings))}, where train, val or test belong."
            )
    return "", {}


def _split_name(split: str) -> str:
    return "dev data" if split == "dev" else f"{split} data"


def _first_fold(tables: Sequence[FileTable], reading: Reading) -> Sequence[FileTable]:
    """Of lists such as train1, test1, train2 and test2 over the same files, keep the first pair."""
    folds: dict[tuple[int, ...], list[FileTable]] = defaultdict(list)
    for table in tables:
        numbers = re.findall(r"\d+", PurePosixPath(table.table.file.name).stem)
        if table.split and numbers:
            folds[tuple(map(int, numbers))].append(table)
    whole = [
        fold_tables
        for _, fold_tables in sorted(folds.items())
        if len({table.split for table in fold_tables}) > 1
    ]
    paths = [{path for table in fold_tables for path, _ in table.rows} for fold_tables in whole]
    later = [
        t
        for fold_tables, files in zip(whole[1:], paths[1:], strict=True)
        if files & paths[0]
        for t in fold_tables
    ]
    reading.report.ignored |= {table.where: "lists of further folds" for table in later}
    return [table for table in tables if not any(table is other for other in later)]


def _note_use(table: FileTable, reading: Reading) -> None:
    for file in (table.table.file, *table.joined.values()):
        reading.report.ignored.pop(file.where, None)
    if table.table.file.suffix not in (".parquet", ".xlsx"):
        reading.report.used |= {"encoding", "delimiter"}
    if table.table.guess:
        notice(table.table.guess)
    if table.lost:
        notice(
            f"Left out {len(table.lost):,} rows of {table.where} that have no file: "
            f"{first_few(table.lost)}."
        )


def _note_unused_columns(
    table: FileTable, taken: Sequence[str], target: Target, reading: Reading
) -> None:
    columns = table.table.columns
    if is_audit_table(columns):
        return
    used = {
        *map(column_key, taken),
        *target.columns_in(columns),
        *SPLIT_COLUMNS,
        *reading.report.label_columns,
    }
    if unused := [Header.typed(column) for column in columns if column and column not in used]:
        reading.note(f"Not used: the columns {first_few(unused, 12)}.")


def _add(
    entries: dict[str, FileRecord], path: str, row: Cells, table: FileTable, target: Target
) -> None:
    entry = entries.setdefault(
        path, FileRecord(len(entries), row[table.file_column], row, table.where)
    )
    if entry.cells is row:
        return
    if target.noun == "caption" or (target.takes_segments and span_of(row)):
        if entry.table == table.where or row not in (entry.cells, *entry.more_cells):
            entry.more_cells.append(row)
        return
    for column in target.columns_in(list(row)):
        if len({label_key(cells.get(column, "")) for cells in (entry.cells, row)} - {""}) > 1:
            if entry.table == table.where:
                raise UserError(f"{table.where} gives {entry.name} two labels. Correct one.")
            raise UserError(
                f"{entry.table} and {table.where} disagree on the {target.noun} of {entry.name}. "
                "Choose one with --table."
            )
    entry.cells = row | {column: cell for column, cell in entry.cells.items() if cell}


def _warn_of_unused(table: FileTable, target: Target, reading: Reading) -> None:
    rows = [row for _, row in table.rows]
    flags = [(target.flag, c) for c in candidate_columns(rows, [table.file_column], target.noun)]
    flags = [("--split-column", c) if "split" in c else (flag, c) for flag, c in flags]
    if flags and not reading.report.doubts:
        lines = "".join(
            reading.advice("--table", table.where, flag, Header.typed(column))
            if column not in table.joined
            else reading.advice(flag, column)
            for flag, column in flags[:4]
        )
        notice(f"Warning: {table.where} names the files, but is not used. To use it:{lines}")
