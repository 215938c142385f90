"""The table that `audit` writes, and training reads back as `--table`.

Its column `label` is for people to edit, and holds plain text. Further columns keep what that text
cannot: the exact label, and the label from before any earlier correction. So an unedited row gives
exactly the label that `audit` had.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from common.core.errors import UserError
from common.data.cells import label_key, to_number
from common.data.reading import Reading
from common.data.tables.labels import Label, from_cell

AUDIT_COLUMNS = ("name", "label", "suggested", "score", "is_flagged")
SUGGEST_COLUMNS = ("name", "label", "guess", "confidence")
ORIGINAL = "original"
FIRST_LABEL = "first_label"
SOURCE = "source"
POSITION = "position"
"""Where a file stood in the data. The table itself is sorted by suspicion."""
WEIGHTS, VOTES, VALUES = "original_weights", "original_votes", "original_values"
"""The exact label as JSON stands in one of these. The column's name says what its numbers mean."""


@dataclass(frozen=True)
class Correction:
    """What a row says of its example."""

    label: Label
    first_label: Label | None = None
    """The label as first written, where `label` follows `audit`'s own suggestion."""
    is_withheld: bool = False
    """Whether a flagged label was emptied. The example is then scored, but not trained on."""


def is_audit_table(columns: Collection[str]) -> bool:
    """Whether these are the columns of `audit`'s labels.csv."""
    has_labels = "label" in columns or "is_flagged" in columns
    return "name" in columns and "suggested" in columns and has_labels


def first_position(row: Mapping[str, str], place: int) -> int:
    """Return where a row of `audit`'s table stood in the data, and for any other row `place`."""
    position = row.get(POSITION, "").removesuffix(".0")
    return int(position) if position.isdecimal() and is_audit_table(row) else place


def read_correction(row: Mapping[str, str], before: Label | None = None) -> Correction:
    """Read one row. `before` stands in for the original label where the table lacks that."""
    text = row.get("label", "")
    original = _original_label(row) if ORIGINAL in row else before
    first_label = _from_json(row, FIRST_LABEL)
    if ORIGINAL in row and label_key(text) == label_key(row[ORIGINAL]):
        return Correction(original or {}, first_label)
    first_label = first_label or original
    if not text:
        if ORIGINAL in row and first_label and row.get("is_flagged") in ("1", "1.0"):
            return Correction(first_label, is_withheld=True)
        return Correction({})
    label = _edited_label(row, original or {})
    follows_suggestion = label_key(text) == label_key(row.get("suggested", ""))
    if follows_suggestion and first_label and first_label != label:
        return Correction(label, first_label)
    return Correction(label)


def _original_label(row: Mapping[str, str]) -> Label:
    exact = (_from_json(row, column) for column in (WEIGHTS, VOTES, VALUES))
    return next(filter(None, exact), None) or from_cell(row[ORIGINAL], ";")


def _edited_label(row: Mapping[str, str], original: Label) -> Label:
    """Read the cell `label` as a label of the same kind as the original one."""
    text = row["label"]
    where = f"The label of {row.get('name')}"
    if row.get(VALUES):
        numbers = [to_number(cell, where) for cell in text.split(";")]
        if len(numbers) != len(original):
            raise UserError(f"{where} must be {len(original)} numbers, with ; between them.")
        return dict(zip(original, numbers, strict=True))
    label = {text: 1.0} if text in original else from_cell(text, ";")
    if row.get(VOTES):
        return dict.fromkeys(label, sum(original.values()))
    if row.get(WEIGHTS) and not all(original.values()):  # which names the absent classes too
        named = {name: weight for name, weight in label.items() if name}
        return dict.fromkeys(filter(None, original), 0.0) | named or label
    return label


def _from_json(row: Mapping[str, str], column: str) -> Label | None:
    if not row.get(column):
        return None
    try:
        return {name: float(weight) for name, weight in json.loads(row[column]).items()}
    except (ValueError, TypeError, AttributeError):
        raise UserError(
            f"The column {column} is damaged in the row of {row.get('name')}. Restore it, and "
            "edit only the column label."
        ) from None


def rows_of_source(
    rows: list[dict[str, str]], source: str, reading: Reading
) -> list[dict[str, str]]:
    """Keep the rows that speak of one source of the data, under the names that they have there."""
    flag = reading.source_flags.get(source, "")
    if reading.is_training:
        rows = [row for row in rows if row.get(SOURCE, "") == flag]
    prefix = f"{source}: "
    if any(row["name"].startswith(prefix) for row in rows):  # one of several --data
        rows = [row for row in rows if row["name"].startswith(prefix)]
    return rows
