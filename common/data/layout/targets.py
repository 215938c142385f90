"""What a recipe wants to know of each file, and which column of a table says it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from common.data.cells import UNSPACED, Header, column_key, find_column, is_number
from common.data.splits.names import are_split_names
from common.data.tables.corrections import is_audit_table
from common.data.tables.labels import LABEL_COLUMNS, LabelColumns

CAPTION_COLUMNS = ("captions?", "text", "sentences?", "description")
ID_COLUMNS = ("class_id", "classid", "label_id", "category_id", "product_id", "item_id")
OF_TOOLS = re.compile(r"answer\..*|output:.*|common_name|annotation")
"""The label's column as Mechanical Turk, Toloka, BirdNET and Raven name it."""
SPLIT_COLUMNS = (
    "split",
    "subset",
    "set",
    "partition",
    "usage",
    "data_set",
    "dataset",
    "stage",
    "is_valid",
    "is_val",
    "is_test",
    "is_train",
)
NEVER_LABELS = re.compile(
    r"|unnamed.*|index|id|.*_id|idx|k?_?fold_?\d*"
    r"|width|height|duration|size|url|licen[cs]e|[xy]_?(min|max)"
)
BINARY = {"0", "1", "0.0", "1.0", "true", "false", "yes", "no", ""}


@dataclass(frozen=True)
class Target:
    """What a recipe wants to know of each file, and the columns that may say it."""

    noun: str = "class"
    """`class`, `speaker` or `caption`."""
    flag: str = "--label-column"
    usual: Sequence[str] = LABEL_COLUMNS
    """Column names, of which the first is given to any other column that is chosen."""
    named: str | None = None
    """The user's choice of column."""
    is_needed: bool = False
    """Whether a file without one is of no use for training."""
    holds_out_classes: bool = False
    """Whether evaluation is on other classes than training, whatever a data set's lists say."""
    also: Sequence[str] = ()
    """Other columns that the recipe reads."""
    may_be_number: bool = False
    """Whether a column of measurements will do, as for regression."""
    takes_segments: bool = False
    """Whether rows with a start and an end label parts of a file."""
    are_several: bool = False
    """Whether several rows for one file give it several classes."""

    def columns_in(self, columns: Sequence[str]) -> list[str]:
        """Return the columns that hold the target under a name that was given or is usual."""
        if self.noun == "caption":
            return caption_columns(columns, self.named)
        if self.noun == "class" and is_audit_table(columns):
            return ["label"]
        if self.noun == "class":
            labels = LabelColumns(columns, self.named, "", default_columns=self.usual)
            return labels.used
        column = find_column(columns, [column_key(self.named)] if self.named else self.usual)
        return [column] if column else []


def caption_columns(columns: Iterable[str], named: str | None = None) -> list[str]:
    """Return the columns of one name, which may be numbered: `caption_1`, `caption_2`."""
    present = list(columns)
    patterns = (re.escape(column_key(named)),) if named else CAPTION_COLUMNS
    found = ([c for c in present if re.fullmatch(rf"{p}(_?\d+)?", c)] for p in patterns)
    return next(filter(None, found), [])


def candidate_columns(
    rows: Sequence[Mapping[str, str]], taken: Collection[str], noun: str
) -> list[str]:
    """Return the columns whose values look like the target, whatever they are called."""
    found = []
    for column in dict.fromkeys(chain.from_iterable(rows)):
        values = [value for row in rows if (value := row.get(column, ""))]
        if (
            column in taken
            or column in SPLIT_COLUMNS
            or NEVER_LABELS.fullmatch(column)
            or not values
            or are_split_names(values)
        ):
            continue
        if noun == "caption":
            words = rf"[^\W\d_]+ |[{UNSPACED}]{{2}}"
            fits = fmean(len(re.findall(words, f"{value} ")) for value in values) >= 2
        else:
            distinct = set(values)
            is_measured = any(
                is_number(value) and re.search(r"\.\d*[1-9]", value) for value in distinct
            )
            fits = 1 < len(distinct) <= max(2, 0.7 * len(values)) and not is_measured
        if fits:
            found.append(column)
    return found


def guess_columns(
    rows: Sequence[Mapping[str, str]],
    candidates: Sequence[str],
    target: Target,
    known: Collection[str],
) -> dict[str, str]:
    """Choose among columns of unusual names where that is plain. Return each one's usual name."""
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    if target.noun == "class":
        for column in columns:
            if (
                known
                and {row.get(column, "") for row in rows} - {""} <= set(known)
                and any(row.get(column) for row in rows)
            ):
                return {column: target.usual[0]}
        if numbered := find_column(columns, ID_COLUMNS):
            return {numbered: target.usual[0]}
    if len(candidates) == 1 and (target.noun != "speaker" or columns == ["1", "2"]):
        return {candidates[0]: target.usual[0]}
    if target.noun == "class" and len(named := list(filter(OF_TOOLS.fullmatch, candidates))) == 1:
        return {named[0]: target.usual[0]}
    return {}


def measured_columns(rows: Sequence[Mapping[str, str]], taken: Collection[str]) -> list[str]:
    """Return the columns of numbers that vary, and that are not plainly something else."""
    return [
        column
        for column in dict.fromkeys(chain.from_iterable(rows))
        if column not in taken
        and not NEVER_LABELS.fullmatch(column)
        and len(values := {row.get(column, "") for row in rows}) > 2
        and all(map(is_number, values))
    ]


def one_hot_columns(rows: Sequence[Mapping[str, str]], taken: Collection[str]) -> dict[str, str]:
    """Return the columns of 0 and 1, named for distributions, if the table has little else."""
    columns = [
        c
        for c in dict.fromkeys(chain.from_iterable(rows))
        if c not in taken and c not in SPLIT_COLUMNS and not NEVER_LABELS.fullmatch(c)
    ]
    binary = [c for c in columns if {row.get(c, "").lower() for row in rows} <= BINARY]
    if len(binary) < 2 or len(binary) < len(columns):
        return {}
    return {column: Header(f"p_{Header.typed(column)}") for column in binary}
