"""What annotation tools export, as plain tables: Label Studio, COCO, CVAT and Praat."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from common.core.errors import UserError, first_line
from common.data.cells import Header, as_list, as_text

# Label Studio's CSV and JSON exports, as plain tables of files and their labels.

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
        done = [
            annotation
            for annotation in task["annotations"] or ()
            if not annotation.get("was_cancelled")
        ]
        for annotation in done or [{}]:
            row = task["data"] | {
                "id": task.get("id", number),
                "annotation_id": "",
                "annotator": "",
            }
            for result in annotation.get("result", ()):
                value = result.get("value", {})
                name = result.get("from_name", "label")
                if "start" in value:
                    row.setdefault(name, []).append(value)
                else:
                    row[name] = value.get("rating", value.get("number", value))
            rows.append(row)
    return rows


def tidy_export(rows: list[Cells]) -> list[Cells]:
    """Give an export one row for each task, or for each segment. Leave other tables alone.

    Where annotators disagree on one choice, their votes become a distribution.
    """
    if not (rows and {"annotation_id", "annotator", "id"} <= rows[0].keys()):
        return rows
    tasks: dict[str, list[Cells]] = defaultdict(list)
    for row in rows:
        cells = {name: _answer(cell) for name, cell in row.items() if name not in ABOUT_THE_WORK}
        tasks[row["id"]] += _segments(cells)
    rows = [row for task in tasks.values() for row in task]
    disputed = {n for task in tasks.values() for n in task[0] if len({r.get(n) for r in task}) > 1}
    if len(disputed) != 1 or "start" in rows[0]:
        return rows
    (column,) = disputed
    classes = sorted({name for row in rows for name in _names(row.get(column, ""))})
    voted = []
    for task in tasks.values():
        answers = [names for row in task if (names := _names(row.get(column, "")))]
        votes = Counter(name for names in answers for name in names)
        shares = {
            Header(f"p_{c}"): f"{votes[c] / len(answers):.6g}" if answers else "" for c in classes
        }
        voted.append({name: cell for name, cell in task[0].items() if name != column} | shares)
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


def _segments(cells: Cells) -> Iterator[Cells]:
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


# Tools that label objects within a picture. The picture's labels are those of its objects.


def is_coco(value: Any) -> bool:
    """Whether a JSON value is laid out as COCO's annotations are."""
    return isinstance(value, dict) and all(
        isinstance(value.get(key), list) for key in ("images", "annotations")
    )


def coco_rows(coco: dict[str, Any], where: str) -> list[Cells]:
    """Return a row for each picture, with its categories as `label`, and its `captions`."""
    try:
        categories = {entry["id"]: as_text(entry["name"]) for entry in coco.get("categories", ())}
        names = {image["id"]: as_text(image["file_name"]) for image in coco["images"]}
        labels: dict[Any, list[str]] = {number: [] for number in names}
        captions: dict[Any, list[str]] = {number: [] for number in names}
        for annotation in coco["annotations"]:
            for part in annotation.get("segments_info", [annotation]):
                if "category_id" in part:
                    labels[annotation["image_id"]].append(categories[part["category_id"]])
            if "caption" in annotation:
                captions[annotation["image_id"]].append(annotation["caption"])
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{where} looks like COCO's JSON, but has no entry {first_line(error)} that it needs. "
            "Export it again."
        ) from None
    rows = _picture_rows(list(names.values()), list(labels.values()))
    if any(captions.values()):
        for row, texts in zip(rows, captions.values(), strict=True):
            row[Header("captions")] = as_text(texts)
    return rows


def cvat_rows(content: bytes, where: str) -> list[Cells]:
    """Return a row for each picture of "CVAT for images": its tags, or else its shapes' labels."""
    try:
        images = ElementTree.fromstring(content).findall("image[@name]")
    except ElementTree.ParseError as error:
        raise UserError(f"{where} is not whole XML ({error}). Export it again.") from None
    if not images:
        raise UserError(f'{where} is not in the format "CVAT for images". Export it as that.')
    has_tags = any(image.find("tag") is not None for image in images)
    parts = (image.findall("tag[@label]" if has_tags else "*[@label]") for image in images)
    labels = [[part.attrib["label"] for part in of_image] for of_image in parts]
    rows = _picture_rows([image.attrib["name"] for image in images], labels)
    for row, image in zip(rows, images, strict=True):
        row[Header("subset")] = image.get("subset", "")
    return rows


def _picture_rows(names: Sequence[str], labels: Sequence[list[str]]) -> list[Cells]:
    """Where pictures have several classes, one without any is known to have none."""
    rows: list[Cells] = [{Header("file_name"): name} for name in names]
    distinct = [sorted(set(classes)) for classes in labels]
    are_lists = any(len(classes) > 1 for classes in distinct)
    if any(distinct):
        for row, classes in zip(rows, distinct, strict=True):
            row[Header("label")] = as_text(classes) if are_lists else "".join(classes)
    return rows


# Praat's TextGrid.


def textgrid_tiers(text: str, where: str) -> dict[str, list[Cells]]:
    """Return each tier's labelled intervals or points, as rows of `start`, `end` and `label`."""
    from praatio.utilities.textgrid_io import parseTextgridStr

    try:
        tiers = parseTextgridStr(text, includeEmptyIntervals=False)["tiers"]
    except Exception as error:  # its parser has no error of its own
        raise UserError(
            f"{where} is not a whole TextGrid ({first_line(error)}). Save it as a text file."
        ) from None
    columns = [Header(name) for name in ("start", "end", "label")]
    return {
        tier["name"]: [
            dict(zip(columns, map(as_text, (entry[0], entry[-2], entry[-1])), strict=True))
            for entry in tier["entries"]
        ]
        for tier in tiers
    }
