"""`audit`'s table as the labels of series, whose names are not those of files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from common.core.errors import UserError, first_few
from common.core.storage import expand_home
from common.data.cells import is_number, to_number
from common.data.examples import Item, Labelled
from common.data.files.listing import local_file
from common.data.reader_options import Hints
from common.data.reading import Reading
from common.data.tables.corrections import SOURCE, VOTES, is_audit_table, read_correction
from common.data.tables.formats import Table, read_any_table


def take_corrections(reading: Reading) -> Table | None:
    """Return `--table` if it is `audit`'s, and then keep it from the readers of files."""

    def take() -> Table | None:
        path = expand_home(reading.options.table or "")
        if not path.is_file():
            return None
        table = read_any_table(local_file(path, path.name), reading.options, lambda _: False)
        columns = set(table.columns)
        if not is_audit_table(columns):
            return None
        if "label" not in columns:
            raise UserError(f"{table.file.where} is from `audit`, but has lost its column label.")
        reading.options = replace(reading.options, table=None)
        return table

    return reading.once("corrections", take)


def corrected(
    parts: Mapping[str, Labelled], flagged: Collection[str], table: Table, hints: Hints
) -> dict[str, Labelled]:
    """Give each example the label of its row. One without a row has no label.

    The splits in `flagged` have a flag of their own. They keep their labels if they have no rows.
    """
    reading = hints.reading
    reading.note(f"Labels: the column label of {table.file.where}.")
    reading.has_labellers |= VOTES in table.columns
    if "group" in table.columns:
        reading.group_name = reading.group_name or "group"
    result = dict(parts)
    for split in flagged:
        if rows := [row for row in table.rows if row.get(SOURCE) == f"{split}-data"]:
            result |= _with_rows({split: parts[split]}, rows, table.file.where)
    rows = [row for row in table.rows if not row.get(SOURCE)]
    from_data = {split: items for split, items in parts.items() if split not in flagged}
    return result | _with_rows(from_data, rows, table.file.where)


def _with_rows(
    parts: Mapping[str, Labelled], rows: Sequence[Mapping[str, str]], where: str
) -> dict[str, Labelled]:
    names_splits = all(row.get("split") in parts for row in rows)

    def place(split: str, name: str, start: str) -> tuple[str, str, str]:
        """Spell a number in one way, since a spreadsheet saves 1.50 as 1.5 or 1,5."""
        if start and is_number(start):
            start = f"{to_number(start, name):.15g}"
        return name, start, split if names_splits else ""

    def place_of(split: str, item: Item) -> tuple[str, str, str]:
        return place(split, item.name, item.window.start if item.window else "")

    row_at = {place(r.get("split", ""), r.get("name", ""), r.get("start", "")): r for r in rows}
    places = [place_of(split, item) for split, items in parts.items() for item in items]
    if len(set(places)) < len(places) or len(row_at) < len(rows):
        raise UserError(f"Several examples, or rows of {where}, have one name. Give each its own.")
    if lost := [" from ".join(filter(None, key[:2])) for key in row_at.keys() - set(places)]:
        raise UserError(
            f"{where} names examples that the data does not have: "
            f"{first_few(sorted(lost))}. Give the data and the flags that `audit` had."
        )

    def relabelled(split: str, item: Item) -> Item:
        row = row_at.get(place_of(split, item), {})
        item = item.corrected(read_correction(row, item.label))
        return replace(item, group=item.group or row.get("group", ""))

    return {
        split: Labelled(relabelled(split, item) for item in items) for split, items in parts.items()
    }
