"""The captions that a table's rows give a file."""

import json
from collections.abc import Mapping, Sequence

from common.core.errors import UserError, first_few
from common.data.cells import as_list, as_text, column_key
from common.data.layout.targets import Target, caption_columns
from common.data.rows import Row


def caption_target(column: str | None, flag: str, is_needed: bool = True) -> Target:
    """Describe the columns of captions. `flag` is what names an unusual one."""
    return Target("caption", flag, ("caption",), column, is_needed=is_needed)


def captions_of(row: Row, column: str | None) -> list[str]:
    """Return a file's captions, from all of its rows."""
    return [
        caption
        for cells in (row.columns, *row.more_columns)
        for caption in captions_in(cells, caption_columns(cells, column))
    ]


def captions_in(cells: Mapping[str, str], columns: Sequence[str]) -> list[str]:
    """Return a row's captions. A cell holds one caption, a list of them, or nothing."""
    texts = []
    for cell in (cells.get(column, "") for column in columns):
        listed = as_list(cell)
        for text in [cell] if listed is None else listed:
            texts += _texts_of(text)
    return [" ".join(text.split()) for text in texts if text.strip()]


def _texts_of(cell: str) -> list[str]:
    """Return a caption as it is or, where it is a JSON object, the text that this holds."""
    if not (cell.startswith("{") and (listed := as_list(f"[{cell}]"))):
        return [cell]
    try:
        fields = {column_key(name): as_text(value) for name, value in json.loads(listed[0]).items()}
    except (ValueError, AttributeError):
        return [cell]
    if columns := caption_columns(fields) or caption_columns(fields, "raw"):
        return captions_in(fields, columns)
    raise UserError(
        f"A caption is an object with the keys {first_few(list(fields))}, of which none is "
        "`caption` or `text`. Give its text one of those."
    )
