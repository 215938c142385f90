"""Labelled segments of long recordings: in a table, Raven's selections or Audacity's tracks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from common.core.csv_output import unescape_cell
from common.data.cells import Header, is_number, to_number
from common.data.files.listing import File, normalise_path
from common.data.reading import Reading
from common.data.tables.corrections import Correction
from common.data.tables.dialect import decode_text, split_lines, under_header
from common.data.tables.formats import Cells
from common.data.tables.labels import Label

UNIT = r"(_?(time|times|seconds|secs?|s|ms))?(_?[(\[](s|sec|ms)[)\]])?"
START, END = (re.compile(rf"(t_?)?({w}){UNIT}") for w in ("start|begin|onset", "end|stop|offset"))
OF_RAVEN = re.compile(r"selection|view|channel|begin_(file|path)|.*_\((s|hz|db.*)\)")
TRACK_ENDING = re.compile(r"(?i)(\.table\.\d+)?[._ -](labels?|selections|annotations?)$")
FILES_PROBED = 20
WHOLE_FRACTION = 0.9
BACKGROUND = "background"
"""The class of what lies between the labelled segments."""


@dataclass(frozen=True)
class Segment:
    """A labelled part of a long recording, with its times as they are written."""

    start: str
    end: str
    """As they are written: in seconds, or as the recording's own clock has them."""
    label: Label
    correction: Correction | None = None
    """Where `audit`'s table gives the label."""


def span_of(cells: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the start and the end that a row gives."""
    names = [next(filter(pattern.fullmatch, cells), "") for pattern in (START, END)]
    if not all(cells.get(name) for name in names):
        return None
    start, end = (cells[name] for name in names)
    if not (is_number(start) and is_number(end)):
        return start, end
    if within_file := cells.get("file_offset_(s)"):  # Raven counts on through a series of files
        length = to_number(end, "") - to_number(start, "")
        return within_file, f"{to_number(within_file, 'File Offset') + length:.9g}"
    return (f"{start} ms", f"{end} ms") if "ms" in names[0] else (start, end)


def span_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that place a segment, and so are no labels."""
    if not all(any(map(pattern.fullmatch, columns)) for pattern in (START, END)):
        return []
    return [c for c in columns if START.fullmatch(c) or END.fullmatch(c) or OF_RAVEN.fullmatch(c)]


def seconds_of(text: str) -> float:
    """Read `75.5`, `1:15.5` or `75500 ms`. Anything else is NaN."""
    parts = text.removesuffix(" ms").split(":")
    if not all(map(is_number, parts)):
        return float("nan")
    seconds = sum(60**power * to_number(part, "") for power, part in enumerate(reversed(parts)))
    return seconds / 1000 if text.endswith(" ms") else seconds


def are_to_cut(spans: Sequence[Sequence[tuple[float, float]]], lengths: Sequence[float]) -> bool:
    """Whether times are those of segments within the files, and not where clips were cut from."""
    if any(len(span) > 1 for span in spans):
        return True
    pairs = [(*span[0], length) for span, length in zip(spans, lengths, strict=True) if span]
    inside = sum(
        start >= 0 and end <= 1.02 * whole and end - start < WHOLE_FRACTION * whole
        for start, end, whole in pairs
    )
    return 2 * inside > len(pairs)


def between(segments: Sequence[range], length: int) -> list[range]:
    """Return pieces of what the segments leave out: of their usual length, and no more of them."""
    if not segments:
        return []
    size = sorted(map(len, segments))[len(segments) // 2]
    reached = 0
    pieces: list[range] = []
    for segment in [*sorted(segments, key=lambda segment: segment.start), range(length, length)]:
        starts = range(reached, segment.start - size // 2, max(1, size))
        pieces += [range(start, min(segment.start, start + size)) for start in starts]
        reached = max(reached, segment.stop)
    return pieces[:: 1 + len(pieces) // (len(segments) + 1)]


def read_tracks(
    everything: Sequence[File], files: Mapping[str, File], reading: Reading
) -> dict[str, tuple[File, list[Cells]]]:
    """Return for each recording the table of segments that lies beside it, under its name."""
    by_stem = {path.rpartition(".")[0]: path for path in files} | {path: path for path in files}
    tracks: dict[str, tuple[File, list[Cells]]] = {}
    misses = 0
    for file in everything:
        name = PurePosixPath(normalise_path(file.name))
        stem = TRACK_ENDING.sub("", str(name.with_suffix("")))
        if file.suffix in (".txt", ".tsv", ".csv") and stem in by_stem and str(name) not in files:
            if rows := _track_rows(file, reading):
                tracks.setdefault(by_stem[stem], (file, []))[1].extend(rows)
                reading.report.ignored.pop(file.where, None)
            elif (misses := misses + 1) > FILES_PROBED and not tracks:
                break  # they are transcripts or the like
    return tracks


def _track_rows(file: File, reading: Reading) -> list[Cells]:
    text = decode_text(file.content(), file.where, reading)
    lines = split_lines(text, file.where, "\t" if "\t" in text or file.suffix == ".txt" else None)
    lines = [line for line in lines if line[1][0] != "\\"]  # Audacity's frequencies
    lines = [(number, list(map(unescape_cell, cells))) for number, cells in lines]
    if lines and span_columns(list(map(Header, lines[0][1]))):
        return [row for _, row in under_header(lines[0][1], lines[1:], "", file.where)]
    if all(1 < len(cells) < 4 and all(map(is_number, cells[:2])) for _, cells in lines):
        return [row for _, row in under_header(["start", "end", "label"], lines, "", file.where)]
    return []
