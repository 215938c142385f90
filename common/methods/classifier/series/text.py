"""Series in text files: the UEA archive's `.ts`, the UCR archive's rows, and CSV with a header."""

import re
from collections.abc import Iterator, Sequence

from common.core.errors import UserError
from common.data.labels import from_cell
from common.data.tables import (
    MISSING,
    column_key,
    decode_text,
    is_number,
    read_lines,
    to_number,
    under_header,
)
from common.methods.classifier.hints import Hints
from common.methods.classifier.series.table import read_rows
from common.methods.classifier.series.traces import LABEL_KEYS, NAME_KEYS, Trace, stacked

LAST = "last"
"""As `--label-key`, for a file without a header whose labels end its rows."""


def read_text(content: bytes, where: str, hints: Hints) -> Iterator[Trace]:
    text = decode_text(content, where)
    if any(line.strip().lower() == "@data" for line in text.splitlines()):
        return _ts(text, where, hints)
    delimiter = _delimiter(text)
    if delimiter == " ":
        text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    lines = list(read_lines(text, delimiter, where))
    while len(lines) > 1 and _is_title(lines[0][1], lines[-1][1]):
        lines.pop(0)
    if lines and _is_header(lines[0][1], hints):
        rows = under_header(lines[0][1], lines[1:], delimiter, where)
        return read_rows([(f"{where}, line {n},", row) for n, row in rows], where, hints)
    return _bare_rows(lines, where, hints)


def _ts(text: str, where: str, hints: Hints) -> Iterator[Trace]:
    hints.key("--group-column", hints.group_column, [], (), where)
    tags: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        here = f"{where}, line {number},"
        if not line or line.startswith(("#", "%")):
            continue
        if "@data" not in tags:
            tag, value, *_ = *line.lower().split(), ""
            tags[tag] = value
            if value == "true" and tag in ("@timestamps", "@targetlabel"):
                raise UserError(f"{here} has {line[:40]}. Give evenly spaced series with classes.")
            if tag == "@attribute":
                raise UserError(f"{where} is ARFF. Give the archive's .ts or .tsv file instead.")
            continue
        parts = line.split(":")
        label = parts.pop() if tags.get("@classlabel") == "true" else ""
        channels = [[to_number(cell, here) for cell in part.split(",")] for part in parts]
        yield Trace(here, stacked(channels), from_cell(label, hints.separators))


def _bare_rows(lines: Sequence[tuple[int, list[str]]], where: str, hints: Hints) -> Iterator[Trace]:
    hints.key("--group-column", hints.group_column, [], (), where)
    at = -1 if hints.key("--label-key", hints.label_key, [LAST], (), where) else 0
    names = [_class_name(cells[at]) for _, cells in lines]
    has_labels = _are_labels(names, hints.classes)
    for (number, cells), name in zip(lines, names, strict=True):
        here = f"{where}, line {number},"
        values = cells if not has_labels else cells[:-1] if at else cells[1:]
        label = from_cell(name, "" if is_number(name) else hints.separators) if has_labels else {}
        yield Trace(here, stacked([[to_number(cell, here) for cell in values]]), label)


def _class_name(cell: str) -> str:
    """Return a class's name. The UCR archive's older files write the class 2 as 2.0000000e+00."""
    is_written_out = re.fullmatch(r"-?\d\.\d+e[+-]\d\d", cell) and float(cell).is_integer()
    return str(int(float(cell))) if is_written_out else cell


def _are_labels(cells: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether a column without a name holds classes, rather than the series' first values."""
    if not all(map(is_number, cells)):
        return True
    if classes:
        return any(cell in classes for cell in cells)
    are_whole = all(
        re.fullmatch(r"[+-]?\d*(\.0+)?", cell) or cell.lower() in MISSING for cell in cells
    )
    return are_whole or 2 * len(set(cells)) <= len(cells)


def _is_title(cells: Sequence[str], last: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * len(filled) < len(last) and not all(map(is_number, filled[1:] or filled))


def _is_header(cells: Sequence[str], hints: Hints) -> bool:
    if hints.label_key == LAST:
        return not all(map(is_number, cells[:-1]))
    named = (*LABEL_KEYS[:-1], *NAME_KEYS, column_key(hints.label_key or "label"))
    numbers = cells[1:] if not cells[0] else cells  # pandas leaves its index without a name
    counts_up = len(numbers) > 3 and numbers == [str(n) for n in range(len(numbers))]
    texts = [column_key(cell) for cell in cells[1:] if not is_number(cell)]
    # One odd cell among numbers is a mistake in a series, not a header.
    has_names = 2 * len(texts) >= len(cells) or any(t in named or t[:2] == "p_" for t in texts)
    return column_key(cells[0]) in named or counts_up or has_names


def _delimiter(text: str) -> str:
    """Choose the delimiter by counts: a comma may be decimal, and a semicolon may join labels."""
    sample = re.sub(r'"[^"]*"', "x", text[-1_000_000:])
    tabs, semicolons, commas = (sample.count(mark) for mark in "\t;,")
    spaces = len(re.findall(r"\d +[-\d]", sample))
    if tabs and 2 * tabs >= max(semicolons, commas):
        return "\t"
    if semicolons and 2 * semicolons >= commas:
        return ";"
    has_header = re.search(r"(?m)^\W*[A-Za-z]\w*,\s*[A-Za-z]", text[:1000])
    return "," if has_header or 2 * commas > spaces else " "
