"""Label Studio's CSV and JSON exports, as plain tables of files and their labels."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from common.data.cells import Header, as_list, as_text

Cells = dict[str, str]
ABOUT_THE_WORK = (
    "annotation_id",
    "annotator",
    "created_at",
    "updated_at",
    "lead_time",
    "agreement",
)


def flat_tasks(tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give a JSON export a row for each annotation, as the CSV export has. Leave others alone."""
    if not all(isinstance(t.get("data"), dict) and "annotations" in t for t in tasks):
        return tasks
    rows = []
    for number, task in enumerate(tasks):
        done = [own for own in task["annotations"] or () if not own.get("was_cancelled")]
        for annotation in done or [{}]:
            row = task["data"] | {
                "id": task.get("id", number),
                "annotation_id": "",
                "annotator": "",
            }
            for result in annotation.get("result", ()):
                value, name = result.get("value", {}), result.get("from_name", "label")
                if "start" in value:
                    row.setdefault(name, []).append(value)
                else:
                    row[name] = value.get("rating", value.get("number", value))
            rows.append(row)
    return rows


def tidy_export(rows: list[Cells]) -> list[Cells]:
    """Give an export one row for each task, or for each stretch. Leave other tables alone.

    Where annotators disagree on one choice, their votes become a distribution.
    """
    if not (rows and {"annotation_id", "annotator", "id"} <= rows[0].keys()):
        return rows
    tasks: dict[str, list[Cells]] = defaultdict(list)
    for row in rows:
        cells = {name: _answer(cell) for name, cell in row.items() if name not in ABOUT_THE_WORK}
        tasks[row["id"]] += _stretches(cells)
    rows = [row for own in tasks.values() for row in own]
    disputed = {n for own in tasks.values() for n in own[0] if len({r.get(n) for r in own}) > 1}
    if len(disputed) != 1 or "start" in rows[0]:
        return rows
    (column,) = disputed
    classes = sorted({name for row in rows for name in _names(row.get(column, ""))})
    voted = []
    for own in tasks.values():
        answers = [names for row in own if (names := _names(row.get(column, "")))]
        votes = Counter(name for names in answers for name in names)
        shares = {
            Header(f"p_{c}"): f"{votes[c] / len(answers):.6g}" if answers else "" for c in classes
        }
        voted.append({name: cell for name, cell in own[0].items() if name != column} | shares)
    return voted


def _names(cell: str) -> list[str]:
    return as_list(cell) or list(filter(None, [cell]))


def _answer(cell: str) -> str:
    """Unwrap `{"choices": ["a", "b"]}` and `{"text": ["a"]}`."""
    with suppress(ValueError, TypeError):
        value = json.loads(cell) if cell.startswith("{") else {}
        if names := value.get("choices") or value.get("text"):
            return as_text(names[0] if len(names) == 1 else names)
    return cell


def _stretches(cells: Cells) -> Iterator[Cells]:
    """Yield a row for each region that a cell lists, or the row as it is."""
    for name, cell in cells.items():
        with suppress(ValueError, TypeError, KeyError):
            if regions := json.loads(cell) if cell.startswith("[{") else ():
                spans = [
                    (r["start"], r["end"], r.get("labels") or r["timeserieslabels"])
                    for r in regions
                ]
                for start, end, names in spans:
                    label = as_text(names[0] if len(names) == 1 else names)
                    yield cells | {name: label, "start": str(start), "end": str(end)}
                return
    yield cells
