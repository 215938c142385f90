"""Files that hold one example's labels. Each is used, or stops the run by name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from common.core.console import notice
from common.core.csv_output import unescape_cell
from common.core.errors import UserError, first_few
from common.data.cells import Header, column_key, is_number
from common.data.files.listing import File, Unreadable, normalise_path
from common.data.layout.folders import Pattern
from common.data.layout.segments import name_times, names_times, span_columns
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS
from common.data.tables.dialect import decode_text, split_lines, under_header
from common.data.tables.formats import Table
from common.data.tables.tool_exports import Cells, textgrid_tiers

# Tracks: the segments of one recording, as Raven, BirdNET, Audacity and Praat write them.

TRACK_SUFFIXES = (".txt", ".tsv", ".csv", ".textgrid")
TRACK_ENDING = re.compile(r"(?i)(\.table\.\d+)?[._ -](labels?|selections|annotations?)$")
RECORDING_COLUMNS = ("begin_file", "begin_path", *FILE_COLUMNS)
FILES_PROBED = 20


@dataclass(frozen=True)
class Track:
    """The segments of one recording, and the files that they come from."""

    files: list[File]
    rows: list[Cells]


def read_tracks(
    everything: Sequence[File], recordings: Mapping[str, File], target: Target, reading: Reading
) -> dict[str, Track]:
    """Return each recording's segments, from the tables whose names begin with its own."""
    by_name = defaultdict(list)
    for path in recordings:
        by_name[PurePosixPath(path).stem].append(path)
        by_name[PurePosixPath(path).name].append(path)
    tracks: dict[str, Track] = {}
    empty = []
    for group in _alike([f for f in everything if normalise_path(f.name) not in recordings]):
        if group[0].suffix not in TRACK_SUFFIXES:
            continue
        misses = 0
        for file in group:
            if not (paths := _recordings_of(file, by_name, reading)):
                continue
            if (rows := _track_rows(file, target, reading)) is None:
                if (misses := misses + 1) > FILES_PROBED and not tracks:
                    break  # they are transcripts or the like
            elif not rows:
                empty.append((paths[0], file))
            elif len(paths) > 1:
                raise UserError(
                    f"{file.where} could label any of {first_few(paths)}. Put it beside its "
                    "recording."
                )
            else:
                track = tracks.setdefault(paths[0], Track([], []))
                track.files.append(file)
                track.rows.extend(rows)
    for path, file in empty if tracks and reading.checks_labels else ():
        tracks.setdefault(path, Track([], [])).files.append(file)
    for file in (file for track in tracks.values() for file in track.files):
        reading.report.ignored.pop(file.where, None)
    return tracks


def _alike(files: Sequence[File]) -> list[list[File]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.name.count("/"), file.suffix].append(file)
    return list(groups.values())


def _recordings_of(file: File, by_name: Mapping[str, list[str]], reading: Reading) -> list[str]:
    """Return the recordings with the longest name that the file's begins with, and the nearest."""
    path = PurePosixPath(normalise_path(file.name))
    names = [TRACK_ENDING.sub("", path.stem)]
    beside = [
        other for other in by_name.get(names[0], ()) if PurePosixPath(other).parent == path.parent
    ]
    if beside and file.suffix != ".textgrid":
        return beside[-1:]
    if not reading.checks_labels or (
        reading.options.pattern and Pattern(reading.options.pattern).gives("label")
    ):
        return []
    word_starts = re.finditer(r"[._ -]+[^\W\d_]", path.stem)
    names = [path.stem, *reversed([path.stem[: word.start()] for word in word_starts])]
    found = next((by_name[name] for name in names if name in by_name), [])

    def nearness(other: str) -> tuple[int, bool]:
        folders = PurePosixPath(other).parent.parts
        shared = set(folders) & set(path.parent.parts)
        return len(shared), folders == path.parent.parts

    nearest = max(map(nearness, found), default=None)
    return [other for other in found if nearness(other) == nearest]


def _track_rows(file: File, target: Target, reading: Reading) -> list[Cells] | None:
    """Return a file's segments, or None if it is no track."""
    text = decode_text(file.content(), file.where, reading)
    if file.suffix == ".textgrid":
        return _tier_rows(textgrid_tiers(text, file.where), file, target, reading)
    lines = split_lines(text, file.where, "\t" if "\t" in text or file.suffix == ".txt" else None)
    lines = [line for line in lines if line[1][0] != "\\"]  # Audacity's frequencies
    lines = [(number, list(map(unescape_cell, cells))) for number, cells in lines]
    header = ["start", "end", "label"]
    are_times = [1 < len(cells) < 4 and all(map(is_number, cells[:2])) for _, cells in lines]
    if lines and not are_times[0]:
        (_, first), *lines = lines
        header = list(first)
        if not names_times(list(map(Header, header))):
            return None
    elif 2 * sum(are_times) < len(lines) or not (all(are_times) or reading.checks_labels):
        return None
    rows = [row for _, row in under_header(header, lines, "", file.where)]
    table = Table(file, rows, line_numbers=[number for number, _ in lines])
    if reading.checks_labels and rows:
        if any(len(set(table.values(column))) > 1 for column in RECORDING_COLUMNS):
            return None  # it names its recordings, as any other table does
        name_times(table)
    return rows if not rows or span_columns(table.columns) else None


def _tier_rows(
    tiers: Mapping[str, list[Cells]], file: File, target: Target, reading: Reading
) -> list[Cells]:
    """Return the tier that `--label-column` names, or the only one."""
    if not target.named and len(tiers) == 1:
        return next(iter(tiers.values()))
    for name, rows in tiers.items():
        if target.named and column_key(name) == column_key(target.named):
            return [row | {Header(name): row["label"]} for row in rows]
    lines = "".join(reading.advice(target.flag, name) for name in tiers)
    raise UserError(f"{file.where} has these tiers. Choose the one with the labels:{lines}")


# What looks like labels, and has not been read.

FOR_PICTURES = "Convert it to COCO's JSON, or to a table with the columns `file` and `label`"
FOR_RECORDINGS = "Convert it to a table with the columns `file`, `start`, `end` and `label`"
UNMATCHED = "No recording has the name that its own begins with. Rename it, or add a column `file`"
LOST_PICTURES = "It names no file of the data. Give --data a folder that holds both"


@dataclass(frozen=True)
class LabelFormat:
    """A kind of label file, told by its suffix and by how it begins."""

    name: str
    suffixes: Collection[str]
    start: bytes
    remedy: str
    is_of_segments: bool = False


FORMATS = (
    LabelFormat("an ELAN file", [".eaf"], b"", "Export it as tab-delimited text", True),
    LabelFormat("a Praat TextGrid", [".textgrid"], b"", UNMATCHED, True),
    LabelFormat(
        "a list of segments", [".rttm", ".jams", ".trs", ".svl"], b"", FOR_RECORDINGS, True
    ),
    LabelFormat("an HTK label file", [".lab"], rb"\A\s*[\d.]+\s+[\d.]+\s", FOR_RECORDINGS, True),
    LabelFormat(
        "a Raven or BirdNET table",
        TRACK_SUFFIXES,
        rb"\A.*(Begin Time|Start) \(s\)",
        UNMATCHED,
        True,
    ),
    LabelFormat(
        "an Audacity label track",
        [".txt"],
        rb"\A\d+[.,]\d+\t\d+[.,]\d+\t[^\t\n]*[^\W\d]",
        UNMATCHED,
        True,
    ),
    LabelFormat(
        "a YOLO label file",
        [".txt"],
        rb"\A(?=.* 0\.\d*[1-9])\d+( [01](\.[\de-]+)?){4,}\s*(\n|\Z)",
        FOR_PICTURES,
    ),
    LabelFormat("a Pascal VOC file", [".xml"], rb"<annotation[ >]", FOR_PICTURES),
    LabelFormat("CVAT's XML", [".xml"], rb"<annotations>", LOST_PICTURES),
    LabelFormat("a LabelMe file", [".json"], rb'"shapes"\s*:', FOR_PICTURES),
    LabelFormat(
        "a VGG Image Annotator file", [".json"], rb'"region_attributes"|"_via_', FOR_PICTURES
    ),
    LabelFormat("COCO's JSON", [".json"], rb'"(categories|images)"\s*:\s*\[\s*\{', LOST_PICTURES),
)
BYTES_LOOKED_AT = 100_000


def check_unread_labels(
    unread: Sequence[File], target: Target, reading: Reading, has_labels: bool, has_tracks: bool
) -> None:
    """Stop at a file that looks like labels, unless others have given them. Then name lost ones."""
    for group, kind in _label_files(unread, target):
        more = f", as are up to {len(group) - 1:,} more" if len(group) > 1 else ""
        found = f"{group[0].where} is {kind.name}{more}"
        if has_tracks and kind.is_of_segments:
            notice(f"Left out: {found}. {kind.remedy}.")
        elif not has_labels:
            raise UserError(
                f"{found}, and cannot be used. {kind.remedy}. If the folders or a table hold the "
                "labels, say so with --pattern or --table, or give --no-check-labels."
            )


def _label_files(files: Sequence[File], target: Target) -> Iterator[tuple[list[File], LabelFormat]]:
    """Yield files of one format, beginning with one that is known to have it."""
    formats = [kind for kind in FORMATS if kind.is_of_segments == target.takes_segments]
    for group in _alike(files):
        kinds = [kind for kind in formats if group[0].suffix in kind.suffixes]
        for file in group[:: 1 + len(group) // FILES_PROBED] if kinds else ():
            start = b""
            with suppress(Unreadable):
                start = file.read()[:BYTES_LOOKED_AT].removeprefix(b"\xef\xbb\xbf")
            if kind := next((kind for kind in kinds if re.search(kind.start, start)), None):
                yield [file, *(other for other in group if other is not file)], kind
                break
