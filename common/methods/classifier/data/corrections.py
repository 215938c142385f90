"""`audit`'s table as the labels of series, whose names are not those of files."""

from collections.abc import Mapping
from dataclasses import replace

from common.core.errors import UserError, first_few
from common.core.storage import expand_home
from common.data.cells import is_number, to_number
from common.data.files.listing import local_file
from common.data.reading import Reading
from common.data.tables.formats import Table, read_any_table
from common.data.tables.labels import from_cell
from common.methods.classifier.data.items import Item, Labelled
from common.series.io.hints import Hints

AUDIT_COLUMNS = ("name", "label", "suggested", "score", "is_flagged")


def take_corrections(reading: Reading) -> Table | None:
    """Return `--table` if it is `audit`'s, and then keep it from the readers of files."""

    def take() -> Table | None:
        path = expand_home(reading.options.table or "")
        if not path.is_file():
            return None
        table = read_any_table(local_file(path, path.name), reading.options, lambda _: False)
        columns = set(table.columns)
        if not ({"name", "suggested"} <= columns and {"label", "is_flagged"} & columns):
            return None
        if "label" not in columns:
            raise UserError(f"{table.file.where} is from `audit`, but has lost its column label.")
        reading.options = replace(reading.options, table=None)
        return table

    return reading.once("corrections", take)


def corrected(parts: Mapping[str, Labelled], table: Table, hints: Hints) -> dict[str, Labelled]:
    """Give each example the label of its row. One without a row has no label."""
    rows = {_place(row.get("name", ""), row.get("start", "")): row for row in table.rows}
    places = [_place_of(item) for items in parts.values() for item in items]
    if len(set(places)) < len(places) or len(rows) < len(table.rows):
        raise UserError(
            f"Several examples, or rows of {table.file.where}, have one name. Give each its own."
        )
    if lost := [" from ".join(filter(None, place)) for place in rows.keys() - set(places)]:
        raise UserError(
            f"{table.file.where} names examples that the data does not have: "
            f"{first_few(sorted(lost))}. Give the data and the flags that `audit` had."
        )
    hints.reading.note(f"Labels: the column label of {table.file.where}.")
    if "group" in table.columns:
        hints.reading.group_name = hints.reading.group_name or "group"

    def relabelled(item: Item) -> Item:
        row = rows.get(_place_of(item), {})
        label = from_cell(row.get("label", ""), ";")
        return replace(item, label=label, group=item.group or row.get("group", ""))

    return {name: Labelled(map(relabelled, items)) for name, items in parts.items()}


def _place_of(item: Item) -> tuple[str, str]:
    return _place(item.name, item.window.start if item.window else "")


def _place(name: str, start: str) -> tuple[str, str]:
    """Spell a number in one way, since a spreadsheet saves 1.50 as 1.5 or 1,5."""
    return name, f"{to_number(start, name):.15g}" if start and is_number(start) else start
