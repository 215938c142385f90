"""Tables of matching pairs or of triplets. Files that matches connect are one class."""

from collections.abc import Sequence

from common.core.errors import UserError, first_few
from common.data.files.listing import normalise_path
from common.data.layout.file_index import FileIndex
from common.data.layout.file_tables import ROWS_SAMPLED, FileTable
from common.data.layout.table_labels import FileRecord
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.tables.formats import Table

YES, NO = {"1", "1.0", "true", "yes", "same"}, {"0", "0.0", "-1", "false", "no", "different"}
MATCH_COLUMNS = ("match", "matches", "is_match", "same", "is_same", "similar", "label", "target")


def read_pairs(
    tables: Sequence[FileTable], index: FileIndex, target: Target, reading: Reading
) -> dict[str, FileRecord]:
    """Return each file's class by any tables of pairs or triplets. Other tables give nothing."""
    from scipy.cluster.hierarchy import DisjointSet  # which an export's readers do without

    classes, apart = DisjointSet(), []
    records: dict[str, FileRecord] = {}
    for own in tables:
        table, columns = own.table, _file_columns(own.table, index)
        if len(columns) not in (2, 3) or target.named or _has_classes(table, target):
            continue
        verdict = _verdict_column(table, columns)
        folder = normalise_path(table.file.name).rpartition("/")[0]
        for row in table.rows:
            first, *others = paths = [_path(row.get(c, ""), index, folder, own) for c in columns]
            for path in paths:
                classes.add(path)
                records.setdefault(path, FileRecord(len(records), "", {}, own.where, [], own.split))
            if not verdict or row[verdict].strip().lower() in YES:
                classes.merge(first, others.pop(0))
            apart += [(first, other, own.where) for other in others]
        kind = "pairs" if len(columns) == 2 else "triplets"
        reading.note(
            f"Classes: the files that the {len(table.rows):,} {kind} of {own.where} connect."
        )
    for first, other, where in apart:
        if classes.connected(first, other):
            raise UserError(
                f"{where} says that {first} and {other} differ, and yet matches connect them. "
                "Correct the table, or give each file a class."
            )
    for members in classes.subsets():
        name = f"like {min(members)}"
        for path in members:
            records[path].cells = {target.usual[0]: name}
    return records


def _file_columns(table: Table, index: FileIndex) -> list[str]:
    """Return the columns that name files, with any negatives last."""

    def names_files(column: str) -> bool:
        cells = table.values(column)[:ROWS_SAMPLED]
        are_names = (not cell.isdecimal() and index.is_file_name(cell) for cell in cells)
        return 2 * sum(are_names) > len(cells)

    return sorted(filter(names_files, table.columns), key=lambda column: "neg" in column)


def _is_yes_or_no(table: Table, column: str) -> bool:
    return {cell.strip().lower() for cell in table.values(column)} <= YES | NO


def _has_classes(table: Table, target: Target) -> bool:
    return not all(_is_yes_or_no(table, column) for column in target.columns_in(table.columns))


def _verdict_column(table: Table, files: Sequence[str]) -> str | None:
    """Return the column that says whether a pair matches. Without other columns, all do."""
    others = [c for c in table.columns if c not in files and not _is_id(c)]
    if not others or len(files) == 3:
        return None
    for column in others:
        if (column in MATCH_COLUMNS or not table.has_header) and _is_yes_or_no(table, column):
            return column
    raise UserError(
        f"{table.file.where} names pairs, and {first_few(others)} may say which of them match. "
        "Give it a column `match` with 1 or 0 in every row, or no columns but the files'."
    )


def _is_id(column: str) -> bool:
    return column in ("", "id", "index", "pair", "pair_id") or column.startswith("unnamed")


def _path(name: str, index: FileIndex, folder: str, table: FileTable) -> str:
    found = index.candidates(name, folder, table.split) or index.candidates(name, folder)
    if len(found) != 1:
        problem = f"which may be {first_few(found, 3)}" if found else "and there is no such file"
        raise UserError(f"{table.where} names {name!r}, {problem}. Correct that row.")
    return found[0]
